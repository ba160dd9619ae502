"""A decoder as the kernels take it. Tensors are contiguous views of one rank's parameters."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_models.formats.modules import Quantized


@dataclass(frozen=True)
class Norm:
    """A layer norm if it has a bias, and otherwise an RMSNorm that scales by `offset + weight`."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: float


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
    head_norms: tuple[Norm, Norm] | None  # of each query and of each key
    # Norms over all the heads at once. Every rank then has the whole of those two projections.
    projection_norms: tuple[Norm, Norm] | None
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
    attention_norm: Norm | None
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | Mixture
    mlp_output_norm: Norm | None
    residual_is_normed: bool  # each half adds to its norm's output, not to its input


@dataclass(frozen=True)
class Decoder:
    embedding_norm: Norm | None
    blocks: list[Block]
    final_norm: Norm
    embedding_multiplier: float
    # The residual is held divided by this, so that a block's output is added to it as it is.
    residual_multiplier: float
    hidden_size: int
    heads: int
    kv_heads: int
    first_heads: tuple[int, int]  # this rank's first query head and first key head
    head_dim: int
    rotary_kinds: list[tuple[str, ...]]  # what the rotary module takes after the positions
    alibi_slopes: Tensor | None
    dtype: torch.dtype
    device: torch.device
