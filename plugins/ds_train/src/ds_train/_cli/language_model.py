"""The task of `ds-accel finetune`: a pretrained causal model, and the user's examples."""

from __future__ import annotations

import argparse
import functools
import inspect
import math
import os
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import ds_accel
import ds_train
from ds_accel import DsAccelError
from ds_accel.weights import WEIGHTS, WeightFiles
from ds_train._checkpoint_folder import checksum
from ds_train._cli import examples, hub
from ds_train._cli.examples import Example
from ds_train._cli.loop import DTYPES
from ds_train._cli.options import ranks_of
from ds_train._cli.records import Record, RecordError, read_data
from ds_train._cli.task import IGNORED, Batch, Task, generator_for
from ds_train._export_folder import check_destination
from ds_train._export_layout import ADAPTER_WEIGHTS
from ds_train._fuse import fuse_if_possible

_LENGTH, _EPOCHS = 1024, 3
_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 64
_PADDING = -1


class LanguageModelTask(Task):
    unit = "tokens"

    def __init__(self, options: argparse.Namespace) -> None:
        """Everything is checked here, before the weights, which may be a long download."""
        self._options = options
        self.weights = name = hub.resolve(options.model)
        if os.path.isdir(name) and options.out.exists() and options.out.samefile(name):
            raise DsAccelError("--out is the folder of --model, which the export would overwrite")
        check_destination(options.out, ADAPTER_WEIGHTS if options.lora else WEIGHTS)
        data = read_data(options.data)
        self._config = _causal_config(name)
        self._tokenizer = hub.load_tokenizer(name)
        self._length = self._choose_length()
        split = self._split_text if isinstance(data, str) else self._split_records
        self._training, held_out = split(data)  # type: ignore[arg-type]
        self._held_out = _padded(held_out)
        crc = self._check_tokens([*self._training, *held_out])

        learned = sum(int(example.learned[1:].sum()) for example in self._training)
        count = len(self._training)
        self.description = (
            f"{options.data}, {count:,} example{'s' * (count > 1)} with {learned:,} tokens to "
            f"learn, and {len(held_out):,} held out"
        )
        self.identity = {
            **{name: getattr(options, name) for name in ("lora", "seed", "batch_size")},
            "model": name,
            "weights": _checksum_of_weights(name),
            "max_length": self._length,
            "data": f"of checksum {crc:08x}",
        }
        self.evaluation_batch = options.batch_size // ranks_of(options) // options.accumulate
        self.export = self._export
        self._order = functools.lru_cache(2)(self._shuffled)
        epoch = len(self._training) / options.batch_size
        options.steps = options.steps or math.ceil((options.epochs or _EPOCHS) * epoch)
        interval = min(100, math.ceil(options.steps / 4))
        options.eval_every = options.eval_every or interval
        options.save_every = options.save_every or interval

    def model(self) -> nn.Module:
        with hub.using(self._options.model) as transformers:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    self._config, dtype=DTYPES[self._options.dtype], trust_remote_code=False
                )
            self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
            self.may_leave_parameters_unused = bool(self._config.sub_configs) or any(
                "expert" in name for name, _ in model.named_parameters()
            )
            device, rank = ds_accel.get_accelerator().device(), self._options.lora
            self._fused = None if self._options.no_fuse else fuse_if_possible(model, device)
            result: nn.Module = _with_lora(model, rank) if rank else model
            return result

    def describe_model(self, model: nn.Module) -> dict[str, Any]:
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        fused = f"with {self._fused} kernels" if self._fused else "no"
        return {"trained": trained, "model": self._options.model, "fused": fused}

    def batch(self, step: int) -> Batch:
        """Each epoch has every example once, in an order of its own."""
        size = self._options.batch_size
        places = (divmod(n, len(self._training)) for n in range((step - 1) * size, step * size))
        return _padded([self._training[self._order(epoch)[place]] for epoch, place in places])

    def held_out(self) -> Batch:
        return self._held_out

    def count(self, inputs: Tensor) -> int:
        return int((inputs != _PADDING).sum())

    def predict(self, model: nn.Module, batch: Batch, device: torch.device) -> Batch:
        inputs, targets = batch
        # Padding comes last, where a causal model cannot see it, so it needs no mask.
        columns = (targets != IGNORED).any(0).nonzero().flatten()
        inputs = inputs[:, : int(columns[-1]) + 1].clamp(min=0).to(device)
        targets, columns = targets[:, columns].to(device), columns.to(device)
        if self._picks_logits:  # the head is a large part of a small model
            return model(input_ids=inputs, use_cache=False, logits_to_keep=columns).logits, targets
        return model(input_ids=inputs, use_cache=False).logits[:, columns], targets

    def total_loss(self, model: nn.Module, batch: Batch, device: torch.device) -> Tensor:
        if not self._fused or self._config.sub_configs:  # those have their own heads
            return super().total_loss(model, batch, device)
        end = int((batch[1] != IGNORED).any(0).nonzero()[-1]) + 1
        inputs, targets = batch[0][:, :end].clamp(min=0).to(device), batch[1][:, :end].to(device)
        labels = {"labels": targets, "shift_labels": targets.contiguous(), "num_items_in_batch": 1}
        loss: Tensor = model(input_ids=inputs, use_cache=False, **labels).loss
        return loss

    def _export(self, model: nn.Module) -> str:
        options = self._options
        ds_train.export(options.out, model, self._tokenizer)
        what = "adapter" if options.lora else "model"
        return f"the {what} is in {options.out}; {options.save} is needed only to resume training"

    def _shuffled(self, epoch: int) -> list[int]:
        generator = generator_for(self._options.seed, epoch)
        return torch.randperm(len(self._training), generator=generator).tolist()

    def _choose_length(self) -> int:
        wanted = self._options.max_length
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if wanted and limit and wanted > limit:
            raise DsAccelError(f"--max-length {wanted} is more than the model's limit of {limit}")
        return int(wanted or min(_LENGTH, limit or _LENGTH))

    def _split_text(self, text: str) -> tuple[list[Example], list[Example]]:
        tokens = examples.tokens_of_text(self._tokenizer, text)
        held = min(len(tokens) // _HELD_OUT_SHARE, _MOST_HELD_OUT * (self._length - 1))
        if held < 2:
            needed = 2 * _HELD_OUT_SHARE
            raise DsAccelError(f"{self._options.data} has {len(tokens)} tokens, and needs {needed}")
        training, held_out = tokens[:-held], tokens[-held:]
        return examples.windows(training, self._length), examples.windows(held_out, self._length)

    def _split_records(self, records: list[Record]) -> tuple[list[Example], list[Example]]:
        whole = list(map(self._encode, records))
        usable = [cut for example in whole if (cut := example.cut(self._length)).has_targets()]
        if long := sum(len(example.tokens) > self._length for example in whole):
            lost = len(whole) - len(usable)
            note = f"{long:,} of {len(whole):,} examples were cut to --max-length {self._length}"
            dropped = f"; {lost:,} of them had nothing left to learn, and are left out"
            self.notes = [note + dropped * bool(lost)]
        if len(usable) < 2:
            found = f"{self._options.data} needs 2 usable examples, and has {len(usable)}"
            raise DsAccelError("; ".join([found, *self.notes]))
        # Files are often sorted, so the last records would not be like the rest.
        held = min(max(1, len(usable) // _HELD_OUT_SHARE), _MOST_HELD_OUT)
        order = torch.randperm(len(usable), generator=generator_for(0, 0)).tolist()
        return [usable[i] for i in order[held:]], [usable[i] for i in order[:held]]

    def _encode(self, record: Record) -> Example:
        try:
            example = examples.from_record(self._tokenizer, record)
            if not example.has_targets():
                raise ValueError("it has no token to predict")
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise RecordError(self._options.data, record.line, error) from None
        return example

    def _check_tokens(self, everything: list[Example]) -> int:
        crc, words = 0, self._config.get_text_config().vocab_size
        for example in everything:
            if (highest := int(example.tokens.max())) >= words:
                token = self._tokenizer.convert_ids_to_tokens(highest)
                raise DsAccelError(f"the tokenizer gives {token!r}, which the model does not have")
            for column in example:
                crc = zlib.crc32(column.numpy().data, crc)
        return crc


def _checksum_of_weights(name: str) -> list[str] | None:
    """Of a folder, which may hold another model by the time that the run is resumed."""
    if not os.path.isdir(name):
        return None
    with hub.using(name):
        return [checksum(path) for path in WeightFiles(name).paths]


def _causal_config(name: str) -> Any:
    config = hub.load_config(name)
    with hub.using(name) as transformers:
        looks_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if looks_ahead or config.is_encoder_decoder or not is_known:
            raise ValueError(f"it is a {config.model_type} model, not a causal language model")
        if getattr(config, "quantization_config", None):
            raise ValueError("its weights are quantized; name the original model")
    return config


def _with_lora(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it, for GPT-2's layers
        return get_peft_model(model, config)


def _padded(batch: list[Example]) -> Batch:
    inputs = [tokens[:-1].long() for tokens, _ in batch]
    targets = [tokens.long().where(learned, IGNORED)[1:] for tokens, learned in batch]
    return pad_sequence(inputs, True, _PADDING), pad_sequence(targets, True, IGNORED)
