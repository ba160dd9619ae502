"""Reading a transformers model into a `Decoder`, and checking each part on the way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_infer import _stock
from ds_infer._decoder import Attention, Block, Decoder, Linear, Mixture, Mlp, Norm
from ds_infer._positions import alibi_slopes
from ds_infer._share import Share
from ds_infer._watch import Settings, Watch
from ds_models import stock
from ds_models.family import Family, head_shape
from ds_models.formats.modules import (
    Layout,
    Quantized,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedModule,
    as_rows,
    set_rows,
)
from ds_models.ops.cached_attention import MAX_HEAD_DIM
from ds_models.ops.experts import MAX_EXPERTS


def check(base: Any, family: Family, share: Share) -> None:
    """Raises for a model that `read` would refuse, and changes nothing."""
    _Reader(base, family, share, lays_out=False).decoder()


def read(base: Any, family: Family, share: Share) -> tuple[Decoder, Watch]:
    """After `check`. Parameters that do not lie as the kernels need are given new memory."""
    reader = _Reader(base, family, share, lays_out=True)
    return reader.decoder(), Watch(base, reader.names, reader.settings)


class _Reader:
    def __init__(self, base: Any, family: Family, share: Share, lays_out: bool) -> None:
        self._base, self._family, self._share, self._lays_out = base, family, share, lays_out
        self._config, self.settings = base.config, Settings()
        _stock.check_config(base.config, family, self.settings)
        outermost = (family.layers, family.embedding_norm, family.final_norm, "drop")
        # The modules that fusing skips
        self.names = {
            module: name
            for name, module in base.named_modules()
            if name.partition(".")[0] in outermost
        }
        self._unread = {module for module in self.names if not any(module.children())}
        self._hidden_size, whole = base.config.hidden_size, head_shape(base.config)
        self._own_heads = share.own_heads(*whole[:2])
        self._heads, self._kv_heads = (part.stop - part.start for part in self._own_heads)
        self._head_dim = whole[2]
        self._rotary_kinds: list[tuple[str, ...]] = []

    def decoder(self) -> Decoder:
        base, family = self._base, self._family
        _stock.check_global_hooks()
        for name in stock.patched_helpers(family.home):
            raise ValueError(f"{name} has been patched, and fused kernels would skip it")
        for module, name in self.names.items():
            _stock.check_module(name, module, family)
        _stock.check_parameters(base)
        if self._head_dim > MAX_HEAD_DIM:
            raise ValueError(f"head_dim may be {MAX_HEAD_DIM} at most, not {self._head_dim}")
        layers, count = self._child(base, family.layers), self._setting("num_hidden_layers")
        if len(layers) != count:
            raise ValueError(f"the model has {len(layers)} layers, not {count}")
        multipliers = {self._multiplier(layer, family.residual_multiplier) for layer in layers}
        if len(multipliers) > 1 or not min(multipliers) > 0:
            raise ValueError(f"{family.residual_multiplier} must be one positive number")
        self._residual_multiplier = multipliers.pop()
        blocks = list(map(self._block, layers, self._layer_types(count), self._windows(count)))
        final_norm, slopes = self._residual_norm(base, family.final_norm), None
        assert final_norm is not None
        embedding_norm = self._optional_norm(base, family.embedding_norm)
        for module in self._unread:
            self._check_idle(module)
        if family.positions == "alibi":
            series = alibi_slopes(self._config.num_attention_heads)[self._share.heads]
            slopes = torch.tensor(series, dtype=torch.float32, device=final_norm.weight.device)
        return Decoder(
            embedding_norm,
            blocks,
            final_norm,
            embedding_multiplier=self._multiplier(base, family.embedding_multiplier),
            residual_multiplier=self._residual_multiplier,
            hidden_size=self._hidden_size,
            heads=self._heads,
            kv_heads=self._kv_heads,
            first_heads=(self._own_heads[0].start, self._own_heads[1].start),
            head_dim=self._head_dim,
            rotary_kinds=self._rotary_kinds,
            alibi_slopes=slopes,
            dtype=final_norm.weight.dtype,
            device=final_norm.weight.device,
        )

    def _setting(self, name: str) -> Any:
        return self.settings.read(self._config, name)

    def _multiplier(self, module: nn.Module, name: str | None) -> float:
        return 1.0 if name is None else float(self.settings.read(module, name))

    def _layer_types(self, count: int) -> list[str]:
        if self._family.windows != "by layer type":
            return [""] * count
        types: list[str] = self._setting("layer_types")[:count]
        if len(types) < count or set(types) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"layer_types={types} is not supported for {count} layers")
        return types

    def _windows(self, count: int) -> list[int]:
        window = None if self._family.windows == "never" else self._setting("sliding_window")
        if self._family.windows == "by layer type":
            slides = [kind == "sliding_attention" for kind in self._layer_types(count)]
        else:
            slides = [window is not None] * count
        if any(slides) and not (isinstance(window, int) and 0 < window < 2**31):
            raise ValueError(f"sliding_window={window} is not supported")
        return [window or 0 if is_sliding else 0 for is_sliding in slides]

    def _block(self, layer: nn.Module, layer_type: str, window: int) -> Block:
        family, mlp = self._family, self._child(layer, "mlp")
        is_mixture = family.expert_size is not None and hasattr(mlp, "experts")
        is_normed = family.positions == "alibi" and self.settings.read(
            layer, "apply_residual_connection_post_layernorm"
        )
        return Block(
            self._residual_norm(layer, family.attention_norm),
            self._attention(self._child(layer, family.attention), layer_type, window),
            self._optional_norm(layer, family.attention_output_norm),
            self._residual_norm(layer, family.mlp_norm),
            self._mixture(mlp) if is_mixture else self._mlp(mlp),
            self._optional_norm(layer, family.mlp_output_norm),
            residual_is_normed=bool(is_normed),
        )

    def _attention(self, module: nn.Module, layer_type: str, window: int) -> Attention:
        family, head_dim = self._family, self._head_dim
        for name, computed in {"is_causal": True, "beta": 1.0}.items():
            if hasattr(module, name) and (value := self.settings.read(module, name)) != computed:
                raise ValueError(f"{self.names[module]}.{name}={value} is not supported")
        sizes = [self._heads * head_dim, *[self._kv_heads * head_dim] * 2]
        o_proj = self._linear(module, family.o_proj, self._hidden_size, sizes[0])
        head_norms = projection_norms = rotary_kind = None
        if family.qk_norms == "each head":
            head_norms = self._qk_norms(module, head_dim, head_dim)
            if head_norms[0].eps != head_norms[1].eps:
                raise ValueError(f"{self.names[module]}'s q_norm and k_norm differ in eps")
        elif family.qk_norms == "all heads":
            sizes[:2] = (count * head_dim for count in head_shape(self._config)[:2])
            projection_norms = self._qk_norms(module, *sizes[:2])
        rotates = family.rotates is None or self.settings.read(module, family.rotates)
        if family.positions.startswith("rotary") and rotates:
            arguments = () if family.positions == "rotary" else (layer_type,)
            if arguments not in self._rotary_kinds:
                self._rotary_kinds.append(arguments)
            rotary_kind = self._rotary_kinds.index(arguments)
        stacks = [sum(sizes)] if family.interleaved else sizes
        return Attention(
            qkv_projs=self._stacked(module, family.qkv, stacks),
            head_norms=head_norms,
            projection_norms=projection_norms,
            scale=float(self.settings.read(module, family.scale)),
            window=window,
            rotary_kind=rotary_kind,
            o_proj=o_proj,
        )

    def _qk_norms(self, module: nn.Module, query: int, key: int) -> tuple[Norm, Norm]:
        return self._norm(module, "q_norm", query), self._norm(module, "k_norm", key)

    def _mlp(self, module: nn.Module) -> Mlp:
        family = self._family
        inner_size = self._share.own_count(family.inner_size(self._config))
        *gate, up = self._stacked(module, family.up, [inner_size] * (1 + family.gated))
        down = self._linear(module, family.down, self._hidden_size, inner_size)
        return Mlp(gate[0] if gate else None, up, self._activation(module), down)

    def _mixture(self, module: nn.Module) -> Mixture:
        assert self._family.expert_size is not None
        router, experts = self._child(module, "gate"), self._child(module, "experts")
        if not type(router).__name__.endswith("TopKRouter"):
            raise TypeError(f"{self.names[router]} is a {type(router).__name__}, not a router")
        count, top_k = (self.settings.read(router, name) for name in ("num_experts", "top_k"))
        if not 1 <= top_k <= count <= MAX_EXPERTS:
            raise ValueError(f"num_experts_per_tok={top_k} of {count} experts is not supported")
        hidden_size = self._hidden_size
        inner_size = self._share.own_count(self._family.expert_size(self._config))
        return Mixture(
            Linear(self._tensor(router, "weight", count, hidden_size), None),
            int(top_k),
            not hasattr(router, "norm_topk_prob")
            or bool(self.settings.read(router, "norm_topk_prob")),
            self._experts(experts, "gate_up_proj", count, 2 * inner_size, hidden_size),
            self._activation(experts),
            self._experts(experts, "down_proj", count, hidden_size, inner_size),
        )

    def _activation(self, parent: nn.Module) -> str:
        module = self._child(parent, self._family.activation)
        activation = stock.activation_of(module)
        if activation is None or not _stock.computes(self._family, activation):
            raise self._skipped(module)
        return activation

    def _stacked(self, parent: nn.Module, names: tuple[str, ...], sizes: list[int]) -> list[Linear]:
        """Projections of the hidden state, which are layers of their own or the rows of one."""
        if len(names) == 1:
            return self._linears(parent, names[0], sizes, self._hidden_size)
        pairs = zip(names, sizes, strict=True)
        return [self._linear(parent, name, size, self._hidden_size) for name, size in pairs]

    def _linear(self, parent: nn.Module, name: str, outputs: int, inputs: int) -> Linear:
        return self._linears(parent, name, [outputs], inputs)[0]

    def _linears(self, parent: nn.Module, name: str, sizes: list[int], inputs: int) -> list[Linear]:
        module, outputs = self._child(parent, name), sum(sizes)
        weights: Sequence[Tensor | Quantized]
        if type(module) is QuantizedLinear:
            weights = self._quantized(module, "weight", Layout(tuple(sizes), inputs))
        elif type(module) not in (nn.Linear, Conv1D) or module.weight is None:
            raise self._skipped(module)
        elif (found := tuple(as_rows(module).shape)) != (outputs, inputs):
            raise ValueError(f"{self.names[module]} has shape {found}, not {(outputs, inputs)}")
        else:
            if self._lays_out:
                set_rows(module, as_rows(module).contiguous())
            weights = as_rows(module).split(sizes)
        # The ops that go with a layer norm always add a bias.
        if module.bias is None and self._family.norm != "layer":
            return [Linear(weight, None) for weight in weights]
        return list(map(Linear, weights, self._tensor(module, "bias", outputs).split(sizes)))

    def _experts(self, module: nn.Module, name: str, *shape: int) -> Tensor | Quantized:
        if not isinstance(module, QuantizedExperts):
            return self._tensor(module, name, *shape)
        experts, outputs, inputs = shape
        return self._quantized(module, name, Layout((outputs,), inputs, (experts,)))[0]

    def _quantized(self, module: QuantizedModule, name: str, layout: Layout) -> list[Quantized]:
        if (found := module.layouts[name]) != layout:
            raise ValueError(f"{self.names[module]}.{name} has {found}, not {layout}")
        return module.matrices(name)

    def _residual_norm(self, parent: nn.Module, name: str | None) -> Norm | None:
        """It sees the residual divided by its multiplier, which only `eps` would notice."""
        norm = self._optional_norm(parent, name)
        return norm and replace(norm, eps=norm.eps / self._residual_multiplier**2)

    def _optional_norm(self, parent: nn.Module, name: str | None) -> Norm | None:
        return None if name is None else self._norm(parent, name)

    def _norm(self, parent: nn.Module, name: str, size: int = 0) -> Norm:
        module, size = self._child(parent, name), size or self._hidden_size
        is_rms = self._family.norm == "rms"
        if not type(module).__name__.endswith("RMSNorm" if is_rms else "LayerNorm"):
            raise self._skipped(module)
        has_long_name = hasattr(module, "variance_epsilon")
        eps = self.settings.read(module, "variance_epsilon" if has_long_name else "eps")
        if not eps >= 0:
            raise ValueError(f"{self.names[module]} has an eps of {eps}")
        bias = None if is_rms else self._tensor(module, "bias", size)
        return Norm(
            self._tensor(module, "weight", size), bias, float(eps), self._family.norm_offset
        )

    def _tensor(self, module: nn.Module, name: str, *shape: int) -> Tensor:
        param = getattr(module, name, None)
        if not isinstance(param, nn.Parameter):
            raise TypeError(f"{self.names[module]} has no parameter named {name}")
        if param.shape != shape:
            raise ValueError(
                f"{self.names[module]}.{name} has shape {tuple(param.shape)}, not {shape}"
            )
        if self._lays_out:
            param.data = param.data.contiguous()
        return param.data

    def _child(self, parent: nn.Module, name: str) -> Any:
        child = getattr(parent, name, None)
        if not isinstance(child, nn.Module) or child not in self.names:
            raise TypeError(f"{self.names.get(parent, 'the model')} has no module named {name}")
        self._unread.discard(child)
        return child

    def _check_idle(self, module: nn.Module) -> None:
        """Whatever has not been read must do nothing."""
        if not isinstance(module, nn.Dropout):
            raise self._skipped(module)
        if self._lays_out and self.settings.read(module, "training"):
            raise ValueError(f"{self.names[module]} is in training mode; call eval() on the model")

    def _skipped(self, module: nn.Module) -> TypeError:
        kind = type(module).__name__
        return TypeError(f"{self.names[module]} is a {kind}, which fused kernels would skip")
