"""`ds-accel train`."""
