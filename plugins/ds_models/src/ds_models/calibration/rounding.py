"""Watching what each matrix of a layer is given, and rounding it to suit that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ds_models.calibration.gptq import Moments, round_with
from ds_models.calibration.stream import Stream
from ds_models.formats.matrices import Quantized
from ds_models.formats.quantizing import Rounding, decoder_of, quantized_in

_FEWEST_TOKENS = 128  # with fewer, compensating gains little, and can lose


class Calibrated(Rounding):
    """It is calibrated on `streams`, and takes those that are `held_out` along."""

    def __init__(
        self,
        model: Any,
        format: str,
        in_int8: Collection[str],
        streams: Sequence[Stream],
        held_out: Sequence[Stream],
        on_layer: Callable[[], object],
    ) -> None:
        super().__init__(format)
        self._family, self._in_int8 = decoder_of(model)[1], {*map(model.get_submodule, in_int8)}
        model.eval()
        if self._family.experts:  # grouped products take only some sizes
            model.set_experts_implementation("eager")
        self._streams, self._held_out, self._on_layer = streams, held_out, on_layer
        self._moments: dict[nn.Module, Moments] = {}
        self._routed: list[tuple[Tensor, ...]] = []  # the experts' inputs, choices and shares
        self._last: tuple[Tensor, Moments] | None = None

    def begin(self, layer: nn.Module) -> None:
        self._moments, self._routed = {}, []
        with torch.no_grad():
            for stream in self._held_out:
                stream.advance(layer)
            with contextlib.ExitStack() as hooks:
                for module in quantized_in(layer, self._family):
                    if self.format_of(module) == "int4":
                        hooks.enter_context(module.register_forward_pre_hook(self._watch))
                for stream in self._streams:
                    stream.advance(layer)
        self._last = None
        self._on_layer()

    def format_of(self, module: nn.Module) -> str:
        return "int8" if module in self._in_int8 else self.format

    def round(
        self, module: nn.Module, name: str, expert: int, rows: Tensor, out: Quantized
    ) -> None:
        moments = self._moments.get(module)
        if name != "weight" and self._routed:
            moments = self._of_expert(module, name, expert)
        if moments is None or moments.tokens < _FEWEST_TOKENS:
            super().round(module, name, expert, rows, out)
        else:
            round_with(moments, rows, out)

    def _watch(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0]
        if len(arguments) > 1:  # the moments of every expert at once would take more than these
            self._routed.append(arguments)
        elif self._last and self._last[0] is x:  # as queries, keys and values share theirs
            self._moments[module] = self._last[1]
        else:
            moments = self._moments[module] = self._moments.get(module) or Moments(x.shape[-1])
            moments.add(x)
            self._last = x, moments

    @torch.no_grad()
    def _of_expert(self, experts: Any, name: str, expert: int) -> Moments:
        """A token counts by the share that the expert has of it."""
        routed = [
            (x, *(chosen == expert).nonzero().T, shares) for x, chosen, shares in self._routed
        ]
        x = torch.cat([x[rows] for x, rows, _, _ in routed])
        if name == "down_proj":
            gate, up = linear(x, experts.gate_up_proj[expert]).chunk(2, 1)
            x = experts.act_fn(gate) * up
        moments = Moments(x.shape[1])
        moments.add(
            x * torch.cat([shares[rows, places] for _, rows, places, shares in routed])[:, None]
        )
        return moments
