"""Fused forward and backward passes for transformers' decoders."""
