"""Held-out loss over 200 steps of fine-tuning: a fused model beside stock, in each precision."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

import torch
from torch import nn

from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW, fuse
from lean_quality import finetuning_job, pretrained, train
from workload import DTYPES


def stock_adamw(
    params: Iterable[nn.Parameter], betas: tuple[float, float], max_grad_norm: float
) -> torch.optim.AdamW:
    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_grad_norm)

    optimizer = torch.optim.AdamW(params, betas=betas, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def stock_model(dtype: torch.dtype) -> nn.Module:
    """The weights stay in fp32, so bf16 means autocast, as in the Trainer."""
    model = pretrained(torch.float32)
    model.forward = torch.autocast("cpu", enabled=dtype == torch.bfloat16)(model.forward)
    return model


def compare(name: str) -> None:
    job, dtype = finetuning_job()._replace(steps=200), DTYPES[name]
    ours = LeanAdamW if dtype == torch.bfloat16 else FusedAdamW
    contenders = {
        "stock": (lambda: stock_model(dtype), stock_adamw),
        "fused": (lambda: fuse(pretrained(dtype)), ours),
    }
    finals = []
    for label, (build, optimizer) in contenders.items():
        losses = train(job._replace(build=build), optimizer, beta2=0.999, seed=0)
        finals.append(losses[-1])
        each = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{label} {name}: {each} ({finals[-1] / finals[0] - 1:+.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    for name in parser.parse_args().dtypes:
        compare(name)


if __name__ == "__main__":
    main()
