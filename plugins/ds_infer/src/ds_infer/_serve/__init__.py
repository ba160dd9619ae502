"""`ds-accel serve`: the engine behind OpenAI's protocol."""
