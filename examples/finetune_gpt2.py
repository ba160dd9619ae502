"""Fine-tune DistilGPT2 at ZeRO stage 3 with offload, on Python's own help topics.

Needs transformers. Run: ds-accel launch -n 2 examples/finetune_gpt2.py
"""

from __future__ import annotations

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_accel
import ds_train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    rows = torch.tensor(tokens).unfold(0, 64, 64)
    split = len(rows) * 9 // 10
    training, held_out = rows[:split], rows[split::24]

    model = AutoModelForCausalLM.from_pretrained(options.model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    model, optimizer = ds_train.prepare(
        model,
        stage=3,
        dtype=torch.bfloat16,
        offload=True,
        params=groups,
        lr=1e-4,
        max_grad_norm=1.0,
    )
    device = ds_accel.get_accelerator().device()

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        return model(batch.to(device), labels=batch.to(device), use_cache=False).loss

    def evaluate(step: int) -> None:
        model.eval()
        with torch.no_grad():
            loss = loss_on(held_out)  # every rank takes part, since each holds a part of the model
        model.train()
        if dist.get_rank() == 0:
            print(f"step {step}: held-out loss {loss:.3f}")

    torch.manual_seed(dist.get_rank())
    evaluate(0)
    for _ in range(options.steps):
        loss_on(training[torch.randint(len(training), (2,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
    evaluate(options.steps)


if __name__ == "__main__":
    main()
