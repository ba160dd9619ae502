"""A decoder as the kernels take it. Tensors are contiguous views of one rank's parameters."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ds_models.formats.lora import Factors
from ds_models.formats.matrices import Quantized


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
    adapter: Factors | None = None  # of a quantized weight, with a scale of 1

    @property
    def outputs(self) -> int:
        return self.weight.outputs if isinstance(self.weight, Quantized) else len(self.weight)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    first_heads: tuple[int, int]  # this rank's first query head and first key head
    # For queries, keys and values, or one whose output has all three for each head in turn.
    # Without the last, the values are the raw keys. With a lender, there is only the first.
    qkv_projs: list[Linear]
    lender: int | None  # the block whose keys and values it uses, if it has none of its own
    head_norms: list[Norm]  # of each query, key and value, as far as they have one
    # Norms over all the heads at once. Every rank then has the whole of those two projections.
    projection_norms: list[Norm]
    scale: float
    window: int  # or 0, to see every earlier token
    rotary_kind: int | None  # an index into the decoder's `rotary_kinds`
    gate: Linear | None  # if it is the queries' projection, a head's gate follows its query
    o_proj: Linear


@dataclass(frozen=True)
class Convolution:
    weight: Tensor  # [channels, width]
    bias: Tensor | None


@dataclass(frozen=True)
class ShortConv:
    in_projs: list[Linear]  # B, C and x
    conv: Convolution
    o_proj: Linear

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        return [self.conv.weight.shape[::-1]]


@dataclass(frozen=True)
class DeltaRule:
    in_projs: list[Linear]  # queries, keys and values together; the gate; the decay; beta
    conv: Convolution
    a_log: Tensor
    dt_bias: Tensor
    key_heads: int
    key_dim: int
    norm: Norm
    o_proj: Linear

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        return [
            self.conv.weight.shape[::-1],
            (len(self.a_log), self.key_dim, len(self.norm.weight)),
        ]


Recurrent = ShortConv | DeltaRule


@dataclass(frozen=True)
class Mlp:
    gate_proj: Linear | None
    up_proj: Linear
    activation: str
    down_proj: Linear


@dataclass(frozen=True)
class Router:
    proj: Linear
    top_k: int
    renormalize: bool
    norm: Norm | None = None  # of the residual, which it then reads
    logit_scale: float = 1.0
    expert_scales: Tensor | None = None


@dataclass(frozen=True)
class Mixture:
    router: Router
    input_norm: Norm | None  # of the residual, which the experts then read
    gate_up: Tensor | Quantized  # [experts, 2 * inner_size, hidden_size]
    activation: str
    down: Tensor | Quantized  # [experts, hidden_size, inner_size]
    adapters: tuple[Factors | None, Factors | None]  # of those two
    output_norm: Norm | None
    shared: Mlp | None
    shared_gate: Linear | None
    shared_norm: Norm | None


@dataclass(frozen=True)
class LayerInput:
    """A gated MLP that has the block's own embedding of the token in place of an up projection."""

    gate_proj: Linear
    activation: str
    down_proj: Linear
    output_norm: Norm


@dataclass(frozen=True)
class Block:
    mixer_norm: Norm | None
    mixer: Attention | Recurrent
    mixer_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | Mixture
    mlp_output_norm: Norm | None
    residual_is_normed: bool  # each half adds to its norm's output, not to its input
    layer_input: LayerInput | None
    multiplier: Tensor | None  # of the residual, at the end

    @property
    def lender(self) -> int | None:
        return self.mixer.lender if isinstance(self.mixer, Attention) else None


@dataclass(frozen=True)
class LayerEmbedding:
    """What is added to the blocks' own embeddings, before `scale` multiplies the sum."""

    projection: Linear
    norm: Norm  # of each block's part
    scale: float


class RotaryKind(NamedTuple):
    arguments: tuple[str, ...]  # what the rotary module takes after the positions
    head_dim: int


@dataclass(frozen=True)
class Decoder:
    embedding_norm: Norm | None
    layer_embedding: LayerEmbedding | None
    blocks: list[Block]
    final_norm: Norm
    embedding_multiplier: float
    # The residual is held divided by this, so that a block's output is added to it as it is.
    residual_multiplier: float
    hidden_size: int
    rotary_kinds: list[RotaryKind]
    alibi_slopes: Tensor | None
    dtype: torch.dtype
    device: torch.device

    @functools.cached_property
    def keyed(self) -> dict[int, Attention]:
        """The blocks that cache keys and values."""
        own = ((n, block.mixer) for n, block in enumerate(self.blocks) if block.lender is None)
        return {index: mixer for index, mixer in own if isinstance(mixer, Attention)}

    @functools.cached_property
    def recurrent(self) -> dict[int, Recurrent]:
        """The blocks that cache a state."""
        mixers = enumerate(block.mixer for block in self.blocks)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, Recurrent)}

    @functools.cached_property
    def tail(self) -> int:
        """From this block on nothing is cached, so only tokens that need logits go further."""
        return max(self.keyed | self.recurrent) + 1
