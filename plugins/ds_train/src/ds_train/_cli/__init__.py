"""`ds-accel train`, `finetune` and `export`."""
