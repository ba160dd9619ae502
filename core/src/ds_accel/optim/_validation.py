"""Everything that can be wrong with one parameter's tensors, found before any of them changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ds_accel.optim._rule import MASTER, STEP, UpdateRule
from ds_accel.tensors import check_like, check_plain, check_writable, local_shard


def check_parameter(rule: UpdateRule, param: Tensor, grad: Tensor, what: str) -> None:
    """A complex parameter is stepped as real pairs, where all its state can be complex too."""
    check_plain(param, what)
    param_dtypes, grad_dtypes = rule.op.dtypes.values()
    is_pair = not rule.is_encoded and param.dtype in (torch.complex64, torch.complex128)
    if (param.dtype.to_real() if is_pair else param.dtype) not in param_dtypes:
        raise TypeError(f"{what} is {param.dtype}, which {rule.name} does not support")
    check_writable(param, what)
    allowed: Any = (param.dtype,) if is_pair else tuple(grad_dtypes)
    check_like(grad, f"the gradient of {what}", param.shape, param.device, allowed)


def check_state(
    rule: UpdateRule, param: Tensor, state: Mapping[str, Any], what: str, home: torch.device
) -> None:
    layout = rule.layout(param)
    if (state.get(MASTER) is not None) != (MASTER in layout):
        raise ValueError(
            f"{what} is {param.dtype}; 16-bit parameters, and only they, have a master"
        )
    wanted = {key: (kind.shape_for(param), kind.dtype_for(param)) for key, kind in layout.items()}
    for key, (shape, dtype) in {**wanted, STEP: ((), torch.float32)}.items():
        tensor, name = local_shard(state.get(key)), f"the {key} of {what}"
        check_like(tensor, name, shape, home, (dtype,))
        check_writable(tensor, name)
