"""Cases for `bare_adam`, against torch.optim in float64."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ds_accel.conformance import Guards, require, require_close
from ds_accel.ops import AdamConfig, BareAdamTensors, bare_adam

_STEP = 3


def _start(length: int, dtype: torch.dtype, state_dtype: torch.dtype) -> list[Tensor]:
    param, grad, exp_avg = torch.randn(3, length)
    exp_avg_sq = torch.rand(length) + 0.25
    return [param.to(dtype), grad.to(dtype), exp_avg.to(state_dtype), exp_avg_sq.to(state_dtype)]


def _torch_step(start: list[Tensor], decoupled: bool) -> list[Tensor]:
    param, grad, exp_avg, exp_avg_sq = (tensor.double() for tensor in start)
    param.grad = grad * 0.5
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizer = kind([param], lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.25)
    optimizer.state[param].update(
        step=torch.tensor(_STEP - 1.0), exp_avg=exp_avg, exp_avg_sq=exp_avg_sq
    )
    optimizer.step()
    return [param, grad, exp_avg, exp_avg_sq]


def _step_and_undo(decoupled: bool, device: torch.device, dtype: torch.dtype) -> None:
    config = AdamConfig(
        lr=0.1, beta1=0.8, beta2=0.9, eps=0.01, weight_decay=0.25, decoupled=decoupled
    )
    for offset, (length, state_dtype) in enumerate(
        [(1, dtype), (2083, dtype), (67, torch.float32)]
    ):
        guards, start = Guards(device), _start(length, dtype, state_dtype)
        placed = [guards.around(tensor, offset) for tensor in start]
        copy = guards.around(torch.zeros(length, dtype=torch.bfloat16), offset)
        run = partial(bare_adam, BareAdamTensors(*([t] for t in placed)), config, _STEP)
        run(grad_factor=0.5, bf16_copies=[copy])
        exact = _torch_step(start, decoupled)
        for name, ours, theirs in zip(BareAdamTensors._fields, placed, exact, strict=True):
            require_close(ours, theirs, name)
        require_close(copy, exact[0], "the bf16 copy")
        if dtype == torch.float32:
            require(torch.equal(copy, placed[0].bfloat16()), "the copy is not rounded to nearest")
        run(grad_factor=0.5, undo=True)
        for name, ours, theirs in zip(BareAdamTensors._fields, placed, start, strict=True):
            require_close(ours, theirs, f"{name} after an undo", slack=4 * torch.finfo(dtype).eps)
        guards.check()


def _undo_the_first_step(device: torch.device, dtype: torch.dtype) -> None:
    param, grad, exp_avg, exp_avg_sq = (t.to(device) for t in _start(515, dtype, torch.float32))
    tensors = BareAdamTensors([param], [grad], [exp_avg.zero_()], [exp_avg_sq.zero_()])
    for undo in (False, True):
        bare_adam(tensors, AdamConfig(), 1, undo=undo)
    require(
        ((exp_avg_sq >= 0) & (exp_avg_sq < 1e-6)).all(),
        "exp_avg_sq did not return to zero from above",
    )


CASES = {
    "decoupled decay": partial(_step_and_undo, True),
    "L2 decay": partial(_step_and_undo, False),
    "undoing the first step": _undo_the_first_step,
}
