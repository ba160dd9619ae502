"""Training on any ds-accel device."""
