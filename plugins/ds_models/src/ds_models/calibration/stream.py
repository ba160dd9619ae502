"""Running a float model over text one layer at a time, so that only that layer is held."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ds_models.formats.quantizing import decoder_of

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class _RecordedError(Exception):
    """The last layer has been called."""


class Stream:
    """One sequence on its way through the layers.

    The model's own code makes what else they take, such as masks, and so it fits every family.
    """

    def __init__(self, shell: Any, tokens: Tensor) -> None:
        """`shell` is the model, whose layers need no weights."""
        self.tokens = tokens
        self._calls: list[_Call] = []
        self._result: Any = None

        def record(hidden: Tensor, *arguments: Any, **options: Any) -> Tensor:
            self._result = self._result if self._calls else hidden
            self._calls.append((arguments, options))
            if len(self._calls) == len(layers):
                raise _RecordedError
            return self._result  # type: ignore[no-any-return]

        with _layers_as(shell, record) as layers, contextlib.suppress(_RecordedError):
            shell(input_ids=tokens[None], use_cache=False)

    def advance(self, layer: nn.Module) -> None:
        arguments, options = self._calls.pop(0)
        hidden = self._result if isinstance(self._result, Tensor) else self._result[0]
        self._result = layer(hidden, *arguments, **options)

    def logits(self, shell: Any) -> Tensor:
        """Once it has passed every layer."""
        with _layers_as(shell, lambda *_, **__: self._result):
            logits: Tensor = shell(input_ids=self.tokens[None], use_cache=False).logits[0]
        return logits


@contextlib.contextmanager
def _layers_as(shell: Any, forward: Any) -> Iterator[Sequence[nn.Module]]:
    base, family = decoder_of(shell)
    layers = getattr(base, family.layers)
    for layer in layers:
        vars(layer)["forward"] = forward
    try:
        with torch.no_grad():
            yield layers
    finally:
        for layer in layers:
            del vars(layer)["forward"]
