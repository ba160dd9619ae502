"""Choosing a token from one row of logits, on the host. No other request has a say."""

from __future__ import annotations

import math
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_accel import DsAccelError
from ds_infer._engine.grammar import Grammar
from ds_infer._engine.settings import Settings

Row = NDArray[np.float32]

_NEGLIGIBLE = 30.0  # a million tokens this far below the best have a chance of 1e-7 together
_COLDEST = 1e-6  # a lower temperature is greedy


class Logprob(NamedTuple):
    """By the model itself, before the temperature, the penalties and the schema."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, in order


class Sampler:
    """Each token takes one random number, so a seed fixes the reply however it is scheduled."""

    def __init__(
        self, settings: Settings, prompt: list[int], seed: int, grammar: Grammar | None
    ) -> None:
        self._settings, self._grammar = settings, grammar
        self._random = random.Random(int(seed) % 2**64)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()
        self._penalizes = bool(settings.frequency_penalty or settings.presence_penalty)
        self._edits = self._penalizes or self._seen or settings.logit_bias or grammar

    def pick(self, logits: Row) -> int:
        scores, token = logits, int(logits.argmax())  # a NaN counts as the highest
        if not math.isfinite(logits[token]):
            raise DsAccelError(
                "the model's logits are not finite: its weights are damaged, or they overflow in "
                "fp16 and need bf16"
            )
        if self._edits:
            scores = self._edited(logits.copy())
            token = int(scores.argmax())
        if (temperature := self._settings.temperature or 0) >= _COLDEST:
            token = self._draw(scores, float(scores[token]), temperature)
        if self._edits:
            self._note(token)
        return token

    def _edited(self, scores: Row) -> Row:
        settings = self._settings
        if self._seen and (penalty := settings.repetition_penalty):
            seen = np.fromiter(self._seen, np.int64)
            before = scores[seen]
            scores[seen] = np.where(before < 0, before * penalty, before / penalty)
        if self._penalizes and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            each, once = settings.frequency_penalty or 0, settings.presence_penalty or 0
            scores[list(self._counts)] -= counts * each + once
        if settings.logit_bias:
            scores[list(settings.logit_bias)] += list(settings.logit_bias.values())
        if self._grammar:
            self._grammar.mask(scores)
        return scores

    def _note(self, token: int) -> None:
        self._counts[token] += 1
        if self._seen:
            self._seen.add(token)
        if self._grammar:
            self._grammar.advance(token)

    def _draw(self, scores: Row, best: float, temperature: float) -> int:
        """In transformers' order: the temperature, top-k, top-p and min-p."""
        settings, floor = self._settings, best - _NEGLIGIBLE * temperature
        if settings.top_k and settings.top_k < len(scores):
            floor = max(floor, float(np.partition(scores, -settings.top_k)[-settings.top_k]))
        tokens = np.flatnonzero(scores >= floor)
        weights = np.exp((scores[tokens] - best) / temperature)
        if settings.top_p is not None and settings.top_p < 1:
            kept = _nucleus(weights, settings.top_p)
            tokens, weights = tokens[kept], weights[kept]
        if settings.min_p:
            weights[weights < settings.min_p] = 0
        sums = weights.cumsum(dtype=np.float64)
        return int(tokens[sums.searchsorted(self._random.random() * sums[-1], side="right")])


def _nucleus(weights: Row, share: float) -> NDArray[np.intp]:
    """The fewest of the heaviest that have this share. Of equals, the first come first."""
    total = float(weights.sum(dtype=np.float64))
    # The lightest cannot be among them, and most are that light.
    heavy = np.flatnonzero(weights >= min(1, (1 - share) * total / len(weights)))
    order = heavy[np.argsort(-weights[heavy], kind="stable")]
    return order[: weights[order].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def logprob_of(token: int, logits: Row, alternatives: int) -> Logprob:
    shifted = logits - logits.max()
    shifted -= math.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(alternatives, len(logits))
    close = np.flatnonzero(shifted >= (np.partition(shifted, -count)[-count] if count else 1))
    top = sorted(map(int, close), key=lambda each: -shifted[each])[:count]
    return Logprob(token, float(shifted[token]), {each: float(shifted[each]) for each in top})
