"""The memory and the disk space that a run needs, estimated before any weight is read."""

from __future__ import annotations

import argparse
import contextlib
import errno
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

import ds_accel
from ds_accel import DsAccelError
from ds_train import _internals, _pretrained
from ds_train._checkpoint.folder import MANIFEST
from ds_train._cli.options import ADAMWS
from ds_train._process_group import on_every_rank, on_rank_0, position

# Bytes of optimizer state for each parameter in fp32, and what bf16 adds
_STATE = {"adamw": (8, 4), "lean-adamw": (2.125, 1)}
_COMPRESSED_STATE = (24, 4)
_LORA_SHARE = 0.01  # of the parameters, about, at rank 16
_MARGIN = 0.85  # of the memory, for micro-batches that could be smaller
_RESERVE = 200 * 2**20  # for the slices of the fused loss, and the kernels' scratch memory


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{max(1, size / 2**20):,.0f} MiB"


def memory_of_a_rank() -> tuple[int, int]:
    """What the worst-off rank uses now, and may use in all. Ranks on the host share its memory."""
    accelerator = ds_accel.get_accelerator()
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if accelerator.device_type == "cpu" else 1
    free, used = min(
        on_every_rank(lambda: (accelerator.available_memory(), accelerator.memory_allocated()))
    )
    return used, used + free // sharing


def weights_in(model: nn.Module) -> int:
    """Its parameters, with a quantized one counted as it is in floats."""
    quantized = {
        getattr(module, f"{name}_codes"): math.prod(layout.shape)
        for module in model.modules()
        for name, layout in getattr(module, "layouts", {}).items()
    }
    floats = (param.numel() for param in model.parameters() if param.is_floating_point())
    return sum(quantized.values()) + sum(floats)


def _state_size(optimizer: str, dtype: str) -> float:
    moments, master = _STATE.get(optimizer, _COMPRESSED_STATE)
    return moments + master * (dtype == "bf16")


def _element_size(dtype: str) -> int:
    return 2 if dtype == "bf16" else 4


class Setup(NamedTuple):
    """The choices that decide a rank's memory."""

    dtype: str
    optimizer: str
    stage: int
    ranks: int
    offload: bool  # to another memory than the device's
    longest: int  # tokens in a sequence
    is_fused: bool
    holds_logits: bool
    trained: float  # parameters
    checkpointing: bool = False
    quantize: str | None = None


class Footprint:
    """It counts what a model's layers keep for each token, from their shapes."""

    def __init__(self, model: Any, text_modules: set[nn.Module], in_use: int) -> None:
        self._fixed = in_use + _RESERVE
        base = _pretrained.base_of(model)
        config, head = base.config.get_text_config(), base.get_output_embeddings()
        from ds_models import families  # `train` works without that package
        from ds_models.formats import FORMATS
        from ds_train._cli.trainable import shapes_in

        self._total = weights_in(model)
        self._largest = max(param.numel() for param in model.parameters() if param.requires_grad)
        self._words, self._hidden = config.vocab_size, config.hidden_size
        self._layers = getattr(config, "num_hidden_layers", 1)
        chosen, self._features = getattr(config, "num_experts_per_tok", None) or 8, 0
        self._in_layers = 0  # weights that take the chosen format, where tables take int8
        for module in text_modules - {head}:
            for name, shape in shapes_in(module).items():
                is_table = isinstance(module, nn.Embedding) or hasattr(module, "like")
                if len(shape) == 3 and not isinstance(module, nn.Conv1d):
                    self._features += min(chosen, shape[0]) * sum(shape[1:])
                elif len(shape) == 2 and name == "weight" and not is_table:
                    self._features += sum(shape)
                else:
                    continue
                self._in_layers += math.prod(shape)
        self._formats = FORMATS if families.of_config(base.config) else {}  # that it can take
        # Recurrent layers in plain torch keep their states too.
        self._is_recurrent = any(isinstance(module, nn.Conv1d) for module in text_modules)
        dropout = getattr(config, "attention_dropout", 0) or getattr(config, "attn_pdrop", 0)
        keeps_scores = dropout or _internals.attention_implementation(config) == "eager"
        self._scored_heads = getattr(config, "num_attention_heads", 0) * bool(keeps_scores)

    def memory(self, setup: Setup, tokens: int) -> int:
        """A rank's, with micro-batches of this many tokens."""
        size, shards = _element_size(setup.dtype), setup.ranks if setup.stage >= 2 else 1
        gathered = {2: self._total, 3: 2 * self._total / self._layers + self._words * self._hidden}
        weights = self._total / shards + gathered.get(setup.stage, 0)
        gradients = setup.trained / shards + 2 * min(self._largest, setup.trained)
        state = setup.trained * _state_size(setup.optimizer, setup.dtype) * (not setup.offload)
        state /= setup.ranks if setup.stage else 1

        kept = self._features * (0.8 * size if setup.is_fused else 1.3 * size + 1)
        kept = (
            kept * (1 + 2 * (self._is_recurrent and not setup.is_fused))
            + 14 * self._scored_heads * self._layers * tokens
        )
        one_layer = kept / self._layers
        if setup.checkpointing:
            kept = one_layer + self._layers * self._hidden * size
        logits = self._words * (size + 14) * setup.holds_logits
        activations = tokens * (kept + one_layer + logits + (1 + size) * min(tokens, 2**13))
        activations += self._words * min(tokens, self._hidden) * size  # logits that the loss keeps
        return (
            int(weights * self._weight_size(setup) + gradients * size + state + activations)
            + self._fixed
        )

    def _weight_size(self, setup: Setup) -> float:
        """In bytes, on average. A scale adds half a bit."""
        if not setup.quantize:
            return _element_size(setup.dtype)
        saved = (8 - self._formats[setup.quantize].bits) * self._in_layers / self._total
        return (8.5 - saved) / 8 + _element_size(setup.dtype) * setup.trained / self._total

    def plan(self, setup: Setup, most: int, available: int) -> tuple[Setup, int]:
        """With checkpointing if it is needed, and the tokens in a micro-batch, up to `most`."""
        for choice in (setup, setup._replace(checkpointing=True)):
            if self._fits(choice, available):
                tokens = max(most, 1)
                while tokens > setup.longest and self.memory(choice, tokens) > _MARGIN * available:
                    tokens = max(setup.longest, tokens * 7 // 8)
                return choice, tokens
        raise DsAccelError(
            f"this run needs {size_text(self.memory(choice, setup.longest))} of memory on a rank, "
            f"even with activation checkpointing, and {size_text(available)} is available; "
            + self._advice(choice, available)
        )

    def _fits(self, setup: Setup, available: int) -> bool:
        return self.memory(setup, setup.longest) <= available

    def _advice(self, setup: Setup, available: int) -> str:
        """Each change that is enough alone, or else as many as are needed together."""
        changes = {
            flag: change
            for flag, change in self._changes(setup)
            if self.memory(setup._replace(**change), change.get("longest", setup.longest))
            < self.memory(setup, setup.longest)
        }
        alone = [flag for flag, c in changes.items() if self._fits(setup._replace(**c), available)]
        if alone:  # only the mildest of each option
            mildest = {flag.split()[0]: flag for flag in reversed(alone)}
            return f"it would fit with {', or '.join(f for f in alone if f in mildest.values())}"
        taken: dict[str, str] = {}
        for flag, change in changes.items():
            setup, taken[flag.split()[0]] = setup._replace(**change), flag
            if self._fits(setup, available):
                return f"it would fit with {' '.join(taken.values())}"
        return "it needs a smaller model, or more memory"

    def _changes(self, setup: Setup) -> Iterator[tuple[str, dict[str, Any]]]:
        if setup.optimizer in ADAMWS:
            yield "--stage 3", {"stage": 3}
            yield "--optimizer lean-adamw", {"optimizer": "lean-adamw"}
        yield "--dtype bf16", {"dtype": "bf16"}
        is_whole = setup.trained > self._total / 4
        lora = {"trained": _LORA_SHARE * self._total} if is_whole else {}
        if is_whole:
            yield "--lora 16", lora
        for format in self._formats:
            yield "--lora 16 " * is_whole + f"--quantize {format}", {**lora, "quantize": format}
        for power in range(setup.longest.bit_length() - 1, 6, -1):
            yield f"--max-length {2**power}", {"longest": 2**power}


def reserve_disk(model: nn.Module, options: argparse.Namespace) -> int:
    """Raises unless there is room for the run's files, and returns their size.

    A checkpoint is replaced only once the next is whole, so there are two of each at times.
    """
    tensors = model.state_dict(keep_vars=True).values()
    stored = sum(t.numel() for t in tensors if t.requires_grad or not options.is_adapter)
    weights = stored * _element_size(options.dtype)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    checkpoint = weights + int(trained * _state_size(options.optimizer, options.dtype))
    ranks, exported = position()[1], [weights] * bool(options.out)
    best = exported * 2 if options.out and options.keep == "best" else []
    saved = [size // ranks for size in [checkpoint] * 2 + best for _ in range(ranks)]
    needs = {options.save: saved[ranks * (options.save / MANIFEST).exists() :]}
    on_rank_0(lambda: _require_room(needs | ({options.out: exported} if exported else {})))
    return sum(saved + exported)


def _require_room(files: Mapping[Path, list[int]]) -> None:
    """Takes the space for files of these sizes and gives it back, so quotas and limits show too."""
    with contextlib.ExitStack() as stack:
        for folder, sizes in files.items():
            place = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            try:
                status = os.statvfs(place)
                if status.f_blocks > 0 and status.f_bavail * status.f_frsize < sum(sizes):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                for size in filter(None, sizes):
                    file = stack.enter_context(tempfile.TemporaryFile(dir=place))
                    _allocate(file.fileno(), size)
            except OSError as error:
                needed = f"the {size_text(sum(sizes))} that this run needs"
                raise DsAccelError(f"{folder} cannot take {needed}: {error.strerror}") from None


def _allocate(descriptor: int, size: int) -> None:
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # as on ZFS
            raise
