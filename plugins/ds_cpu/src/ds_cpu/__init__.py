"""The CPU plugin of ds-accel. Programs reach it through `ds_accel.get_accelerator("cpu")`."""
