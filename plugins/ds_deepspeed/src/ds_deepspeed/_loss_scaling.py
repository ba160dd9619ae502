"""Refusing a configuration that DeepSpeed would train wrongly.

With fp16 at ZeRO stage 0, it never scales the loss, yet it unscales the gradients.
"""

from __future__ import annotations

import functools
from typing import Any

from ds_deepspeed._internals import ENGINE_CHECK


def guard(engine_class: type) -> None:
    original = getattr(engine_class, ENGINE_CHECK)

    @functools.wraps(original)
    def check(engine: Any) -> Any:
        trains = engine.client_optimizer is not None or engine.optimizer_name() is not None
        is_scaled = engine.fp16_enabled() and engine.loss_scale() != 1
        if trains and is_scaled and not engine.zero_optimization():
            raise ValueError(
                "with fp16 at ZeRO stage 0, DeepSpeed divides the gradients by a loss scale that "
                "it never applied; use stage 1 or above, or bf16"
            )
        return original(engine)

    setattr(engine_class, ENGINE_CHECK, check)
