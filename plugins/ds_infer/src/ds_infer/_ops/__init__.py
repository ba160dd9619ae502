"""The ops of today's decoders. Arithmetic is float32, and a result is rounded once."""
