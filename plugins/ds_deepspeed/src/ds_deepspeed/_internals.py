"""Every private name of torch and DeepSpeed that this package uses."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from ds_accel.private_api import find, require

is_profiling = find("torch.autograd:_profiler_enabled", lambda: True)


ENGINE_CHECK = "_do_sanity_check"  # an engine calls it before it changes the model


def gloo_barrier(group: Any, timeout: Any, wait_all_ranks: bool) -> None:
    """torch goes by the backend's name, but the gloo beneath the group can do it."""
    require("torch.distributed:ProcessGroup._get_backend", "monitored_barrier on this backend")
    gloo = group._get_backend(torch.device("cpu"))
    timeout = timeout or getattr(gloo.options, "_timeout", dist.default_pg_timeout)
    gloo.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)
