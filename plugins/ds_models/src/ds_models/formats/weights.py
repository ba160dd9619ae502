"""What a quantized module gives for its float weight: a read-only tensor that holds no floats.

peft reads a weight's shape and dtype, and losses such as TRL's multiply by slices of the head's.
Those products run in integers, in autograd's backward pass too. Any other use decodes a copy.
"""

# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ds_accel import DsAccelError
from ds_accel.tensors import FLOATS
from ds_models import _internals
from ds_models.formats.matrices import Quantized, add_gradient, product
from ds_models.formats.panels import PANEL_ROWS

_aten = torch.ops.aten


@dataclass(frozen=True)
class _View:
    """The codes are looked up at each use, since FSDP gathers and frees them."""

    module: Any
    name: str
    expert: int | None = None
    rows: range | None = None
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, outputs, inputs = self.module.layouts[self.name].shape
        matrix = outputs if self.rows is None else len(self.rows), inputs
        return *experts[: self.expert is None], *matrix[:: -1 if self.is_transposed else 1]

    def matrices(self) -> list[Quantized]:
        found: list[Quantized] = self.module.matrices(self.name)
        if self.expert is not None:
            found = [found[0].expert(self.expert)]
        return found if self.rows is None else [found[0][self.rows.start : self.rows.stop]]

    def sliced(
        self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> _View | None:
        """None unless it takes neighbouring rows, from the start of a panel."""
        outputs = self.module.layouts[self.name].outputs
        if len(self.shape) > 2 or len(outputs) > 1 or dim % 2 != self.is_transposed:
            return None
        rows = (self.rows or range(outputs[0]))[start:end:step]
        is_aligned = rows and step == 1 and rows.start % PANEL_ROWS == 0
        return replace(self, rows=rows) if is_aligned else None


class QuantizedWeight(Tensor):
    source: _View | Tensor  # the latter where a view takes its rows apart
    __torch_function__ = _internals.NO_TORCH_FUNCTION

    @staticmethod
    def of(module: Any, name: str) -> Any:
        return _lazy(_View(module, name), torch.float32)

    def is_all_of(self, module: Any, name: str) -> bool:
        return isinstance(self.source, _View) and self.source == _View(module, name)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        refuse_change()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<quantized weight of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _floats(self).__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for written in _internals.written_by(op, args, kwargs):
            if isinstance(written, cls):
                refuse_change()
        result = (
            _viewed(op, args, kwargs) if isinstance(args[0], cls) else _multiplied(op, args, kwargs)
        )
        if result is not None:
            return result
        if op.overloadpacket.__name__.startswith("new_"):  # which take only its dtype and device
            return op(
                torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs
            )
        if op.is_view:  # of a copy, so a write to it would be lost
            return _internals.pytree.tree_map(_decoded, op(_floats(args[0]), *args[1:], **kwargs))
        args, kwargs = _internals.pytree.tree_map_only(cls, _floats, (args, kwargs))
        return op(*args, **kwargs)


def _lazy(view: _View, dtype: torch.dtype) -> Any:
    device = getattr(view.module, f"{view.name}_codes").device
    weight = _internals.wrapper_tensor(QuantizedWeight, view.shape, dtype=dtype, device=device)
    weight.source = view
    return weight


def _decoded(floats: Tensor) -> Any:
    like = {"dtype": floats.dtype, "device": floats.device, "strides": floats.stride()}
    weight = _internals.wrapper_tensor(QuantizedWeight, floats.shape, **like)
    weight.source = floats
    return weight


def _floats(weight: QuantizedWeight) -> Tensor:
    if isinstance(view := weight.source, Tensor):
        return view
    whole = torch.cat([matrix.floats() for matrix in view.matrices()], -2).to(weight.dtype)
    return whole.mT.contiguous() if view.is_transposed else whole


def refuse_change() -> NoReturn:
    raise DsAccelError(
        "this weight is quantized, so it cannot change; change it before quantizing, or merge an "
        "adapter with ds-accel export --merge"
    )


def _viewed(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    weight, *rest = args
    view, dtype, is_matrix = weight.source, weight.dtype, weight.ndim == 2
    if isinstance(view, Tensor):
        return None
    if op is _internals.CONVERT:
        dtype, device = kwargs.get("dtype") or dtype, kwargs.get("device") or weight.device
        view = view if dtype in FLOATS and device == weight.device else None
    elif op is _aten.slice.Tensor:
        view = view.sliced(*rest)
    elif op is _aten.select.int and not is_matrix and rest[0] == 0:
        view = replace(view, expert=range(len(weight))[rest[1]])
    elif is_matrix and _transposes(op, rest):
        view = replace(view, is_transposed=not view.is_transposed)
    elif op not in (_aten.detach.default, _aten.alias.default):
        view = None
    return view and _lazy(view, dtype)  # type: ignore[no-any-return]


def _transposes(op: Any, rest: list[Any]) -> bool:
    if op is _aten.permute.default:
        return bool(rest[0][0] % 2)
    return op is _aten.t.default or (op is _aten.transpose.int and bool(sum(rest) % 2))


def _multiplied(op: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A plain matrix times the weight, or its transpose."""
    if op.overloadpacket not in (_aten.mm, _aten.addmm, _aten.addmm_):
        return None
    dtypes = [each for each in args if isinstance(each, torch.dtype)]
    *added, x, weight = args[: len(args) - len(dtypes)]
    if (kwargs.get("alpha", 1), kwargs.get("beta", 1)) != (1, 1) or not (
        isinstance(weight, QuantizedWeight)
        and isinstance(view := weight.source, _View)
        and all(type(each) in (Tensor, torch.nn.Parameter) for each in (*added, x))
        and (x.ndim, x.shape[-1], x.dtype) == (2, len(weight), weight.dtype)
    ):
        return None
    x, matrices = x.detach(), view.matrices()
    if view.is_transposed:
        parts = [product(x, matrix) for matrix in matrices]
        result = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    else:
        result = x.new_zeros(len(x), weight.shape[1], dtype=torch.float32)
        for part, matrix in zip(x.split([m.outputs for m in matrices], 1), matrices, strict=True):
            add_gradient(part, matrix, result)
    result = result + added[0] if added else result
    out = added[0] if op.overloadpacket is _aten.addmm_ else kwargs.get("out")
    if out is None:
        return result.to(dtypes[0] if dtypes else x.dtype)
    return (out if out.numel() else out.resize_(result.shape)).copy_(result)  # type: ignore[no-any-return]
