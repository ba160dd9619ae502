"""A language model's loss on a micro-batch, and finding out what shortcuts the model allows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ds_accel
from ds_accel.methods import Method
from ds_models import families, hub
from ds_models.formats.modules import QuantizedLinear
from ds_models.pretrained import Pretrained
from ds_train import _pretrained
from ds_train._cli.task import Scores, Share, score_logits
from ds_train._data.corpus import Examples
from ds_train._data.packing import (
    IGNORED,
    MicroBatch,
    TokenSequence,
    micro_batches,
    packed,
    sequence_of,
)
from ds_train._fuse.embedding import tied, tying
from ds_train._fuse.install import fuse_if_possible
from ds_train._fuse.linear_cross_entropy import LinearCrossEntropy, kept_rows, losses_and_hits
from ds_train._fuse.stock import has_kernels
from ds_train._process_group import on_every_rank, position

_EXAMPLES_AT_ONCE = 64  # on a rank, in an evaluation


def most_tokens() -> int:
    """More in a pass are no faster, and on some devices a packed pass has a square mask."""
    return min(ds_accel.get_accelerator().tile_elements() // 2048, 8192)


def default_dtype(pretrained: Pretrained) -> str:
    """bf16 where the weights are stored in it, and the device does not compute it slowly."""
    accelerator, adapter = ds_accel.get_accelerator(), pretrained.adapter
    with hub.using(pretrained.name):
        added = [tensor.dtype for tensor in adapter.weights.values()] if adapter else []
    if {pretrained.stored_dtype(), *added} != {torch.bfloat16}:
        return "fp32"
    is_fast = torch.bfloat16 in accelerator.native_dtypes() or accelerator.fast_bf16()
    return "bf16" if is_fast else "fp32"


class _ScoringHead(Method):
    """Given `targets`, the head gives each token's loss and hit in place of its logits.

    They leave as the model's output, so that DDP and FSDP see them. That works in any family.
    """

    targets: Tensor | None = None
    checksum: Tensor | None = None  # of the last result
    scale = 1.0  # by which the model multiplies what the head gives
    softcap = 0.0  # to which it then limits that

    @property
    def unit(self) -> float:
        """Of the scores that leave the model. A cap leaves such small numbers as they are."""
        return 2.0**-20 if self.softcap else 1.0

    def __call__(self, hidden: Tensor) -> Tensor:
        weight = self.module.weight
        if self.targets is None:
            return nn.functional.linear(hidden, weight.to(hidden.dtype))
        hidden = hidden if self.scale == 1 else hidden * self.scale
        operands = (
            hidden.flatten(0, -2),
            tied(weight),
            self.targets.flatten(),
            IGNORED,
            self.softcap,
        )
        if torch.is_grad_enabled():
            losses = LinearCrossEntropy.apply(*operands)  # type: ignore[no-untyped-call]
            columns = losses, torch.zeros_like(losses)
        else:
            columns = losses_and_hits(*operands)
        scores = torch.stack(columns, -1).view(*self.targets.shape, 2)
        self.checksum = scores.detach().sum()
        return scores * (self.unit / self.scale)


class Scorer:
    def __init__(self, model: Any, fuses: bool) -> None:
        """It takes the model before `prepare`, and `probe` takes it afterwards."""
        base, self._device = _pretrained.base_of(model), ds_accel.get_accelerator().device()
        self._picks_logits = "logits_to_keep" in inspect.signature(base.forward).parameters
        config = base.config.get_text_config()
        self._words = config.vocab_size
        self._context = getattr(config, "max_position_embeddings", None)
        self.kernels = fuse_if_possible(model, self._device, base.dtype) if fuses else None
        self.packs = False
        self._head, head = None, base.get_output_embeddings()
        has_kernel = has_kernels("loss", self._device, base.dtype)
        if (
            fuses
            and has_kernel
            and type(head) in (nn.Linear, QuantizedLinear)
            and head.bias is None
        ):
            self._head = vars(head)["forward"] = _ScoringHead(head)
            if family := families.of_config(base.config):
                self._head.scale = family.logit_scale(base.config)
                self._head.softcap = float(family.logit_softcap(base.config) or 0)

    @property
    def fuses_loss(self) -> bool:
        return self._head is not None

    def probe(self, model: nn.Module) -> None:
        """Short passes show whether the logits are the head's own, and whether packing is safe."""
        tokens = np.arange(24) * 7 % (self._words // 2) + self._words // 4
        first, other, last = (sequence_of(row[:-1], row[1:]) for row in tokens.reshape(3, 8))

        def losses(*sequences: TokenSequence) -> Tensor:
            return self.score(model, packed(list(sequences)).to(self._device))[0][-len(last) :]

        def head_is_last() -> bool:
            scores = self._logits(model, packed([last]).to(self._device))
            checksum = self._head.checksum if self._head else None
            return checksum is not None and torch.allclose(scores.sum(), checksum, rtol=1e-6)

        def stay_apart() -> bool:
            alone, behind, behind_other = losses(last), losses(first, last), losses(other, last)
            noise = 1e-4 if next(model.parameters()).dtype == torch.float32 else 2e-2
            is_placed = (behind - alone).abs().sum() <= noise * alone.sum()
            return bool(is_placed) and torch.allclose(behind, behind_other, rtol=1e-6, atol=0)

        was_training = model.training
        with torch.no_grad():
            model.eval()
            if self._head and not _holds(head_is_last):
                self._head.targets, self._head = None, None
            self.packs = _holds(stay_apart)
        model.train(was_training)

    def describe(self) -> str:
        if self.kernels:
            return f"with {self.kernels} kernels"
        return "only the loss" if self.fuses_loss else "no"

    def share(self, sequences: list[TokenSequence], tokens: int, least: int = 1) -> Share:
        """This rank's, in at least `least` micro-batches of up to `tokens`."""
        padding = ds_accel.get_accelerator().bucket, self._context
        mine = micro_batches(sequences, *position(), tokens, least, self.packs, *padding)
        targets = sum(int((sequence[:, 1] != IGNORED).sum()) for sequence in sequences)
        return Share(mine, targets, sum(map(len, sequences)))

    def shares(self, examples: Examples, tokens: int) -> Iterator[Share]:
        count, size = examples.summary.count, _EXAMPLES_AT_ONCE * position()[1]
        for first in range(0, count, size):
            yield self.share(examples.sequences(range(first, min(first + size, count))), tokens)

    def score(self, model: nn.Module, batch: MicroBatch) -> Scores:
        if self._head:
            losses, hits = self._logits(model, batch).flatten(0, 1).unbind(1)
            return losses, hits.round()
        columns = (batch.targets != IGNORED).any(0).cpu()
        columns[-1] = True  # so that there is always one
        kept = kept_rows(columns).to(batch.targets.device)
        if self._picks_logits:  # the head is a large part of a small model
            logits = self._logits(model, batch, logits_to_keep=kept)
        else:
            logits = self._logits(model, batch)[:, kept]
        return score_logits(logits, batch.targets[:, kept])

    def _logits(self, model: nn.Module, batch: MicroBatch, **options: Tensor) -> Tensor:
        if self._head:
            self._head.targets = batch.targets
        if batch.positions is not None:
            options["position_ids"] = batch.positions
        with tying():
            logits: Tensor = model(input_ids=batch.inputs, use_cache=False, **options).logits
        return logits / self._head.unit if self._head else logits


def _holds(check: Callable[[], bool]) -> bool:
    """On every rank. A model that raises is one for which it does not."""

    def attempt() -> bool:
        try:
            return check()
        except (TypeError, ValueError, IndexError, RuntimeError):
            return False

    return all(on_every_rank(attempt))
