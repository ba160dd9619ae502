"""Whether a checkpoint is one that this command may go on from."""

from __future__ import annotations

import argparse
from typing import Any

from ds_accel import DsAccelError
from ds_train._checkpoint.saving import opened

_CHANGED = {
    "weights": "the weights of --model have changed since the checkpoint",
    "data": "the checkpoint was made with other --data, or with other options for reading it",
    "eval_data": "the checkpoint was made with other held-out data",
}


class OtherRunError(DsAccelError):
    """The checkpoint is sound, but this command is not its run."""


def earlier_run(options: argparse.Namespace) -> dict[str, Any] | None:
    """What the checkpoint in `--resume` says of its run, unless it holds no training."""
    if not options.resume:
        return None
    with opened(options.resume, tensors=False) as stored:
        extra = stored.rest["extra"]
    run = extra.get("run") if isinstance(extra, dict) else None
    if not isinstance(run, dict) or ("max_length" in run) != (options.command == "finetune"):
        raise DsAccelError(f"{options.resume} was not saved by ds-accel {options.command}")
    return dict(extra) if extra["step"] else None


def require_same_run(
    options: argparse.Namespace, identity: dict[str, Any], earlier: dict[str, Any]
) -> None:
    anew = f"remove {options.resume} or use another folder"
    anew = f"; to start anew, {'give --overwrite or another --out' if options.out else anew}"
    # A folder may have moved, and is then known by its weights.
    has_moved = identity.get("weights") and identity["weights"] == earlier["run"]["weights"]
    for name in sorted(identity, key=lambda name: name in _CHANGED):
        if name == "model" and has_moved:
            continue
        if (value := earlier["run"].get(name)) != identity[name]:
            flag = f"--{name.replace('_', '-')}"
            value = " ".join(value) if name == "lora_targets" and value else value
            given = f"with {flag} {value}" if value is not None else f"without {flag}"
            raise OtherRunError(_CHANGED.get(name, f"the checkpoint was made {given}") + anew)
    step = earlier["step"]
    is_finished = step == options.steps and earlier.get("lr", options.lr) != options.lr
    if step > options.steps or is_finished:
        raise OtherRunError(f"the checkpoint is at step {step}; raise --steps{anew}")
