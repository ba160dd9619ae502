"""Keeping a prepared model away from trainers, which would wrap and scale it a second time.

They offer a model no hook, but each tests a flag on it before it trains. Ours raise when tested.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from ds_accel import DsAccelError
from ds_train import _internals, _names

_TRAINER_FLAG = "is_distributed_loading_by_transformers"
_TRL_FLAG = "is_loaded_in_4bit"

_REFUSAL = (
    "this model comes from ds_train.prepare(), which is for your own loop, and {} would set up "
    "its training a second time; leave out prepare(), and {}"
)
TRAINER_REFUSAL = _REFUSAL.format(
    "the Trainer", "call ds_train.huggingface.setup() and attach(trainer)"
)
_ACCELERATE_REFUSAL = _REFUSAL.format(
    "accelerate", "give accelerate the plain model and a ds_accel.optim.FusedAdamW"
)
_LIGHTNING_REFUSAL = _REFUSAL.format(
    "Lightning", "return a ds_accel.optim.FusedAdamW from configure_optimizers()"
)


class _Refusal:
    """A flag that raises when tested. A copy becomes `in_copies`, unless that is None."""

    def __init__(self, message: str, in_copies: bool | None) -> None:
        self._message, self._in_copies = message, in_copies

    def __bool__(self) -> NoReturn:
        raise DsAccelError(self._message)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_copies is None:
            return _Refusal, (self._message, None)
        return bool, (self._in_copies,)


def guard(model: nn.Module) -> None:
    """Make transformers' Trainer, accelerate and Lightning refuse what `prepare` returns."""
    inner = _names.unwrap(model)
    # A copy of the wrapper is a wrapper still, but a copy of what it holds is a plain model.
    for module, in_copies in {model: None, inner: False}.items():
        vars(module)[_TRAINER_FLAG] = _Refusal(TRAINER_REFUSAL, in_copies)
        vars(module)[_internals.ACCELERATE_FLAG] = _Refusal(_ACCELERATE_REFUSAL, in_copies)
    if model is not inner:  # TRL would miss a method of the wrapper before the Trainer starts
        vars(model)[_TRL_FLAG] = _Refusal(TRAINER_REFUSAL, None)
    for module in inner.modules():
        if isinstance(getattr(type(module), _TRAINER_FLAG, None), property):
            vars(module)[f"_{_TRAINER_FLAG}"] = _Refusal(TRAINER_REFUSAL, False)
    if isinstance(automatic := vars(inner).get(_internals.LIGHTNING_FLAG), bool):
        vars(inner)[_internals.LIGHTNING_FLAG] = _Refusal(_LIGHTNING_REFUSAL, automatic)
