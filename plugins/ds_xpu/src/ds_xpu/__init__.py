"""The Intel XPU plugin of ds-accel, with SYCL kernels."""
