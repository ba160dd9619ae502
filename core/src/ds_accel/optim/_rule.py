"""All that one fused optimizer has of its own: its state's layout, and the op that updates it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_accel.contracts import Op
from ds_accel.optim import _blocks
from ds_accel.tensors import layout_guard, widest_float

HALF_DTYPES = (torch.bfloat16, torch.float16)
STEP, MASTER = "step", "master"
_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True)
class State:
    """One tensor of a parameter's state, which starts as `fill`.

    Its `dtype` is by default the parameter's, widened to float32. With a `block`, it is flat and
    has one value for each so many of the local elements, in row-major order. A state dict may lack
    it if it is `optional`.
    """

    dtype: torch.dtype | None = None
    block: int | None = None
    fill: float = 0
    optional: bool = False

    def dtype_for(self, param: Tensor) -> torch.dtype:
        return self.dtype or (torch.float32 if param.dtype in HALF_DTYPES else param.dtype)

    def shape_for(self, shard: Tensor) -> tuple[int, ...]:
        return (-(-shard.numel() // self.block),) if self.block else shard.shape

    def saved_shape(self, param: Tensor) -> tuple[int, ...]:
        """The shape of what `for_saving` returns."""
        return _blocks.saved_shape(param, self.block) if self.block else param.shape

    def for_saving(self, value: Tensor, param: Tensor) -> Tensor:
        """The blocks of a DTensor's shard become a DTensor, so that every rank's are saved."""
        return _blocks.for_saving(value, param, self.block) if self.block else value

    def from_saved(self, value: Any, param: Tensor, what: str = "the saved state") -> Any:
        """The inverse of `for_saving`, for the same sharding."""
        return _blocks.from_saved(value, param, self.block, what) if self.block else value


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """How one kind of parameter is stepped. Make each rule once: they are compared by identity.

    `op` has an `UpdateKernel` class as its reference, and two dtypes: the parameter's and the
    gradient's. `batch` is the named tuple of lists that its kernels get: `params`, `grads`,
    `steps`, `masters` if the rule keeps them, and for each key of `state`, that key with an "s".

    `convert(param, state, what)` returns a parameter's state in this rule's layout, if it was
    saved or stepped by a related rule. It must not change `state`. `what` names it in errors.
    """

    name: str
    op: Op
    batch: Callable[..., Any]
    state: Mapping[str, State]
    keeps_master: bool = True  # a float32 copy of each 16-bit parameter
    convert: Callable[[Tensor, Mapping[str, Any], str], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for key, state in self.state.items():
            if key in ("param", "grad", STEP, MASTER) or not (
                state.block is None or state.block > 0
            ):
                raise ValueError(f"{self.name}'s state {key!r} needs another name or block")
        keys = ("param", "grad", STEP, *[MASTER] * self.keeps_master, *self.state)
        for field in {f"{key}s" for key in keys} - inspect.signature(self.batch).parameters.keys():
            raise ValueError(f"{self.name}'s batch has no field {field}")

    @functools.cached_property
    def is_encoded(self) -> bool:
        """Whether some state has a dtype or shape of its own, as codes and their scales have."""
        return any(state.dtype or state.block for state in self.state.values())

    @functools.cached_property
    def alignment(self) -> int:
        """A parameter can be stepped in pieces that start at multiples of this."""
        return math.lcm(*(state.block or 1 for state in self.state.values()))

    def layout(self, param: Tensor) -> Mapping[str, State]:
        """All of this parameter's state but its step count."""
        has_master = self.keeps_master and param.dtype in HALF_DTYPES
        return {**self.state, MASTER: State(optional=True)} if has_master else self.state


class UpdateKernel:
    """The base of every optimizer's kernel.

    A kernel is built for one batch, and is given that batch again at each call. A batch is valid
    and not empty: one device, one parameter dtype, one gradient dtype, real numbers, no empty
    tensor, and for each parameter, dense tensors with the same order in memory. Between calls only
    the gradients' addresses may change, so a kernel may keep a table of the others. It must keep
    no reference to the tensors.
    """

    def __init__(self, batch: Any) -> None:
        pass

    @staticmethod
    def guard(tensors: Sequence[Tensor]) -> Callable[[Sequence[Any]], bool]:
        """A function that checks whether a list of tensors still has these addresses and layouts.

        It must not keep the tensors alive. Override this only if you can ask torch faster.
        """
        same_layout, addresses = layout_guard(tensors), list(map(Tensor.data_ptr, tensors))
        return lambda now: same_layout(*now) and list(map(Tensor.data_ptr, now)) == addresses

    def sum_squares(self, batch: Any) -> Tensor:
        """The sum of the gradients' squares, as a scalar on their device; float64 if it has it."""
        dtype = widest_float(batch.grads[0].device)
        norms = [torch.linalg.vector_norm(grad, dtype=dtype) for grad in batch.grads]
        return torch.stack(norms).square().sum()

    @staticmethod
    def grad_factor(
        squares: Tensor, max_norm: float | None, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The unscaled norm, and the float32 factor that unscales and clips. Both are scalars.

        The factor is NaN if the norm is not finite. Override this only to save launches.
        """
        norm = squares.sqrt() if scale is None else squares.sqrt() / scale
        factor = torch.ones_like(norm)
        if max_norm is not None:
            factor = (max_norm / (norm + _CLIP_EPSILON)).clamp_(max=1)
        if scale is not None:
            factor /= scale
        return norm, factor.float().where(norm < math.inf, math.nan)

    def update(self, batch: Any, config: Any, grad_factor: Tensor | None) -> None:
        """Take one step, and add one to `steps`.

        Gradients count as multiplied by `grad_factor`, a float32 scalar on the device. If that is
        NaN, nothing may change.
        """
        raise NotImplementedError

    @staticmethod
    def current_weights(batch: Any) -> list[Tensor]:
        """The tensors to update: the master weights if there are any, or else the parameters.

        Any element of a parameter that the user has changed is first copied into its master.
        """
        return [
            param if master is None else repair_master(master, param)
            for param, master in zip_longest(batch.params, getattr(batch, "masters", ()))
        ]

    @staticmethod
    def round_into_params(batch: Any) -> None:
        """Store the updated masters in their parameters."""
        for param, master in zip(batch.params, getattr(batch, "masters", ()), strict=False):
            if master is not None:
                param.copy_(master)


def repair_master(master: Tensor, param: Tensor) -> Tensor:
    """Where the master no longer rounds to its parameter, the user has written that, so it wins."""
    return torch.where(master.to(param.dtype) == param, master, param, out=master)


class KernelMaker(NamedTuple):
    """Builds the selected kernel of a rule for a batch."""

    rule: UpdateRule
    kernel_class: Callable[[Any], UpdateKernel]

    def __call__(self, batch: Any) -> UpdateKernel:
        return self.kernel_class(batch)


Offload = Callable[[KernelMaker, Any], UpdateKernel]
"""Builds a kernel for a batch whose state is on the host, given the maker of the host's own."""
