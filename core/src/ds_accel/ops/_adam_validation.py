"""Everything that can be wrong with the tensors of an Adam step, found before any changes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_accel.ops._adam_contract import HALF_DTYPES, AdamTensors, state_dtype
from ds_accel.ops._layout import check_disjoint, check_like, check_plain, check_writable

_REAL = (torch.float32, torch.float64, *HALF_DTYPES)
_COMPLEX = (torch.complex64, torch.complex128)


def validate(tensors: AdamTensors, names: Sequence[str], host_state: bool) -> None:
    count = len(tensors.params)
    for name, column in zip(tensors._fields, tensors, strict=True):
        if len(column) != count and (len(column) or name not in tensors._field_defaults):
            raise ValueError(f"there are {count} params but {len(column)} {name}")
    written = [
        named
        for index in range(count)
        for named in _validate_entry(tensors, index, names[index], host_state)
    ]
    for tensor, what in written:
        check_writable(tensor, what)
    check_disjoint(zip(tensors.params, names, strict=True))  # first, as the likeliest cause
    check_disjoint(written)


def validate_parameter(param: Tensor, grad: Tensor, what: str) -> None:
    check_plain(param, what)
    if param.dtype not in _REAL + _COMPLEX:
        raise TypeError(f"{what} is {param.dtype}, which Adam does not support")
    check_writable(param, what)
    grad_dtypes = (param.dtype,) if param.is_complex() else _REAL
    check_like(grad, f"the gradient of {what}", param.shape, param.device, grad_dtypes)


def _validate_entry(
    tensors: AdamTensors, index: int, what: str, host_state: bool
) -> list[tuple[Tensor, str]]:
    param = tensors.params[index]
    validate_parameter(param, tensors.grads[index], what)
    state = {"exp_avg": tensors.exp_avgs[index], "exp_avg_sq": tensors.exp_avg_sqs[index]}
    if tensors.max_exp_avg_sqs:
        state["max_exp_avg_sq"] = tensors.max_exp_avg_sqs[index]
    master = tensors.masters[index] if tensors.masters else None
    if (master is not None) != (param.dtype in HALF_DTYPES):
        raise ValueError(
            f"{what} is {param.dtype}; 16-bit parameters, and only they, have a master"
        )
    if master is not None:
        state["master"] = master
    home = torch.device("cpu") if host_state else param.device
    written = [(tensor, f"the {name} of {what}") for name, tensor in state.items()]
    for tensor, name in written:
        check_like(tensor, name, param.shape, home, (state_dtype(param.dtype),))
    step = (tensors.steps[index], f"the step of {what}")
    check_like(*step, torch.Size(), home, (torch.float32,))
    return [(param, what), step, *written]
