"""A model's tensors as the kernels take them, checked once and again whenever they change."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ds_infer import _internals
from ds_infer._families import TANH_GELUS, Family, Parts, alibi_slopes

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_facts = attrgetter("dtype", "shape")


def as_rows(module: Any) -> Tensor:
    """A linear layer's weight as `[outputs, inputs]`. GPT-2 stores the transpose."""
    weight: Tensor = module.weight.data
    return weight if isinstance(module, nn.Linear) else weight.t()


def set_rows(module: Any, rows: Tensor) -> None:
    module.weight.data = rows if isinstance(module, nn.Linear) else rows.t()


def blocks_of(base: Any, family: Family) -> list[Parts]:
    return [Parts._make(map(block.get_submodule, family.paths)) for block in base.h]


def outer_norms(base: Any, family: Family) -> list[Any]:
    return [base.word_embeddings_layernorm, base.ln_f] if family.is_bloom else [base.ln_f]


def check_modules(base: Any, family: Family, own_heads: slice, own_inner: slice) -> None:
    """The fused path calls none of the blocks' modules, so each must be what it seems."""
    config, width = base.config, base.config.hidden_size
    heads, inner = (part.stop - part.start for part in (own_heads, own_inner))
    attended = heads * (width // config.num_attention_heads)
    norm = (nn.LayerNorm, (width,))
    shapes = [(3 * attended, width), (width, attended), (inner, width), (width, inner)]
    qkv, projection, up, down = ((family.linear, shape) for shape in shapes)
    expected = dict.fromkeys(outer_norms(base, family), norm)
    for block in blocks_of(base, family):
        expected.update(zip(block, Parts(norm, qkv, projection, norm, up, down), strict=True))
    if len(base.h) != config.num_hidden_layers:
        raise ValueError(f"the model has {len(base.h)} layers, not {config.num_hidden_layers}")
    for name, module in base.named_modules():
        if module in expected or name.startswith("h.") or name == "drop":
            _check_unhooked(name, module)
        if name.startswith("h.") and module not in expected:
            _check_stock(name, module)
        if module not in expected:
            continue
        kind, shape = expected[module]
        if type(module) is not kind or module.weight is None or module.bias is None:
            raise TypeError(f"{name} is not a plain {kind.__name__} with a bias; merge any adapter")
        found = (module.weight if kind is nn.LayerNorm else as_rows(module)).shape
        if (found, module.bias.shape) != (shape, shape[:1]):
            raise ValueError(f"{name} has shape {tuple(found)}, not {shape}")
    check_parameters(base)


def check_parameters(model: Any) -> None:
    first = model.get_input_embeddings().weight
    for name, param in model.named_parameters():
        if type(param) is not nn.Parameter or param.is_meta:
            raise ValueError(f"{name} is sharded, quantized or not loaded")
        if param.dtype not in DTYPES:
            raise TypeError(f"{name} is {param.dtype}, not float32, bfloat16 or float16")
        if (param.dtype, param.device) != (first.dtype, first.device):
            raise ValueError(
                f"{name} is {param.dtype} on {param.device}, "
                f"but the embedding is {first.dtype} on {first.device}"
            )


def _check_stock(name: str, module: nn.Module) -> None:
    kind = type(module)
    is_gelu = kind in (type(ACT2FN[activation]) for activation in TANH_GELUS)
    if not (is_gelu or kind is nn.Dropout or kind.__module__.startswith("transformers.models.")):
        raise TypeError(f"{name} is a {kind.__name__}, which fused kernels would skip")


def _check_unhooked(name: str, module: nn.Module) -> None:
    hooks = [
        h for table in _internals.tables(module, _internals.HOOK_TABLES) for h in table.values()
    ]
    ours_to_skip = (getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
    if not all(ours_to_skip) or "forward" in vars(module):
        raise ValueError(f"{name} has a hook or a replaced forward, which fused kernels would skip")


class Weights:
    """Norms are (weight, bias, eps), and linear layers (rows, bias). They are views."""

    def __init__(self, base: Any, family: Family, heads: slice, inner: slice) -> None:
        check_modules(base, family, heads, inner)
        self.blocks = [Parts._make(map(_tensors, block)) for block in blocks_of(base, family)]
        self.outer_norms = list(map(_tensors, outer_norms(base, family)))
        self.dtype, self.device = base.ln_f.weight.dtype, base.ln_f.weight.device
        total = base.config.num_attention_heads
        slopes = alibi_slopes(total) if family.is_bloom else [0.0] * total
        self.slopes = torch.tensor(slopes[heads], dtype=torch.float32, device=self.device)
        self._tables = [table for module in base.modules() for table in _internals.tables(module)]
        self._params = list(base.parameters())
        # Kept, so that no new object can take the id of one that has been replaced
        self._members = [member for table in self._tables for member in table.values()]
        self._seen = self._state()

    def are_current(self) -> bool:
        return self._state() == self._seen

    def _state(self) -> tuple[list[int], list[int], list[Any]]:
        members = [id(member) for table in self._tables if table for member in table.values()]
        return members, list(map(Tensor.data_ptr, self._params)), list(map(_facts, self._params))


def _tensors(module: Any) -> tuple[Any, ...]:
    module.bias.data = module.bias.data.contiguous()
    if isinstance(module, nn.LayerNorm):
        module.weight.data = module.weight.data.contiguous()
        return module.weight.data, module.bias.data, float(module.eps)
    set_rows(module, as_rows(module).contiguous())
    return as_rows(module), module.bias.data


def fingerprint(model: nn.Module) -> list[str]:
    """A few values of each parameter: enough to tell one model from another."""
    corners = {name: p.detach()[(slice(4),) * p.ndim] for name, p in model.named_parameters()}
    return [
        f"{name} with checksum {math.fsum(corner.float().nan_to_num(0, 0, 0).flatten().tolist())}"
        for name, corner in corners.items()
    ]
