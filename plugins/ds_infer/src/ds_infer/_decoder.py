"""A decoder as the kernels take it. Tensors are contiguous views of one rank's parameters."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_infer._ops.formats import PANEL_ROWS


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a bias, and otherwise an RMSNorm that scales by `offset + weight`."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: float


@dataclass(frozen=True)
class Quantized:
    """A matrix, or one for each expert, as the ops of its format take it."""

    format: str
    codes: Tensor
    scales: Tensor
    outputs: int
    inputs: int

    def __getitem__(self, rows: slice) -> Quantized:
        """The first of the rows must start a panel."""
        panels = slice(rows.start // PANEL_ROWS, -(-rows.stop // PANEL_ROWS))
        stored = self.codes[panels], self.scales[panels]
        return Quantized(self.format, *stored, rows.stop - rows.start, self.inputs)


@dataclass(frozen=True)
class Linear:
    weight: Tensor | Quantized  # [outputs, inputs]
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return self.weight.outputs if isinstance(self.weight, Quantized) else len(self.weight)


@dataclass(frozen=True)
class Attention:
    qkv_projs: list[Linear]  # all three, or one whose output has all three for each head in turn
    q_norm: Norm | None
    k_norm: Norm | None
    scale: float
    window: int  # or 0, to see every earlier token
    rotary_kind: int | None  # an index into the decoder's `rotary_kinds`
    o_proj: Linear


@dataclass(frozen=True)
class Mlp:
    gate_proj: Linear | None
    up_proj: Linear
    activation: str
    down_proj: Linear


@dataclass(frozen=True)
class Mixture:
    router: Linear
    top_k: int
    renormalize: bool
    gate_up: Tensor | Quantized  # [experts, 2 * inner_size, hidden_size]
    activation: str
    down: Tensor | Quantized  # [experts, hidden_size, inner_size]


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    mlp_output_norm: Norm | None
    residual_is_normed: bool  # each half adds to its norm's output, not to its input


@dataclass(frozen=True)
class Decoder:
    embedding_norm: Norm | None
    blocks: list[Block]
    final_norm: Norm
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_kinds: list[tuple[str, ...]]  # what the rotary module takes after the positions
    alibi_slopes: Tensor | None
    dtype: torch.dtype
    device: torch.device
