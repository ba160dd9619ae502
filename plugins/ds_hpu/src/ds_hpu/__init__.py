"""The Gaudi HPU plugin of ds-accel."""
