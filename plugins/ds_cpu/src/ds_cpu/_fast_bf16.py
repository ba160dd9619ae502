"""bf16 storage with fp32 arithmetic, for processors without bf16 instructions.

There, torch's bf16 products are plain loops, while its fp32 ones are tuned. So the few operators
beneath linear layers, matmul, attention and convolution widen their inputs and round their result.
On x86, products of two matrices have a native kernel that needs no widened copies.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ds_cpu import _library, _native
from ds_cpu._internals import ATTENTION
from ds_cpu._kernels import matmul
from ds_cpu._overrides import Kernel, Wrappers

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm")
_OPERATORS = (
    *_PRODUCTS,
    "convolution",
    "convolution_backward",
    ATTENTION,
    f"{ATTENTION}_backward",
)


def _widened(name: str, original: Kernel) -> Kernel:
    # Attention keeps its log-sum-exp in fp32 whatever the inputs, and may be given an fp32 mask.
    operands = {ATTENTION: 3, f"{ATTENTION}_backward": 5}.get(name)

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args[:operands] if isinstance(arg, Tensor)]
        if any(tensor.dtype != torch.bfloat16 for tensor in tensors) or (
            name in _PRODUCTS and _is_matrix_vector(*tensors[-2:])
        ):
            return original(keys, *args, **kwargs)
        if name in ("mm", "addmm") and not kwargs and (native := _native_products()):
            left, right, bias = args[-2], args[-1], args[0] if name == "addmm" else None
            if matmul.suits(left, right, bias):
                return matmul.matmul(native, left, right, bias)
        result = original(keys, *map(_widen, args), **{k: _widen(v) for k, v in kwargs.items()})
        if isinstance(result, Tensor):
            return result.bfloat16()
        if name == ATTENTION:
            return result[0].bfloat16(), result[1]
        return tuple(None if tensor is None else tensor.bfloat16() for tensor in result)

    return run


@cache
def _native_products() -> _native.Native | None:
    """The other variants have not been shown to match torch's fp32 product."""
    variant = _library.best_variant()
    return _native.threaded(variant) if variant in ("avx2", "avx512") else None


def _is_matrix_vector(left: Tensor, right: Tensor) -> bool:
    """One row through a linear layer. torch is fast at that, and widening would cost more."""
    return left.ndim == right.ndim == 2 and left.shape[0] == 1 and right.stride(0) == 1


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


WRAPPERS: Wrappers = {
    name: partial(_widened, name) for name in _OPERATORS if hasattr(torch.ops.aten, name)
}
