"""The order of a calibration's work."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ds_accel
from ds_models import _internals, hub
from ds_models.calibration import text
from ds_models.calibration.rounding import Calibrated
from ds_models.calibration.sensitivity import most_sensitive
from ds_models.calibration.stream import Stream
from ds_models.loading import load_merged, load_without_layers
from ds_models.pretrained import Pretrained

_HELD_OUT = 2048  # tokens
_FOR_SENSITIVITY = 2048
_WINDOW = 512
_AT_ONCE = 64  # rows of logits that are held in float64

Progress = Callable[[str, int, int], None]  # what it is doing, and how far it is of how much


class Result(NamedTuple):
    model: Any
    calibration: list[Tensor]
    written: int  # of those tokens, by the model
    in_int8: list[str]
    held_out: int  # tokens
    divergence: float
    agreement: float


def quantize(
    pretrained: Pretrained,
    format: str,
    dtype: torch.dtype,
    tokens: int,
    examples: Iterable[Sequence[int]] = (),
    held_out: Iterable[Sequence[int]] = (),
    progress: Progress = lambda *_: None,
) -> Result:
    """On the host. The model writes whatever the examples lack of `tokens`."""
    limit, saved_dtype = pretrained.limit or _WINDOW, dtype
    dtype = torch.float32 if dtype == torch.float16 else dtype  # which few processors multiply fast
    tokens *= format == "int4"  # int8's errors are too small to be worth it
    given = _windows(examples, tokens, min(limit, _WINDOW))
    unseen = _windows(held_out, _HELD_OUT, min(limit, _WINDOW))
    with torch.random.fork_rng([]), hub.using(pretrained.name):
        torch.manual_seed(0)
        progress("loading", 0, 1)
        # torch attends with one query three times as fast in float32.
        rough, length = load_merged(pretrained, torch.float32, format), min(limit, text.LENGTH)
        written = tokens - sum(map(len, given))
        lacking = -(-written // length)
        count, own = lacking + (0 if unseen else _HELD_OUT // text.LENGTH), list[Tensor]()
        progress("writing text", 0, count)
        for sequence in text.own_text(rough, pretrained.tokenizer, count, length):
            own.append(sequence)
            progress("writing text", len(own), count)
        calibration = given + [own[n][: written - n * length] for n in range(lacking)]
        unseen = unseen or own[lacking:]
        progress("finding sensitive matrices", 0, bool(tokens))
        pieces = (piece for sequence in calibration for piece in sequence.split(text.LENGTH))
        in_int8 = most_sensitive(
            rough.to(dtype), [*itertools.islice(pieces, _FOR_SENSITIVITY // text.LENGTH)]
        )
        del rough

        shell = load_without_layers(pretrained, dtype)
        streams, kept = ([Stream(shell, x) for x in each] for each in (calibration, unseen))
        del shell
        ds_accel.get_accelerator().empty_cache()
        layers, done = pretrained.config.get_text_config().num_hidden_layers, itertools.count(1)

        def on_layer() -> None:
            progress("quantizing layers", next(done), layers)

        def rounding(model: Any) -> Calibrated:
            return Calibrated(model, format, in_int8, streams, kept, on_layer)

        model = load_merged(pretrained, dtype, format, rounding=rounding)
        streams.clear()
        progress("comparing", 0, 1)
        scores = _compare(model, load_without_layers(pretrained, dtype), kept)
    if saved_dtype != dtype:
        wide = _internals.kept_in_fp32(model, saved_dtype)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and not any(re.search(each, name) for each in wide):
                tensor.data = tensor.data.to(saved_dtype)
    return Result(model, calibration, written, in_int8, sum(map(len, unseen)), *scores)


def _windows(examples: Iterable[Sequence[int]], tokens: int, size: int) -> list[Tensor]:
    """Each begins where an example does, and takes further ones until it is full."""
    windows: list[list[int]] = []
    for example in examples:
        if tokens <= 0:
            break
        if not windows or len(windows[-1]) == size:
            windows.append([])
        taken = example[: min(size - len(windows[-1]), tokens)]
        windows[-1] += map(int, taken)
        tokens -= len(taken)
    return [torch.tensor(window) for window in windows]


@torch.no_grad()
def _compare(model: Any, shell: Any, streams: list[Stream]) -> tuple[float, float]:
    """The mean KL divergence from the float model, and how often the top token is the same."""
    divergence = agreement = 0.0
    for stream in streams:
        both = stream.logits(shell), model(input_ids=stream.tokens[None], use_cache=False).logits[0]
        for rows in zip(*(logits.split(_AT_ONCE) for logits in both), strict=True):
            exact, ours = (each.double().log_softmax(1) for each in rows)
            divergence += (exact.exp() * (exact - ours)).sum().item()
            agreement += (exact.argmax(1) == ours.argmax(1)).sum().item()
    count = sum(len(stream.tokens) for stream in streams)
    return divergence / count, agreement / count
