"""Choosing the matrices of an int4 model that gain most from int8."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ds_models.calibration.text import sample
from ds_models.formats.modules import QuantizedLinear, QuantizedModule
from ds_models.formats.panels import scale_and_zero
from ds_models.formats.quantizing import decoder_of

_GROWTH = 1.115  # over the size of the same model in llama.cpp's Q4_0


def most_sensitive(model: Any, sequences: Sequence[Tensor]) -> list[str]:
    """The paths of as many as the size allows. `model` is already in int4, rounded plainly."""
    modules = model.named_modules()
    paths = {
        m: path for path, m in modules if isinstance(m, QuantizedLinear) and m.format == "int4"
    }
    costs, spare, chosen = _costs(model, [*paths], sequences), _spare_bits(model), []
    for module in sorted(paths, key=lambda module: -costs[module] / _weights(module)):
        if 4 * _weights(module) <= spare:
            spare -= 4 * _weights(module)
            chosen.append(paths[module])
    return chosen


def _weights(module: QuantizedModule) -> int:
    return sum(math.prod(layout.shape) for layout in module.layouts.values())


def _spare_bits(model: Any) -> float:
    """Q4_0 has 4.5 bits for a weight, but 6.56 in a head whose rows divide by 256, or else 8.5."""
    head = model.lm_head
    stored = {
        getattr(m, min(m.stored())): m for m in model.modules() if isinstance(m, QuantizedModule)
    }
    weights = sum(map(_weights, stored.values()))
    in_int8 = sum(_weights(module) for module in stored.values() if module.format == "int8")
    head_bits = 8.5 if head.in_features % 256 else 6.5625
    theirs = 4.5 * weights + (head_bits - 4.5) * _weights(head)
    return _GROWTH * theirs - (4.5 * weights + 4 * in_int8)


def _variances(module: QuantizedLinear) -> Tensor:
    """Of each row's errors, but for a common factor."""
    matrices = module.matrices("weight")
    by_row = (scale_and_zero(matrix.scales, 4)[0].square().mean(1) for matrix in matrices)
    return torch.cat([x.flatten()[: m.outputs] for x, m in zip(by_row, matrices, strict=True)])


def _costs(model: Any, modules: list[QuantizedLinear], sequences: Sequence[Tensor]) -> Any:
    """The KL divergence that each module's rounding adds, but for a common factor.

    A row's errors reach its output by the size of the input, and the loss by the gradient for
    tokens that the model draws itself.
    """
    costs: Counter[nn.Module] = Counter()
    variances = {module: _variances(module) for module in modules}

    def add(module: Any, sizes: Tensor, grad: Tensor) -> None:
        costs[module] += (grad.float().square() @ variances[module] * sizes).sum().item()  # type: ignore[assignment]

    def watch(module: nn.Module, arguments: tuple[Tensor, ...], out: Tensor) -> None:
        sizes = arguments[0].detach().float().square().sum(-1)
        out.requires_grad_().register_hook(functools.partial(add, module, sizes))

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(watch))
        base, family = decoder_of(model)
        for layer in getattr(base, family.layers):  # or their activations would outweigh the model
            forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
            vars(layer)["forward"] = forward
            hooks.callback(vars(layer).pop, "forward")
        for tokens in sequences:
            logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
            cross_entropy(logits, sample(logits.detach()), reduction="sum").backward()
    return costs
