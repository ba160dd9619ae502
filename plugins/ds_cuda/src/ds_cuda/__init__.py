"""The CUDA plugin of ds-accel, with Triton kernels."""
