"""Each op's operands, as the fields of its entry point in csrc/kernels."""
