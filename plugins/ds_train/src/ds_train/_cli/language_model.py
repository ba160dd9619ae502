"""The task of `ds-accel finetune`: a pretrained causal model, and the user's examples."""

from __future__ import annotations

import argparse
import functools
import math
import os
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ds_accel
from ds_accel.contracts import selected_kernel
from ds_models import hub
from ds_models.loading import load_unmerged
from ds_models.pretrained import Pretrained
from ds_train import _names, _pretrained
from ds_train._checkpoint.folder import checksum
from ds_train._cli import released, trainable
from ds_train._cli.companions import Companions
from ds_train._cli.dataset import load_dataset
from ds_train._cli.footprint import Footprint, Setup, memory_of_a_rank, size_text
from ds_train._cli.options import ADAMWS
from ds_train._cli.scoring import Scorer, default_dtype, most_tokens
from ds_train._cli.task import DTYPES, Scores, Share, Task, generator_for
from ds_train._data.packing import MicroBatch
from ds_train._export.layout import ADAPTER_WEIGHTS
from ds_train._fuse import int8
from ds_train._process_group import on_rank_0, position

_EPOCHS = 3
_MOST_STEPS_UNEVALUATED = 100
_TRAINED_FOR_EACH_EVALUATED = 7  # tokens; an evaluation then adds about 5% to the time
_IDENTITY = ("quantize", "lora", "lora_alpha", "lora_dropout", "lora_targets", "seed", "batch_size")


class LanguageModelTask(Task):
    unit = "tokens"

    def __init__(
        self,
        options: argparse.Namespace,
        pretrained: Pretrained,
        scratch: Path,
        earlier: dict[str, Any] | None,
    ) -> None:
        """It fills in the options that have defaults, from the `earlier` run if it resumes one."""
        self.options, self._pretrained = options, pretrained
        self.weights = None if pretrained.adapter or options.quantize else pretrained.name
        is_released = earlier is not None and "settings" not in earlier
        self._settings: dict[str, Any] = {
            "date": on_rank_0(lambda: datetime.now().isoformat()),
            "released": False,
        }
        if earlier:
            self._settings |= released.SETTINGS if is_released else earlier["settings"]
            options.max_length = options.max_length or earlier["run"]["max_length"]
        now = datetime.fromisoformat(str(self._settings["date"]))
        self._data = data = load_dataset(options, pretrained, scratch, now, splits=True)
        summary, held_out = data.examples.summary, data.held_out.summary
        self.notes, self.holds_out = [*pretrained.notes, *data.notes], bool(held_out.count)
        self.description = (
            f"{options.data}, {summary.count:,} example{'s' * (summary.count > 1)} with "
            f"{summary.targets:,} tokens to learn, and {held_out.count:,} held out"
        )
        self.identity = {
            **{name: getattr(options, name) for name in _IDENTITY},
            "model": pretrained.name,
            "weights": on_rank_0(self._checksum_of_weights),
            "max_length": options.max_length,
            "data": f"{summary.checksum:08x}",
            "eval_data": f"{held_out.checksum:08x}",
        }
        if earlier and is_released:
            earlier["run"] = on_rank_0(
                lambda: released.identity(earlier["run"], self.identity, options, pretrained)
            )
        self._order = functools.lru_cache(2)(self._shuffled)
        self._choose_defaults()

    def model(self) -> nn.Module:
        options, pretrained = self.options, self._pretrained
        dtype, is_released = DTYPES[options.dtype], bool(self._settings["released"])
        self._in_use, self._available = memory_of_a_rank()
        if not pretrained.adapter:
            with torch.device("meta"):
                model = pretrained.unloaded(dtype, keeps_towers=not is_released)
            model = self._set_up(model)  # to refuse before the weights are read
        if pretrained.adapter or options.quantize:
            model = self._set_up(load_unmerged(pretrained, dtype, True, options.quantize).train())
        return model  # type: ignore[no-any-return]

    def _set_up(self, model: Any) -> Any:
        options, pretrained = self.options, self._pretrained
        is_released = bool(self._settings["released"])
        text_modules = trainable.text_modules(_pretrained.base_of(model))
        with hub.using(options.model):
            if options.lora:
                model = trainable.with_lora(model, options, on_linear_layers=is_released)
            elif not pretrained.adapter and not is_released:
                trainable.freeze_towers(model)
        self.may_leave_parameters_unused = bool(pretrained.config.sub_configs) or any(
            "expert" in name for name, _ in model.named_parameters()
        )
        self._scorer = Scorer(model, fuses=not options.no_fuse)
        if options.matmul:
            int8.install(model)
        self._footprint = Footprint(model, text_modules, self._in_use)
        self._trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        self._plan()
        return model

    def start(self, model: nn.Module) -> dict[str, Any]:
        self._scorer.probe(model)
        setup, self._tokens = self._plan()
        if setup.checkpointing:
            base = _pretrained.base_of(_names.unwrap(model))
            with hub.using(self.options.model):
                base.activation_checkpointing_enable({"use_reentrant": False})
        needed = size_text(self._footprint.memory(setup, max(self._tokens, setup.longest)))
        return {
            "trained": self._trained,
            "model": self.options.model,
            **({"weights": self.options.quantize} if self.options.quantize else {}),
            **({"matmul": self.options.matmul} if self.options.matmul else {}),
            "fused": self._scorer.describe(),
            "batches": f"{'packed' if self._scorer.packs else 'padded'}, in micro-batches of up to "
            f"{max(self._tokens, setup.longest):,} tokens"
            + ", with activation checkpointing"
            * setup.checkpointing,
            "memory": f"about {needed} on a rank, of {size_text(self._available)} available",
        }

    def batch(self, step: int) -> Share:
        """Each epoch has every example once, in an order of its own."""
        size, examples = self.options.batch_size, self._data.examples
        places = (divmod(n, examples.summary.count) for n in range((step - 1) * size, step * size))
        sequences = examples.sequences(int(self._order(epoch)[place]) for epoch, place in places)
        return self._scorer.share(sequences, self._tokens, self.options.accumulate)

    def held_out(self) -> Iterable[Share]:
        return self._scorer.shares(self._data.held_out, self._tokens)

    def score(self, model: nn.Module, batch: MicroBatch) -> Scores:
        return self._scorer.score(model, batch)

    def remembered(self) -> dict[str, Any]:
        chosen = {"dtype": self.options.dtype, "optimizer": self.options.optimizer}
        return {"settings": self._settings | chosen, "stop_ids": sorted(self._data.stop_ids)}

    def companions(self) -> Companions:
        return Companions(self._pretrained, self._data.stop_ids)

    def _choose_defaults(self) -> None:
        options, settings = self.options, self._settings
        summary, held_out = self._data.examples.summary, self._data.held_out.summary
        epoch = summary.count / options.batch_size
        options.steps = options.steps or math.ceil((options.epochs or _EPOCHS) * epoch)
        affordable = _TRAINED_FOR_EACH_EVALUATED * held_out.tokens * epoch / summary.tokens
        interval = max(min(epoch, _MOST_STEPS_UNEVALUATED), affordable)
        options.eval_every = options.eval_every or math.ceil(interval)

        accelerator = ds_accel.get_accelerator()
        options.dtype = options.dtype or settings.get("dtype") or default_dtype(self._pretrained)
        # Its step is as fast, and a checkpoint a third of the size. An adapter's is small anyway.
        home = "cpu" if options.offload else accelerator.device()
        is_lean = options.dtype == "bf16" and not options.is_adapter
        is_lean = is_lean and selected_kernel("lean_adamw", home, torch.bfloat16) != "reference"
        earlier = settings.get("optimizer")
        options.optimizer = options.optimizer or (earlier if earlier in ADAMWS else ADAMWS[is_lean])

    def _plan(self) -> tuple[Setup, int]:
        options, (_, ranks) = self.options, position()
        longest = max(self._data.examples.summary.longest, self._data.held_out.summary.longest)
        accelerator = ds_accel.get_accelerator()
        longest, is_host = accelerator.bucket(longest), accelerator.device_type == "cpu"
        setup = Setup(
            dtype=options.dtype,
            optimizer=options.optimizer,
            stage=options.stage,
            ranks=ranks,
            offload=options.offload and not is_host,
            longest=longest,
            is_fused=bool(self._scorer.kernels),
            holds_logits=not self._scorer.fuses_loss,
            trained=self._trained,
            quantize=options.quantize,
        )
        most = min(most_tokens(), longest * max(options.batch_size, 8))
        return self._footprint.plan(setup, most, self._available)

    def _shuffled(self, epoch: int) -> Tensor:
        generator = generator_for(self.options.seed, epoch)
        return torch.randperm(self._data.examples.summary.count, generator=generator)

    def _checksum_of_weights(self) -> list[str] | None:
        """Of a folder, which may hold another model by the time that the run is resumed."""
        if not os.path.isdir(name := self._pretrained.name):
            return None
        with hub.using(name):
            if self._pretrained.adapter:
                return [
                    checksum(path) for path in Path(name).glob(f"{Path(ADAPTER_WEIGHTS).stem}.*")
                ]
            return [checksum(path) for path in self._pretrained.files.paths]
