"""Exports: folders of safetensors that transformers and peft open."""
