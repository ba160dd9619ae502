"""Optimizers that exchange one bit for each element, for slow links."""
