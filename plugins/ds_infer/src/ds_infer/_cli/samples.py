"""Short runs of the engine, for `ds-accel check --full` and `ds-accel ops --for serve`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ds_models
from ds_accel.conformance import Job, require
from ds_infer._engine.engine import Engine
from ds_models.samples import Sample, samples


def jobs(folder: Path, model: str | None, tiny: bool) -> Iterator[Job]:
    draw = torch.Generator().manual_seed(0)
    lengths, new_tokens = ((19, 3), 4) if tiny else ((250, 130, 70, 3), 32)
    prompts = [torch.randint(1, 256, (length,), generator=draw).tolist() for length in lengths]
    for sample in samples(folder, model, tiny):
        run = partial(_generate, sample, prompts, new_tokens)
        yield Job(sample.name, run, partial(_verify, sample, prompts))


def _generate(sample: Sample, prompts: list[list[int]], new_tokens: int) -> Any:
    engine = Engine(sample.model, sample.quantize, cache_tokens=2048, speculate=False)
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
    return engine.generate(prompts, max_new_tokens=new_tokens, **settings)


@torch.no_grad()
def _verify(sample: Sample, prompts: list[list[int]], results: Any) -> None:
    """transformers scores the same tokens on the host, so a near tie cannot part the two."""
    model = ds_models.load(sample.model, dtype=torch.float32, quantize=sample.quantize).cpu()
    for prompt, result in zip(prompts, results, strict=True):
        logits = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
        exact = logits.log_softmax(1)
        chosen = exact[range(len(exact)), result.tokens]
        ours = torch.tensor([each.logprob for each in result.logprobs])
        error = float(torch.maximum((ours - chosen).abs(), exact.amax(1) - chosen).max())
        problem = f"a log-probability is off by {error:.3g}, after {len(prompt)} tokens of prompt"
        require(error <= (0.01 if sample.is_exact else 0.3), problem)
