"""Held-out loss of LeanAdamW beside FusedAdamW, in bf16: from scratch, and fine-tuning."""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_accel
from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW, fuse
from ds_train._cli.text import ByteTransformer, read_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZERS = {"FusedAdamW": FusedAdamW, "LeanAdamW": LeanAdamW}
BETA2S, SEEDS, EVALUATIONS = (0.95, 0.999), 3, 4


class Job(NamedTuple):
    build: Callable[[], nn.Module]
    tokens: Tensor
    lr: float
    steps: int
    batch: int
    context: int
    held_out: int  # sequences
    evaluations: int = EVALUATIONS


def text_job() -> Job:
    """`ds-accel train` with its defaults."""
    tokens = torch.tensor(list(read_text(None)))
    return Job(lambda: ByteTransformer(64, 128, 3, 4).bfloat16(), tokens, 3e-3, 300, 32, 64, 512)


def pretrained(dtype: torch.dtype) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def finetuning_job() -> Job:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(read_text(None).decode()))
    return Job(lambda: fuse(pretrained(torch.bfloat16)), tokens, 1e-5, 60, 1, 128, 8)


JOBS = {"text": text_job, "finetune": finetuning_job}


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    if not isinstance(model, ByteTransformer):
        return model(windows, labels=windows).loss
    logits = model(windows[:, :-1]).flatten(0, 1).float()
    return nn.functional.cross_entropy(logits, windows[:, 1:].flatten())


def train(job: Job, kind: Callable[..., Optimizer], beta2: float, seed: int) -> list[float]:
    split = len(job.tokens) * 9 // 10
    training = job.tokens[:split].unfold(0, job.context + 1, 1)
    held_out = job.tokens[split:].unfold(0, job.context + 1, job.context)
    held_out = held_out[:: math.ceil(len(held_out) / job.held_out)]
    torch.manual_seed(seed)
    model = job.build()
    optimizer = kind(model.parameters(), betas=(0.9, beta2), max_grad_norm=1.0)
    losses = []
    for step in range(1, job.steps + 1):
        warm_up, progress = min(1, step / (0.05 * job.steps)), step / job.steps
        lr = job.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * progress))
        optimizer.param_groups[0]["lr"] = lr
        loss_of(model, training[torch.randint(len(training), (job.batch,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (job.steps // job.evaluations) == 0:
            with torch.no_grad():
                losses.append(float(loss_of(model, held_out)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    ds_accel.get_accelerator("cpu").fast_bf16()
    figure = Figure(figsize=(9, 3 * len(options.jobs)), layout="constrained")
    grid = figure.subplots(len(options.jobs), len(BETA2S), sharey="row", squeeze=False)
    for axes, (name, beta2) in zip(grid.flat, itertools.product(options.jobs, BETA2S), strict=True):
        job, finals = JOBS[name](), []
        steps = [job.steps * n // EVALUATIONS for n in range(1, EVALUATIONS + 1)]
        for (label, kind), style in zip(OPTIMIZERS.items(), ("o-", "x--"), strict=True):
            runs = torch.tensor([train(job, kind, beta2, seed) for seed in range(SEEDS)])
            finals.append(float(runs[:, -1].mean()))
            each = " ".join(f"{loss:.4f}" for loss in runs[:, -1])
            gap = finals[-1] / finals[0] - 1
            print(f"{name}, {beta2}, {label}: {finals[-1]:.4f} ({gap:+.2%}) of {each}", flush=True)
            axes.plot(steps, runs.mean(0), style, label=label)
            axes.fill_between(steps, runs.amin(0), runs.amax(0), alpha=0.15)
        axes.set(title=f"{name}, beta2 = {beta2}", xlabel="step", ylabel="held-out loss")
        axes.grid(alpha=0.3)
        axes.legend()
    if options.plot:
        figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
