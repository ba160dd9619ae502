"""The ops of recurrent layers, with their gradients. Tokens are flat, and sequences start anew."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ds_models.ops import convolution, delta_rule
from ds_train._fuse.tracing import first_order, like, traceable


def _slots(starts: Tensor, tokens: int, saves: bool) -> dict[str, Tensor]:
    """With `saves`, each sequence's last state goes to the slot of its number."""
    sources, targets = torch.full_like(starts[1:], -1), starts.new_full((tokens + 1,), -1)
    if saves:  # an empty sequence writes to the spare place
        last = torch.where(starts.diff() > 0, starts[1:] - 1, tokens)
        targets[last] = torch.arange(len(last), dtype=targets.dtype, device=targets.device)
    return {"starts": starts, "sources": sources, "targets": targets[:tokens]}


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32)


@traceable(lambda x, *_: like(x)[0])
def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, starts: Tensor
) -> Tensor:
    unused = _floats(x, 1, *weight.shape[::-1])
    slots = _slots(starts, len(x), saves=False)
    return convolution.CAUSAL_CONV(x, weight, bias, activated, **slots, states=unused)


@traceable(
    lambda grad, x, weight, *_: (*like(x), _floats(x, *weight.shape), _floats(x, len(weight)))
)
def _convolve_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor, activated: bool
) -> tuple[Tensor, Tensor, Tensor]:
    given = {"grad": grad, "x": x, "weight": weight, "bias": bias, "starts": starts}
    return convolution.CAUSAL_CONV_BACKWARD(**given, activated=activated)


class CausalConv(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, starts: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, starts)
        ctx.activated = activated
        return _convolve(x, weight, bias, activated, starts)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, starts = ctx.saved_tensors
        grad_x, grad_weight, grad_bias = _convolve_backward(
            grad, x, weight, bias, starts, ctx.activated
        )
        return grad_x, grad_weight, None if bias is None else grad_bias, None, None


_DELTA_INPUTS = ("qkv", "a", "b", "a_log", "dt_bias", "starts")
_DELTA_SIZES = ("key_heads", "key_dim", "value_dim")


def _states(inputs: list[Tensor], sizes: list[int], saves: bool) -> Tensor:
    qkv, a, *_, starts = inputs
    return _floats(qkv, len(starts) - 1 if saves else 1, a.shape[1], *sizes[1:])


def _results(inputs: list[Tensor], sizes: list[int], saves: bool) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(*inputs[1].shape, sizes[2]), _states(inputs, sizes, saves)


@traceable(_results)
def _delta_rule(inputs: list[Tensor], sizes: list[int], saves: bool) -> tuple[Tensor, Tensor]:
    given = dict(zip((*_DELTA_INPUTS, *_DELTA_SIZES), (*inputs, *sizes), strict=True))
    given |= _slots(inputs[-1], len(inputs[0]), saves)
    states = _states(inputs, sizes, saves)
    return delta_rule.GATED_DELTA_RULE(**given, states=states).to(inputs[0].dtype), states


@traceable(
    lambda grad, inputs, _: (*like(inputs[0]), *(_floats(grad, *grad.shape[:2]) for _ in "ab"))
)
def _delta_rule_backward(
    grad: Tensor, inputs: list[Tensor], sizes: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    given = dict(zip((*_DELTA_INPUTS, *_DELTA_SIZES), (*inputs, *sizes), strict=True))
    return delta_rule.GATED_DELTA_RULE_BACKWARD(grad=grad, **given)


class GatedDeltaRule(Function):
    """Its second result is each sequence's last state, if it `saves` them."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        starts: Tensor,
        sizes: list[int],
        saves: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(qkv, a, b, a_log, dt_bias, starts)
        ctx.sizes, ctx.saves = sizes, saves
        if saves:
            ctx.set_materialize_grads(False)
        return _delta_rule([qkv, a, b, a_log, dt_bias, starts], sizes, saves)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, grad_states: Tensor | None) -> Any:
        if ctx.saves and grad_states is not None:
            raise RuntimeError("a fused model has no gradient through its cache's recurrent states")
        _, a, b, a_log, dt_bias, _ = inputs = list(ctx.saved_tensors)
        grad_qkv, grad_log_decay, grad_beta = _delta_rule_backward(grad, inputs, ctx.sizes)
        beta = b.float().sigmoid()
        grad_a = grad_log_decay * -a_log.exp() * (a + dt_bias).sigmoid()
        grad_a_log = (grad_log_decay * delta_rule.log_decay(a, a_log, dt_bias)).sum(0)
        return (
            grad_qkv,
            grad_a,
            grad_beta * beta * (1 - beta),
            grad_a_log,
            grad_a.sum(0),
            *[None] * 3,
        )
