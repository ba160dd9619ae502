"""`LeanAdamW`: its optimizer, its op, and the encoding of its state."""
