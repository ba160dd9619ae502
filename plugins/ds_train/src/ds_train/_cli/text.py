"""The text task: predict the next byte."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import ds_accel
from ds_accel import DsAccelError
from ds_accel.commands import decoding
from ds_accel.host import HostAccelerator
from ds_train._cli.task import Batch, SampledTask

_HELD_OUT_SHARE = 10  # the last tenth
_HELD_OUT_SEQUENCES = 128


def read_text(path: Path | None) -> bytes:
    """The file's bytes, the same however an editor saved it: no mark, and plain line ends."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with path.open("rb") as file:
            data = decoding(file).read().encode(errors="surrogateescape")
    except OSError as error:
        raise DsAccelError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise DsAccelError(f"{path} does not match its byte-order mark: {error}") from None
    if b"\0" in data:
        raise DsAccelError(
            f"{path} has NUL bytes, so it is not text; unpack it or save it as UTF-8"
        )
    return data


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        # On short sequences and a processor, torch's bf16 attention is the slower one.
        self.widens = isinstance(ds_accel.get_accelerator(), HostAccelerator)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        if self.widens:
            qkv = qkv.float()
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.to(x.dtype).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class ByteTransformer(nn.Module):
    def __init__(self, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        for embedding in (self.bytes, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        logits: Tensor = self.head(self.blocks(self.bytes(tokens) + self.positions(positions)))
        return logits


class TextTask(SampledTask):
    unit = "tokens"

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.units_per_example = options.context
        data = read_text(options.data)
        name = str(options.data or "Python's help topics")
        needed = _HELD_OUT_SHARE * (options.context + 1)
        if len(data) < needed:
            raise DsAccelError(
                f"{name} has {len(data)} bytes; --context {options.context} needs {needed}"
            )
        tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        split = len(data) - len(data) // _HELD_OUT_SHARE
        self._training = tokens[:split].unfold(0, options.context + 1, 1)
        self._held_out = tokens[split:].unfold(0, options.context + 1, options.context)
        self.description = f"{name}, {len(data):,} bytes, the last tenth held out"

    def model(self) -> nn.Module:
        options = self.options
        return ByteTransformer(options.context, options.width, options.layers, options.heads)

    def draw(self, size: int, generator: torch.Generator) -> Batch:
        rows = torch.randint(len(self._training), (size,), generator=generator)
        return _shifted(self._training[rows])

    def held_out_examples(self) -> Batch:
        stride = -(-len(self._held_out) // _HELD_OUT_SEQUENCES)
        return _shifted(self._held_out[::stride])


def _shifted(windows: Tensor) -> Batch:
    return windows[:, :-1].long(), windows[:, 1:].long()
