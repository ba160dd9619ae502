"""The engine: many requests at once, over one paged cache."""
