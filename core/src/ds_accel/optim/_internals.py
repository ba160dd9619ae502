"""Every private name of torch that the optimizers use, each with a public fallback."""

from __future__ import annotations

from ds_accel.private_api import find

_is_profiling = find("torch.autograd:_profiler_enabled", lambda: True)
_GLOBAL_STEP_HOOKS = [
    find(f"torch.optim.optimizer:_global_optimizer_{when}_hooks", True) for when in ("pre", "post")
]


def step_is_watched(optimizer: object) -> bool:
    """By a profiler or a hook. Where torch does not say, it is taken to be."""
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or any(_GLOBAL_STEP_HOOKS)
        or _is_profiling()
    )
