"""The ops of a decoder's layers, with their gradients."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ds_models.ops import attention, rowwise
from ds_models.ops.backward import GATED_BACKWARD, RMS_NORM_BACKWARD, ROTATE_HEADS
from ds_models.ops.int8_matmul import int8_matmul
from ds_train._fuse.stock import product_dtype
from ds_train._fuse.tracing import first_order, like, traceable


@traceable(lambda x, *_: like(x)[0])
def _norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    # Nothing is added, so `x` is not written, and `data` keeps autograd from thinking so.
    residual = x.data.float().contiguous()
    return rowwise.ADD_RMS_NORM(residual=residual, weight=weight, eps=eps, offset=offset)


@traceable(lambda grad, x, weight, *_: like(x, weight))
def _norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, is_trained: bool
) -> tuple[Tensor, Tensor]:
    grad_weight = torch.zeros_like(weight)
    grad_x = RMS_NORM_BACKWARD(grad, x, weight, eps, grad_weight if is_trained else None)
    return grad_x, grad_weight


class RmsNorm(Function):
    """It scales by `offset + weight`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight.float() + offset)
        ctx.eps = eps
        return _norm(x, weight, eps, offset)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        is_trained = ctx.needs_input_grad[1]
        grad_x, grad_weight = _norm_backward(grad, *ctx.saved_tensors, ctx.eps, is_trained)  # type: ignore[call-arg]
        return grad_x, grad_weight if is_trained else None, None, None


@traceable(lambda x, *_: like(x)[0])
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    return ROTATE_HEADS(x, cos, sin, transposed)


class Rotation(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)  # all layers share these, but not their widened copies
        return _rotate(x, cos.float(), sin.float(), False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos.float(), sin.float(), True), None, None


@traceable(lambda gate, *_: like(gate)[0])
def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return rowwise.GATED_ACTIVATION(gate, up, activation)


@traceable(lambda grad, *_: like(grad, grad, grad))
def _gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    return GATED_BACKWARD(grad, gate, up, activation)


@traceable(lambda a, b: a.new_empty(len(a), b.shape[1]))
def _int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return int8_matmul(a, b)


def _multiply(a: Tensor, b: Tensor, in_int8: bool) -> Tensor:
    return _int8_matmul(a, b) if in_int8 else a @ b


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class Int8Linear(Function):
    """The product of a linear layer, and both of its gradients, in integer arithmetic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _int8_matmul(x, weight.T)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad_x = _int8_matmul(grad, weight) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else _int8_matmul(grad.T, x)


def linear(x: Tensor, weight: Tensor, in_int8: bool) -> Tensor:
    if not in_int8:
        return torch.nn.functional.linear(x, weight)
    dtype = product_dtype(x)
    out = Int8Linear.apply(_rows(x).to(dtype), weight.to(dtype))  # type: ignore[no-untyped-call]
    return out.view(*x.shape[:-1], len(weight))


class Gate(Function):
    """With a `weight`, the linear layer that follows is included, so its input is not saved.

    The inputs are then matrices.
    """

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: str, weight: Tensor | None, in_int8: bool
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation, ctx.in_int8 = activation, in_int8
        out = _gate(gate, up, activation)
        return out if weight is None else _multiply(out, weight.T, in_int8)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        (gate, up, weight), grad_weight = ctx.saved_tensors, None
        with torch.autocast(grad.device.type, enabled=False):
            grad_out = grad if weight is None else _multiply(grad, weight, ctx.in_int8)
            grad_gate, grad_up, out = _gate_backward(grad_out, gate, up, ctx.activation)
            if ctx.needs_input_grad[3]:
                grad_weight = _multiply(grad.T, out, ctx.in_int8)
        return grad_gate, grad_up, None, grad_weight, None


def gated_linear(
    gate: Tensor, up: Tensor, activation: str, weight: Tensor, in_int8: bool
) -> Tensor:
    operands = _rows(gate), _rows(up), activation, weight.to(gate.dtype), in_int8
    return Gate.apply(*operands).view(*gate.shape[:-1], len(weight))  # type: ignore[no-untyped-call]


@traceable(lambda query, *_: (*like(query), query.new_empty(query.shape[:3], dtype=torch.float32)))
def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    op = attention.VARLEN_ATTENTION_FORWARD if _is_varlen(mask) else attention.ATTENTION_FORWARD
    return op(query, key, value, scale, mask)


@traceable(lambda grad, saved, *_: like(*saved[:3]))
def _attend_backward(
    grad: Tensor, saved: list[Tensor], scale: float, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    op = attention.VARLEN_ATTENTION_BACKWARD if _is_varlen(mask) else attention.ATTENTION_BACKWARD
    return op(grad, *saved, scale, mask)


def _is_varlen(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.int32


class Attention(Function):
    """In place of a mask, it may be given each token's first key."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None
    ) -> Tensor:
        out, log_sums = _attend(query, key, value, scale, mask)
        ctx.save_for_backward(query, key, value, out, log_sums, mask)
        ctx.scale = scale
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        *saved, mask = ctx.saved_tensors
        return *_attend_backward(grad, saved, ctx.scale, mask), None, None
