"""The modules that hold quantized matrices.

Their tensors are integers, so that `to(dtype)` leaves them alone, and are parameters, so that
`to(device)` keeps a tied head tied.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from ds_accel import DsAccelError
from ds_accel.contracts import op_named
from ds_models import _internals, stock
from ds_models.formats import FORMATS
from ds_models.formats.lora import Factors
from ds_models.formats.matrices import Quantized, expert_operands, run
from ds_models.formats.panels import GROUP, PANEL_ROWS
from ds_models.formats.weights import QuantizedWeight, refuse_change
from ds_models.ops.experts import by_expert

Stored = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each parameter's shape and dtype
Added = dict[str, list[Factors]]  # the adapters of each matrix


class Layout(NamedTuple):
    """A layer may stack several matrices, such as query, key and value. Each starts a panel."""

    outputs: tuple[int, ...]
    inputs: int
    experts: tuple[int, ...] = ()  # their number, if each has a matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.experts, sum(self.outputs), self.inputs

    @property
    def panels(self) -> list[int]:
        return [-(-count // PANEL_ROWS) for count in self.outputs]

    def stored(self, name: str, format: str) -> Stored:
        blocks = *self.experts, sum(self.panels), -(-self.inputs // GROUP)
        return {
            f"{name}_codes": ((*blocks, FORMATS[format].bits, PANEL_ROWS, 4), torch.uint8),
            f"{name}_scales": ((*blocks, PANEL_ROWS), torch.int16),
        }


class QuantizedModule(nn.Module):
    """`layouts` has the name of each float parameter that was replaced."""

    format: str
    layouts: dict[str, Layout]
    origin: tuple[type[nn.Module], torch.dtype]  # the float module's class and dtype

    def stored(self) -> Stored:
        each = (layout.stored(name, self.format) for name, layout in self.layouts.items())
        return {name: facts for stored in each for name, facts in stored.items()}

    def matrices(self, name: str) -> list[Quantized]:
        layout, (codes, scales) = self.layouts[name], self._tensors(name)
        if len(layout.outputs) == 1:
            return [Quantized(self.format, codes, scales, layout.outputs[0], layout.inputs)]
        parts = zip(
            codes.split(layout.panels), scales.split(layout.panels), layout.outputs, strict=True
        )
        return [Quantized(self.format, c, s, outputs, layout.inputs) for c, s, outputs in parts]

    def factors(self, name: str) -> list[Factors]:
        """Any that `keep_factors` gave it."""
        a = getattr(self, f"{name}_lora_a", None)
        return [] if a is None else [Factors(a, getattr(self, f"{name}_lora_b"))]

    def __getattr__(self, name: str) -> Any:
        return QuantizedWeight.of(self, name) if self._is_float(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_float(name):
            super().__setattr__(name, value)
        elif not (isinstance(value, QuantizedWeight) and value.is_all_of(self, name)):
            refuse_change()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self._is_float(name):
            refuse_change()
        super().register_parameter(name, param)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """peft trains a copy of each of its `modules_to_save`, so that one is decoded."""
        if _internals.is_inside_peft("update"):
            return self._decoded()
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin

    def _decoded(self) -> nn.Module:
        kind, dtype = self.origin
        nn.Module.__init__(floats := object.__new__(kind))
        own = {*vars(floats), "format", "layouts", "origin"}
        vars(floats).update(
            {k: v for k, v in vars(self).items() if k not in own and not callable(v)}
        )
        for name, child in self.named_children():
            floats.add_module(name, copy.deepcopy(child))
        for name, buffer in self.named_buffers(recurse=False):
            floats.register_buffer(name, buffer.clone(), persistent=False)
        if isinstance(self, nn.Linear):
            floats.register_parameter("bias", copy.deepcopy(self.bias))
        for name in self.layouts:
            rows = torch.cat([matrix.floats() for matrix in self.matrices(name)], -2).to(dtype)
            floats.register_parameter(
                name, nn.Parameter(rows.T.contiguous() if kind is Conv1D else rows)
            )
        return floats

    def extra_repr(self) -> str:
        shapes = (f"{name}={layout.shape}" for name, layout in self.layouts.items())
        return ", ".join([self.format, *shapes])

    def _tensors(self, name: str) -> tuple[Tensor, Tensor]:
        codes, scales = self.layouts[name].stored(name, self.format).items()
        return self._checked(*codes), self._checked(*scales)

    def _checked(self, name: str, facts: tuple[tuple[int, ...], torch.dtype]) -> Tensor:
        """Kernels are given these with no further check."""
        tensor: Tensor = getattr(self, name).data
        if (found := (tuple(tensor.shape), tensor.dtype)) != facts:
            raise ValueError(f"{name} has shape and dtype {found}, not {facts}")
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() < tensor.nbytes:
            raise ValueError(f"{name} is not contiguous, or has been freed")
        return tensor

    def _is_float(self, name: str) -> bool:
        return name in vars(self).get("layouts", ())


class QuantizedLinear(QuantizedModule, nn.Linear):
    """peft adapts it as it does any linear layer."""

    in_features = property(lambda self: self.layouts["weight"].inputs)
    out_features = property(lambda self: self.layouts["weight"].shape[0])

    def whole(self) -> Quantized | None:
        """As one matrix, unless there is padding between those that it stacks."""
        if any(count % PANEL_ROWS for count in self.layouts["weight"].outputs[:-1]):
            return None
        return Quantized(self.format, *self._tensors("weight"), self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(x)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # raw pointers cannot be traced
    def _forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"the input has shape {tuple(x.shape)}, not [..., {self.in_features}]")
        result = _project(x.reshape(-1, self.in_features), self.weight, self.factors("weight"))
        result = result.view(*x.shape[:-1], self.out_features)
        return result if self.bias is None else result + self.bias.to(result.dtype)


def _project(rows: Tensor, weight: Tensor, added: list[Factors]) -> Tensor:
    return sum((factors(rows) for factors in added), linear(rows, weight.to(rows.dtype)))


class QuantizedEmbedding(QuantizedModule):
    like: Tensor  # empty, and there to take on the model's dtype

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # raw pointers cannot be traced
    def forward(self, input_ids: Tensor) -> Tensor:
        (matrix,), ids = self.matrices("weight"), input_ids
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"input_ids must be int32 or int64, not {ids.dtype}")
        tokens = ids.flatten().tolist()
        for extreme in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= extreme < matrix.outputs:
                raise IndexError(f"there is no token {extreme} among {matrix.outputs}")
        embedded = self.like.new_empty((*ids.shape, matrix.inputs))
        run("embedding", ids.long().flatten(), matrix, embedded.view(-1, matrix.inputs))
        factor = getattr(self, "embed_scale", None)  # Gemma's
        return embedded if factor is None else embedded * factor.to(embedded.dtype)


class QuantizedExperts(QuantizedModule):
    act_fn: nn.Module

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        """peft looks here for its `target_parameters`. Others would take them for storage."""
        is_for_peft = _internals.is_called_for_peft_targets()
        stand_ins = [(name, getattr(self, name)) for name in self.layouts if is_for_peft]
        return iter([*super().named_parameters(*arguments, **options), *stand_ins])

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, added: Added | None = None) -> Any:
        return self._forward(x, chosen, shares, added or {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, x: Tensor, chosen: Tensor, shares: Tensor, added: Added) -> Any:
        added = {name: [*self.factors(name), *added.get(name, ())] for name in self.layouts}
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or shares.requires_grad)
        if x.numel() and (needs_gradient or any(added.values())):
            return self._by_expert(x, chosen, shares, added)
        (gate_up,), (down,) = self.matrices("gate_up_proj"), self.matrices("down_proj")
        given = {"chosen": chosen.int(), "shares": shares.float(), **expert_operands(gate_up, down)}
        with torch.no_grad():
            op = op_named(f"gated_experts[{self.format}]")
            return op(x=x, activation=stock.activation_of(self.act_fn), **given)

    def _by_expert(self, x: Tensor, chosen: Tensor, shares: Tensor, added: Added) -> Tensor:
        # Indexing would give each expert a gradient as large as all of theirs.
        apart = {
            name: [(a.unbind(), b.unbind(), s) for a, b, s in each] for name, each in added.items()
        }

        def project(rows: Tensor, name: str, expert: int) -> Tensor:
            own = [Factors(a[expert], b[expert], scale) for a, b, scale in apart[name]]
            return _project(rows, getattr(self, name)[expert], own)

        def mlp(rows: Tensor, expert: int) -> Tensor:
            gate, up = project(rows, "gate_up_proj", expert).chunk(2, 1)
            return project(self.act_fn(gate) * up, "down_proj", expert)

        return by_expert(x, chosen, shares, mlp)


def refuse_saving(*arguments: object, **options: object) -> None:
    raise DsAccelError("a quantized model is saved only whole, with its language-model head")


def as_rows(module: Any) -> Tensor:
    """A linear layer's weight as `[outputs, inputs]`. GPT-2 stores the transpose."""
    weight: Tensor = module.weight.data
    return weight if isinstance(module, nn.Linear) else weight.t()


def set_rows(module: Any, rows: Tensor) -> None:
    module.weight.data = rows if isinstance(module, nn.Linear) else rows.t()
