"""Checkpoints: their folder, their tensors and the optimizers' state."""
