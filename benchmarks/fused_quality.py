"""Held-out loss over 200 steps of fine-tuning: stock fp32, and fused bf16 with LeanAdamW."""

from __future__ import annotations

import torch

from ds_accel.optim import FusedAdamW
from ds_train import LeanAdamW
from lean_quality import finetuning_job, pretrained, train


def main() -> None:
    fused = finetuning_job()._replace(steps=200)
    stock = fused._replace(build=lambda: pretrained(torch.float32))
    finals = []
    for name, job, kind in [("stock", stock, FusedAdamW), ("fused", fused, LeanAdamW)]:
        losses = train(job, kind, beta2=0.999, seed=0)
        finals.append(losses[-1])
        each = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{name}: {each} ({finals[-1] / finals[0] - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
