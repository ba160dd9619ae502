"""The training workload, and its step on DeepSpeed. Nothing here imports ds-accel."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SETTINGS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}

Step = Callable[[], None]


def build(width: int = 384, layers: int = 6, heads: int = 6) -> nn.Sequential:
    torch.manual_seed(0)
    options: dict[str, Any] = {"dropout": 0, "batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))


def loss_of(model: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    tokens = torch.randint(256, (2, 65))
    logits = model(tokens[:, :-1]).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())


def deepspeed_step(stage: int, dtype: torch.dtype, offload: bool = False) -> Step:
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": SETTINGS},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage}
        | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
    model = build()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step() -> None:
        engine.backward(loss_of(engine))
        engine.step()

    return step
