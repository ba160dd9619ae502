"""The `ds_shm` backend: shared memory inside a host, and gloo between hosts."""
