"""Held-out loss after training in integer arithmetic, beside bf16 and QLoRA's NF4."""

from __future__ import annotations

import argparse
import statistics
from functools import partial

import peft
import torch
import transformers
from bitsandbytes import functional as nf4
from torch import nn

import ds_models
from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW, fuse
from lean_quality import SEEDS, finetuning_job, train

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
ADAPTED = ("lora-bf16", "lora-int8", "lora-nf4", "lora-int4")
WHOLE = ("bf16", "matmul")


def build(name: str, method: str) -> nn.Module:
    format = method.removeprefix("lora-") if method.startswith("lora-int") else None
    with torch.random.fork_rng():  # so that a seed gives every method the same adapter and batches
        model = ds_models.load(name, torch.bfloat16, format)
        fuse(model, matmul="int8" if method == "matmul" else None)
    for module in model.model.layers.modules():
        if method == "lora-nf4" and isinstance(module, nn.Linear):
            # bitsandbytes widens them in this way for each product, so once is the same and faster.
            stored = nf4.quantize_4bit(module.weight.data, quant_type="nf4")
            module.weight.data = nf4.dequantize_4bit(*stored).view_as(module.weight)
    if method in WHOLE:
        return model
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--methods", nargs="+", choices=ADAPTED + WHOLE, default=ADAPTED + WHOLE)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    job = finetuning_job()._replace(steps=200, context=64, held_out=48, evaluations=1)
    for name in options.models:
        for method in options.methods:
            lr, kind = (5e-5, LeanAdamW) if method in WHOLE else (3e-4, FusedAdamW)
            own = job._replace(build=partial(build, name, method), lr=lr)
            losses = [train(own, kind, 0.999, seed)[-1] for seed in range(SEEDS)]
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"{name} {method}: {statistics.mean(losses):.4f} of {each}", flush=True)


if __name__ == "__main__":
    main()
