"""What a request asks for. Imports no torch, so that a command's mistakes answer at once."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

MAX_STOPS, LONGEST_STOP, MAX_LOGPROBS = 64, 1000, 20

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (numbers.Integral, 1, math.inf),
    "temperature": (numbers.Real, 0, 10**6),
    "top_p": (numbers.Real, 0, 1),
    "top_k": (numbers.Integral, 0, math.inf),
    "min_p": (numbers.Real, 0, 1),
    "repetition_penalty": (numbers.Real, 0.01, 100),
    "frequency_penalty": (numbers.Real, -100, 100),
    "presence_penalty": (numbers.Real, -100, 100),
    "seed": (numbers.Integral, -(2**63), 2**64),
    "logprobs": (numbers.Integral, 0, MAX_LOGPROBS),
}
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A sampling setting that is None is the model's own."""

    max_new_tokens: int | None = 64  # or None, for as many as fit
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    schema: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None:
                _check(name, value, *limits)
        for token, bias in (self.logit_bias or {}).items():
            _check("a token in logit_bias", token, numbers.Integral, 0, math.inf)
            _check("a value in logit_bias", bias, numbers.Real, -100, 100)
        if len(self.stops) > MAX_STOPS or not all(
            isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in self.stops
        ):
            raise ValueError(
                f"stop takes up to {MAX_STOPS} texts of 1 to {LONGEST_STOP} characters"
            )
        if not isinstance(self.schema, Mapping | None):
            raise ValueError("schema must be a JSON Schema, as a dict")
        if self.schema is not None and (self.ignore_eos or self.stops):
            raise ValueError("a schema ends the reply, so it cannot go with stop or ignore_eos")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Settings:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            raise TypeError(f"there is no setting {name}; there are {', '.join(names)}")
        return cls(**given)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def filled(self, generation_config: Any) -> Settings:
        own = {name: getattr(generation_config, name, None) for name in _NEUTRAL}
        if not getattr(generation_config, "do_sample", False):
            own = {"temperature": 0.0, "repetition_penalty": own["repetition_penalty"]}
        defaults: dict[str, Any] = _NEUTRAL | {k: v for k, v in own.items() if v is not None}
        return dataclasses.replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )


def _check(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        number = "a whole number" if kind is numbers.Integral else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {number} {bounds}, not {value!r:.40}")
