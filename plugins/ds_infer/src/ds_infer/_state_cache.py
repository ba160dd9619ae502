"""Recurrent states, inside the layers that transformers' own DynamicCache has for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ds_infer._decoder import Decoder, DeltaRule, Recurrent
from ds_infer._step.caches import Sequences

_POOLS = "ds_infer_pools"  # the memory of a layer's states, for as long as they are views of it


def recorded_tokens(layer: Any, decoder: Decoder, tokens: int) -> int:
    """How many of a pass's last tokens `crop` must be able to take back, after a wrong guess."""
    if layer is None or not layer.record_past:
        return 0
    is_small = not any(isinstance(mixer, DeltaRule) for mixer in decoder.recurrent.values())
    return tokens if is_small else min(tokens, int(layer.recurrent_states_to_keep))


def check(layer: Any, mixer: Recurrent, batch: int) -> None:
    held = _held(layer) if layer.has_previous_state[0] else []
    wanted = [(batch, len(mixer.conv.weight)), *((batch, *s) for s in mixer.state_shapes[1:])]
    found = [(*state.shape[: 4 if index else 2],) for index, state in enumerate(held)]
    if held and found != wanted:
        raise ValueError(f"the cache's states have the shapes {found}, not {wanted}")


def reserve(layer: Any, mixer: Recurrent, batch: int, recorded: int) -> list[Tensor]:
    """A slot for each sequence, and as many again for each recorded token. All hold its state."""
    pools, held = getattr(layer, _POOLS, None), [] if layer is None else _held(layer)
    if pools and not recorded and _addresses(pools) == _addresses(held):
        return pools  # type: ignore[no-any-return]
    with torch.inference_mode(False):  # or they could not be written outside it
        pools = [
            mixer.conv.weight.new_zeros(recorded + 1, batch, *shape, dtype=torch.float32)
            for shape in mixer.state_shapes
        ]
    if held and layer.has_previous_state[0]:
        window = held[0][..., -pools[0].shape[2] :].detach().mT
        pools[0][:, :, -window.shape[1] :] = window
        for pool, state in zip(pools[1:], held[1:], strict=True):
            pool[:] = state.detach()
    return [pool.flatten(0, 1) for pool in pools]


def advance(layer: Any, pools: list[Tensor], tokens: int, recorded: int) -> None:
    layer.cumulative_length_linear.add_(tokens)
    if pools is getattr(layer, _POOLS, None) and layer.has_previous_state[0]:
        return
    windows, *states = (torch.unflatten(pool, 0, (recorded + 1, -1)) for pool in pools)
    inputs = windows[0].mT
    if recorded:
        goes_on = recorded == tokens and layer.has_previous_state[0]
        earlier = layer.conv_states[0][..., : -windows.shape[2]] if goes_on else inputs[..., :0]
        inputs = torch.cat([earlier, inputs, windows[1:, :, -1].permute(1, 2, 0)], 2)
    layer.conv_states[0], layer.conv_kernel_size[0] = inputs, windows.shape[2]
    layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    for by_token in states:
        layer.recurrent_states[0], layer.is_recurrent_states_initialized[0] = by_token[-1], True
        if recorded:
            layer.recurrent_states_history[0] += by_token[:-1].unbind()
    layer.dtype, layer.device = inputs.dtype, inputs.device
    setattr(layer, _POOLS, None if recorded else pools)


def describe(real: Tensor, recorded: int) -> tuple[Sequences, Tensor]:
    """Padding goes last, as one more sequence, in the order that this gives too."""
    batch, counts = len(real), real.cumsum(1)
    if recorded and (real[:, :-1] > real[:, 1:]).any():
        raise ValueError("a cache that records its past takes padding only before the tokens")
    rows, place = torch.arange(batch, device=real.device), counts - counts[:, -1:] + recorded
    targets = torch.where(real & (place >= 0), place * batch + rows[:, None], -1).flatten()
    order = real.flatten().logical_not().argsort(stable=True)
    starts = torch.cat([rows[:1], counts[:, -1].cumsum(0), rows[:1] + real.numel()])
    sources = torch.cat([rows, rows[:1] - 1])
    return Sequences(starts.int(), sources.int(), targets[order].int()), order


def _held(layer: Any) -> list[Tensor]:
    states = layer.conv_states[0], layer.recurrent_states[0]
    return [state for state in states if state is not None]


def _addresses(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.numel()) for tensor in tensors]
