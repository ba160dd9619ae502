"""What the training loop needs of a model and its data."""

from __future__ import annotations

import abc
import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]  # inputs and targets, on the host
IGNORED = -100  # a target that does not count


class Task(abc.ABC):
    unit: str  # of the speed
    description: str  # of the data
    identity: dict[str, Any]  # the options that decide the model and the batches, for resuming
    evaluation_batch = 128  # examples for each rank
    weights: str | None = None
    may_leave_parameters_unused = False
    notes: Sequence[str] = ()
    export: Callable[[nn.Module], str] | None = None  # ends the run, and says what it did

    @abc.abstractmethod
    def model(self) -> nn.Module: ...

    @abc.abstractmethod
    def batch(self, step: int) -> Batch: ...

    @abc.abstractmethod
    def held_out(self) -> Batch: ...

    @abc.abstractmethod
    def count(self, inputs: Tensor) -> int: ...

    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        return {}

    def predict(self, model: nn.Module, batch: Batch, device: torch.device) -> Batch:
        """Logits, and the targets that they are for."""
        return model(batch[0].to(device)), batch[1].to(device)

    def total_loss(self, model: nn.Module, batch: Batch, device: torch.device) -> Tensor:
        return summed_loss(*self.predict(model, batch, device))


class SampledTask(Task):
    """A task of `ds-accel train`: a new model, and batches drawn at random."""

    units_per_example = 1

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        names = ("task", "context", "width", "layers", "heads", "seed", "batch_size")
        self.identity = {name: getattr(options, name) for name in names}

    @abc.abstractmethod
    def draw(self, size: int, generator: torch.Generator) -> Batch: ...

    def batch(self, step: int) -> Batch:
        return self.draw(self.options.batch_size, generator_for(self.options.seed, step))

    def count(self, inputs: Tensor) -> int:
        return len(inputs) * self.units_per_example


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    flat = logits.flatten(0, -2).float()
    return nn.functional.cross_entropy(flat, targets.flatten(), reduction="none").sum()


def generator_for(seed: int, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * 1_000_003 + number)
