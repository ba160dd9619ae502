"""`ds-accel generate`."""
