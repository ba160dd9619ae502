"""Clipping and skipping, with one meaning in every optimizer."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from ds_accel.optim._rule import UpdateKernel


class Outcome(NamedTuple):
    """Scalars on the device, so that a step needs no synchronize."""

    grad_norm: Tensor  # unscaled, before clipping
    grad_factor: Tensor

    @property
    def skipped(self) -> Tensor:
        return self.grad_factor.isnan()


def norm_limit(max_grad_norm: object) -> float | None:
    """As a kernel takes it: 0 clips nothing, but the norm is still measured."""
    if max_grad_norm is None:
        return None
    is_number = isinstance(max_grad_norm, int | float) and not isinstance(max_grad_norm, bool)
    if not (is_number and max_grad_norm >= 0):  # type: ignore[operator]
        raise ValueError(
            f"max_grad_norm must be a positive number, 0 or None, not {max_grad_norm!r}"
        )
    return max_grad_norm or math.inf  # type: ignore[return-value]


class Clipping:
    """A base for optimizers. It gives them `max_grad_norm`, `grad_norm` and `step_skipped`."""

    _outcome: Outcome | None = None

    @property
    def max_grad_norm(self) -> float | None:
        value: float | None = vars(self).get("max_grad_norm")
        return value

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        norm_limit(value)
        vars(self)["max_grad_norm"] = value

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and before clipping, if it measured one."""
        return None if self._outcome is None else self._outcome.grad_norm

    @property
    def step_skipped(self) -> bool:
        """Whether a non-finite gradient skipped the last step. Reading it waits for the device."""
        return self._outcome is not None and bool(self._outcome.skipped)

    def clip_factor(self, squares: Tensor | None) -> float:
        """For a step that scales the gradients itself, given the sum of their squares, if any.

        It records the outcome, and is NaN if the step must be skipped.
        """
        self._outcome = None
        if squares is None:
            return 1.0
        limit = norm_limit(self.max_grad_norm)
        self._outcome = Outcome(*UpdateKernel.grad_factor(squares, limit, None))
        return float(self._outcome.grad_factor)
