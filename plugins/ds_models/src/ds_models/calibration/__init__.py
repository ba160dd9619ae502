"""Quantizing with the help of text. docs/quantization.md describes the method."""
