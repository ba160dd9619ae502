"""A rank's peak memory while it loads and exports a pretrained model, and generate()'s speed."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import ds_accel
import ds_train
from ds_accel import distributed
from harness import launch_self, race

TOKENS = 16


def on_meta(name: str) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))


def report(what: str, size: int, work: Callable[[], Any]) -> Any:
    accelerator = ds_accel.get_accelerator()
    accelerator.reset_peak_memory_stats()
    before, start = accelerator.memory_allocated(), time.perf_counter()
    result = work()
    peak = torch.tensor(accelerator.max_memory_allocated() - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        seconds = time.perf_counter() - start
        print(f"{what}: {peak / 2**20:.0f} MiB, {peak / size:.0%} of the model, {seconds:.1f} s")
    return result


def measure_memory(name: str, way: str) -> None:
    prepare, export, meta = ds_train.prepare, ds_train.export, on_meta(name)  # imports come first
    size = 2 * meta.num_parameters()
    if way == "from_pretrained":
        load = AutoModelForCausalLM.from_pretrained
        report(f"{way}, then prepare", size, lambda: prepare(load(name), 3, torch.bfloat16))
        return
    model, _ = report(way, size, lambda: prepare(meta, 3, torch.bfloat16, weights=name))
    with tempfile.TemporaryDirectory() as folder:
        report("export", size, lambda: export(folder, model))


def measure_generation(name: str, stage: int) -> None:
    ours, _ = ds_train.prepare(on_meta(name), stage, torch.bfloat16, weights=name)
    stock = AutoModelForCausalLM.from_pretrained(name)
    for block in stock.model.layers:
        fully_shard(block, reshard_after_forward=stage == 3)
    fully_shard(stock, reshard_after_forward=False)
    ask = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    prompt = torch.arange(100, 108)[None]
    models = {"ds-accel": ours.eval(), "FSDP2": stock}
    times = race({n: lambda m=m: m.generate(prompt, **ask) for n, m in models.items()}, 5)
    if dist.get_rank() == 0:
        listed = ", ".join(f"{n} {1e3 * t / TOKENS:.0f} ms" for n, t in times.items())
        print(f"generate at stage {stage}, for each token: {listed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    name = parser.parse_args().model
    if "RANK" not in os.environ:
        for part in ("from_pretrained", "weights=", "2", "3"):  # so that no run inherits a heap
            launch_self(2, PART=part)
        return
    distributed.init_process_group()
    if (part := os.environ["PART"]).isdigit():
        measure_generation(name, int(part))
    else:
        measure_memory(name, part)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
