"""What `/metrics` reports."""

from __future__ import annotations

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ds_infer._engine.engine import Engine

_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences that wait for room in the batch or the cache",
    "cache_usage": "The share of the cache that running sequences hold",
    "preemptions": "Times that a sequence gave up its part of a full cache",
}
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="ds_accel", registry=registry)
        self.requests = counter("requests", "Requests for completions", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were answered")
        self.cached_tokens = counter("cached_tokens", "Tokens of those that the cache had")
        self.generated_tokens = counter("generated_tokens", "Tokens of replies")
        self.first_token = Histogram(
            "ds_accel_first_token_seconds", "Waits for a reply", buckets=_SECONDS, registry=registry
        )
        for name, meaning in _GAUGES.items():
            gauge = Gauge(name, meaning, namespace="ds_accel", registry=registry)
            gauge.set_function(partial(_read, engine, name))
        ProcessCollector(registry=registry)


def _read(engine: Engine, name: str) -> float:
    return float(getattr(engine.load, name))
