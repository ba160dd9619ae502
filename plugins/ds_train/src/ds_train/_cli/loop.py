"""The training loop of `ds-accel train`."""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import ds_accel
from ds_accel import ops
from ds_accel.host import HostAccelerator
from ds_accel.optim import FusedAdamW
from ds_train._cli.text import TextTask


def train(options: argparse.Namespace) -> None:
    task = TextTask(options)
    accelerator = ds_accel.get_accelerator(options.device)
    device = accelerator.device()
    if isinstance(accelerator, HostAccelerator) and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), accelerator.core_count()))
    torch.manual_seed(options.seed)
    model = task.model().to(device)
    optimizer = FusedAdamW(model.parameters(), options.lr, max_grad_norm=options.max_grad_norm)
    report: dict[str, Any] = {
        "device": f"{accelerator.name} ({accelerator.device_description()})",
        "kernel": ops.selected_kernel("adam", device, torch.float32),
        "parameters": sum(param.numel() for param in model.parameters()),
        "data": task.description,
    }
    if not options.json:
        print("\n".join(f"{key:<11}{value}" for key, value in report.items()), flush=True)

    timer, throttle = accelerator.timer(), accelerator.throttle(2)
    generator = torch.Generator().manual_seed(options.seed)
    held_out = [tensor.to(device) for tensor in task.held_out()]
    losses = {}

    def evaluate(step: int) -> None:
        with timer.section("evaluation"), torch.no_grad():
            losses[step] = float(_loss(model, *held_out))
        if not math.isfinite(losses[step]):
            raise ds_accel.DsAccelError(f"the loss is {losses[step]} at step {step}; lower --lr")
        if not options.json:
            tqdm.write(f"step {step:>5}  held-out loss {losses[step]:.3f}")

    evaluate(0)
    interval = 0.1 if sys.stderr.isatty() else 10
    for step in tqdm(range(1, options.steps + 1), unit="step", mininterval=interval):
        with throttle:
            with timer.section("data"):
                batch = [t.to(device) for t in task.batch(options.batch_size, generator)]
            with timer.section("forward"):
                loss = _loss(model, *batch)
            with timer.section("backward"):
                loss.backward()
            with timer.section("optimizer"):
                optimizer.param_groups[0]["lr"] = options.lr * _schedule(step, options.steps)
                optimizer.step()
                optimizer.zero_grad()
        if step % options.eval_every == 0 or step == options.steps:
            evaluate(step)

    seconds = timer.totals()
    training = sum(seconds.values()) - seconds["evaluation"]
    speed = options.steps * options.batch_size * options.context / training
    report.update(held_out_loss=losses, tokens_per_second=speed, seconds=seconds)
    if options.json:
        print(json.dumps(report, indent=2))
        return
    print(f"{speed:,.0f} tokens per second")
    for name, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"  {name:<11}{spent:7.2f} s {spent / sum(seconds.values()):6.1%}")


def _loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2).float(), targets.flatten())


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, then a cosine down to a tenth."""
    warm_up = min(1.0, step / (0.05 * steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))
