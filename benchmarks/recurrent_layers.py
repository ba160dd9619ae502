"""One recurrent layer's forward and backward passes as a sequence grows, beside transformers."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

import ds_accel
import ds_train
from harness import race
from shapes import SHAPES

LAYERS = {"Qwen3.5-0.8B": "linear_attn", "LFM2-350M": "conv"}
LENGTHS = (1000, 3000, 10_000)


def first_layer(shape: str) -> Any:
    config = AutoConfig.for_model(**SHAPES[shape] | {"num_hidden_layers": 1, "vocab_size": 8})
    return getattr(AutoModel.from_config(config, dtype=torch.bfloat16).layers[0], LAYERS[shape])


def passes(layer: Any, x: torch.Tensor) -> None:
    layer(x).sum().backward()


def peak_of(step: partial[None]) -> float:
    accelerator = ds_accel.get_accelerator()
    gc.collect(), accelerator.empty_cache(), accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    step()
    return (accelerator.max_memory_allocated() - before) / 2**20


def main() -> None:
    accelerator = ds_accel.get_accelerator()
    accelerator.cache_memory()
    print(accelerator.device_description())
    for shape in LAYERS:
        layers = {"ds-accel": ds_train.fuse(first_layer(shape)), "transformers": first_layer(shape)}
        for length in LENGTHS:
            x = torch.randn(1, length, 1024, dtype=torch.bfloat16, requires_grad=True)
            steps = {name: partial(passes, layer, x) for name, layer in layers.items()}
            peaks = {name: peak_of(step) for name, step in steps.items()}
            for name, seconds in race(steps, 1).items():
                print(
                    f"{shape} {length:6} tokens  {name:<13}{seconds:7.3f} s {peaks[name]:6.0f} MiB"
                )


if __name__ == "__main__":
    main()
