"""The modules that hold quantized matrices.

Their tensors are integers, so that `to(dtype)` leaves them alone, and are parameters, so that
`to(device)` keeps a tied head tied.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_accel.contracts import op_named
from ds_accel.tensors import FLOATS, holds_values
from ds_models import stock
from ds_models.formats import FORMATS
from ds_models.formats.panels import GROUP, PANEL_ROWS
from ds_models.no_backward import without_backward

Stored = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each parameter's shape and dtype


@dataclass(frozen=True)
class Quantized:
    """A matrix, or one for each expert, as the ops of its format take it."""

    format: str
    codes: Tensor
    scales: Tensor
    outputs: int
    inputs: int

    def __getitem__(self, rows: slice) -> Quantized:
        """The first of the rows must start a panel."""
        panels = slice(rows.start // PANEL_ROWS, -(-rows.stop // PANEL_ROWS))
        stored = self.codes[panels], self.scales[panels]
        return Quantized(self.format, *stored, rows.stop - rows.start, self.inputs)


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

    def stored(self) -> Stored:
        each = (layout.stored(name, self.format) for name, layout in self.layouts.items())
        return {name: facts for stored in each for name, facts in stored.items()}

    def matrices(self, name: str) -> list[Quantized]:
        layout = self.layouts[name]
        codes, scales = (
            self._checked(*entry) for entry in layout.stored(name, self.format).items()
        )
        if len(layout.outputs) == 1:
            return [Quantized(self.format, codes, scales, layout.outputs[0], layout.inputs)]
        parts = zip(
            codes.split(layout.panels), scales.split(layout.panels), layout.outputs, strict=True
        )
        return [Quantized(self.format, c, s, outputs, layout.inputs) for c, s, outputs in parts]

    def __getattr__(self, name: str) -> Any:
        self._refuse_float(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_float(name)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._refuse_float(name)
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        shapes = (f"{name}={layout.shape}" for name, layout in self.layouts.items())
        return ", ".join([self.format, *shapes])

    def _checked(self, name: str, facts: tuple[tuple[int, ...], torch.dtype]) -> Tensor:
        """Kernels are given these with no further check."""
        tensor: Tensor = getattr(self, name).data
        if (found := (tuple(tensor.shape), tensor.dtype)) != facts:
            raise ValueError(f"{name} has shape and dtype {found}, not {facts}")
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() < tensor.nbytes:
            raise ValueError(f"{name} is not contiguous, or has been freed")
        return tensor

    def _refuse_float(self, name: str) -> None:
        if name in vars(self).get("layouts", ()):
            raise AttributeError(
                f"this layer is quantized to {self.format}, so it has no {name}; "
                "read or change weights before quantizing"
            )


class QuantizedLinear(QuantizedModule):
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            result = torch.cat([product(x, matrix) for matrix in self.matrices("weight")], -1)
        result = without_backward(result, [x])
        return result if self.bias is None else result + self.bias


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
        _run("embedding", ids.long().flatten(), matrix, embedded.view(-1, matrix.inputs))
        factor = getattr(self, "embed_scale", None)  # Gemma's
        return embedded if factor is None else embedded * factor.to(embedded.dtype)


class QuantizedExperts(QuantizedModule):
    act_fn: nn.Module

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Any:
        (gate_up,), (down,) = self.matrices("gate_up_proj"), self.matrices("down_proj")
        given = {"chosen": chosen.int(), "shares": shares.float(), **expert_operands(gate_up, down)}
        with torch.no_grad():
            op = op_named(f"gated_experts[{self.format}]")
            result = op(x=x, activation=stock.activation_of(self.act_fn), **given)
        return without_backward(result, [x])


def expert_operands(gate_up: Quantized, down: Quantized) -> dict[str, Any]:
    return {
        **{"gate_up_codes": gate_up.codes, "gate_up_scales": gate_up.scales},
        **{"down_codes": down.codes, "down_scales": down.scales, "inner_size": down.inputs},
    }


@torch.compiler.disable  # type: ignore[untyped-decorator]
def product(x: Tensor, matrix: Quantized) -> Tensor:
    if x.shape[-1:] != (matrix.inputs,):  # the op would take any size within the last group
        raise ValueError(f"the input has shape {tuple(x.shape)}, not [..., {matrix.inputs}]")
    rows = x.reshape(-1, matrix.inputs)
    out = rows.new_empty((len(rows), matrix.outputs))
    _run("linear", rows, matrix, out)
    return out.view(*x.shape[:-1], matrix.outputs)


def _run(name: str, given: Tensor, matrix: Quantized, out: Tensor) -> None:
    """With cold caches, an op's checks cost a twentieth of a token. Plain input needs few."""
    op, operands = op_named(f"{name}[{matrix.format}]"), (given, matrix.codes, matrix.scales)
    is_plain = (
        type(given) is Tensor
        and given.is_contiguous()
        and holds_values(given)
        and not given.requires_grad
        and given.device == matrix.codes.device == matrix.scales.device == out.device
        and out.dtype in FLOATS
        and out.numel()
    )
    if is_plain and hasattr(kernel := op.select(out.device, out.dtype)[1], "bind"):
        kernel.bind(*operands, out)()
    else:
        op(*operands, out=out)


def refuse_saving(*arguments: object, **options: object) -> None:
    raise DsAccelError(
        "from_pretrained could not open a quantized model; save it before quantizing"
    )


def as_rows(module: Any) -> Tensor:
    """A linear layer's weight as `[outputs, inputs]`. GPT-2 stores the transpose."""
    weight: Tensor = module.weight.data
    return weight if isinstance(module, nn.Linear) else weight.t()


def set_rows(module: Any, rows: Tensor) -> None:
    module.weight.data = rows if isinstance(module, nn.Linear) else rows.t()
