"""`ds-accel generate`, `chat` and `serve`."""
