"""What the training loop needs of a model and its data."""

from __future__ import annotations

import abc
import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_train._data.packing import IGNORED, MicroBatch
from ds_train._process_group import position

Batch = tuple[Tensor, Tensor]  # inputs and targets, on the host
Scores = tuple[Tensor, Any]  # each target's loss and, without gradients, whether it was predicted

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_EVALUATION_BATCH = 128  # examples for each rank


class Share(NamedTuple):
    """One rank's part of a batch. Every rank has as many micro-batches."""

    micro_batches: list[MicroBatch]
    targets: int  # over all ranks
    size: int  # in tokens or images, over all ranks


class Task(abc.ABC):
    unit: str  # of the speed
    description: str  # of the data
    identity: dict[str, Any]  # the options that decide the model and the batches, for resuming
    weights: str | None = None
    may_leave_parameters_unused = False
    holds_out = True
    notes: Sequence[str] = ()

    @abc.abstractmethod
    def model(self) -> nn.Module: ...

    @abc.abstractmethod
    def batch(self, step: int) -> Share: ...

    @abc.abstractmethod
    def held_out(self) -> Iterable[Share]: ...

    @abc.abstractmethod
    def score(self, model: nn.Module, batch: MicroBatch) -> Scores: ...

    def start(self, model: nn.Module) -> dict[str, Any]:
        """Sees the prepared model, and returns lines for the report's heading."""
        return {}

    def remembered(self) -> dict[str, Any]:
        """What a checkpoint keeps beside the identity."""
        return {}

    def companions(self) -> Any:
        """What an export takes as its tokenizer."""
        return None


class SampledTask(Task):
    """A task of `ds-accel train`: a new model, and batches drawn at random."""

    units_per_example = 1

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        names = ("task", "context", "width", "layers", "heads", "seed", "batch_size")
        self.identity = {name: getattr(options, name) for name in names}

    @abc.abstractmethod
    def draw(self, size: int, generator: torch.Generator) -> Batch: ...

    @abc.abstractmethod
    def held_out_examples(self) -> Batch: ...

    def batch(self, step: int) -> Share:
        """Every rank draws the whole batch, so the data is the same at any world size."""
        drawn = self.draw(self.options.batch_size, generator_for(self.options.seed, step))
        return self._share(drawn, self.options.accumulate)

    def held_out(self) -> Iterable[Share]:
        size = _EVALUATION_BATCH * position()[1]
        parts = (tensor.split(size) for tensor in self.held_out_examples())
        return (self._share(batch, 1) for batch in zip(*parts, strict=True))

    def score(self, model: nn.Module, batch: MicroBatch) -> Scores:
        return score_logits(model(batch.inputs), batch.targets)

    def _share(self, batch: Batch, passes: int) -> Share:
        rank, ranks = position()
        inputs, targets = (tensor.tensor_split(ranks)[rank] for tensor in batch)
        if not len(inputs):  # a rank with nothing left must still join the others' forward pass
            inputs, targets = batch[0][:1], torch.full_like(batch[1][:1], IGNORED)
        parts = list(map(MicroBatch, inputs.tensor_split(passes), targets.tensor_split(passes)))
        return Share(parts, batch[1].numel(), len(batch[0]) * self.units_per_example)


def score_logits(logits: Tensor, targets: Tensor) -> Scores:
    flat, targets = logits.flatten(0, -2), targets.flatten()
    losses = nn.functional.cross_entropy(flat.float(), targets, reduction="none")
    return losses, None if torch.is_grad_enabled() else flat.argmax(-1) == targets


def generator_for(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * 1_000_003 + number)
