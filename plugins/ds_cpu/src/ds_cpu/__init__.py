"""The CPU plugin of ds-accel. Importing it registers the `ds_shm` backend of torch.distributed."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

BACKEND = "ds_shm"


def _create_group(options: Any, backend_options: object) -> Any:
    from ds_cpu._shm.group import ShmProcessGroup

    if backend_options is not None:
        raise ValueError(f"{BACKEND} takes no pg_options")
    global_ranks = list(options.global_ranks_in_group or range(options.group_size))
    return ShmProcessGroup(options.store, options.group_rank, global_ranks, options.timeout)


if dist.is_available():
    dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu"])
