"""Taking a model's modules and tensors one by one, each checked to be what the kernels compute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_infer import _stock
from ds_infer._decoder import Linear, Norm
from ds_infer._share import Share
from ds_infer._watch import Settings
from ds_models import Family, stock
from ds_models.family import member
from ds_models.formats.lora import Factors
from ds_models.formats.matrices import Quantized
from ds_models.formats.modules import (
    Layout,
    QuantizedExperts,
    QuantizedLinear,
    QuantizedModule,
    as_rows,
    set_rows,
)


class Members:
    """With `lays_out`, parameters that do not lie as the kernels need are given new memory."""

    def __init__(self, base: Any, family: Family, share: Share, lays_out: bool) -> None:
        self.base, self.family, self.share, self._lays_out = base, family, share, lays_out
        self.settings, self.hidden_size = Settings(), base.config.hidden_size
        self.residual_multiplier = 1.0
        outermost = [family.layers, family.embedding_norm, family.final_norm, "drop"]
        if family.layer_inputs:
            outermost += [family.layer_inputs.projection, family.layer_inputs.projection_norm]
        # The modules that fusing skips
        self.names = {
            module: name
            for name, module in base.named_modules()
            if name.partition(".")[0] in outermost
        }
        self._unread = {module for module in self.names if not any(module.children())}

    def setting(self, name: str) -> Any:
        return self.settings.read(self.base.config, name)

    def child(self, parent: nn.Module, path: str) -> Any:
        child = member(parent, path)
        if not isinstance(child, nn.Module) or child not in self.names:
            raise TypeError(f"{self.names.get(parent, 'the model')} has no module named {path}")
        if type(child) is nn.Identity:
            raise self.skipped(child)
        self._unread.discard(child)
        return child

    def tensor(self, module: nn.Module, name: str, *shape: int) -> Tensor:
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

    def shape(self, module: nn.Module, name: str = "weight") -> tuple[int, ...]:
        """Of a matrix as `[outputs, inputs]`, or of one for each expert."""
        if isinstance(module, QuantizedModule):
            return module.layouts[name].shape
        if not isinstance(weight := getattr(module, name, None), Tensor) or weight.ndim < 2:
            raise self.skipped(module)
        return tuple(weight.shape[:: -1 if isinstance(module, Conv1D) else 1])

    def linear(self, parent: nn.Module, name: str, outputs: int, inputs: int = 0) -> Linear:
        return self.linears(parent, name, [outputs], inputs)[0]

    def stacked(self, parent: nn.Module, names: Sequence[str], sizes: list[int]) -> list[Linear]:
        """Projections of the hidden state, which are layers of their own or the rows of one."""
        if len(names) == 1:
            return self.linears(parent, names[0], sizes)
        return [self.linear(parent, name, size) for name, size in zip(names, sizes, strict=True)]

    def linears(
        self, parent: nn.Module, name: str, sizes: list[int], inputs: int = 0
    ) -> list[Linear]:
        module, outputs, inputs = self.child(parent, name), sum(sizes), inputs or self.hidden_size
        weights: Sequence[Tensor | Quantized]
        if type(module) is QuantizedLinear:
            weights = self._quantized(module, "weight", Layout(tuple(sizes), inputs))
        elif type(module) not in (nn.Linear, Conv1D):
            raise self.skipped(module)
        elif (shape := self.shape(module)) != (outputs, inputs):
            raise ValueError(f"{self.names[module]} has shape {shape}, not {(outputs, inputs)}")
        else:
            if self._lays_out:
                set_rows(module, as_rows(module).contiguous())
            weights = as_rows(module).split(sizes)
        absent: list[Any] = [None] * len(sizes)
        # The ops that go with a layer norm always add a bias.
        has_bias = module.bias is not None or self.family.norm == "layer"
        biases = self.tensor(module, "bias", outputs).split(sizes) if has_bias else absent
        found = self.adapter(module, "weight")
        adapters = [Factors(found.a, b) for b in found.b.split(sizes)] if found else absent
        return list(map(Linear, weights, biases, adapters))

    def adapter(self, module: nn.Module, name: str) -> Factors | None:
        found = module.factors(name) if isinstance(module, QuantizedModule) else []
        return found[0] if found else None

    def experts(self, module: nn.Module, name: str, *shape: int) -> Tensor | Quantized:
        if not isinstance(module, QuantizedExperts):
            return self.tensor(module, name, *shape)
        experts, outputs, inputs = shape
        return self._quantized(module, name, Layout((outputs,), inputs, (experts,)))[0]

    def activation(self, parent: nn.Module, name: str | None) -> str:
        if name is None:
            return "silu"
        activation = stock.activation_of(module := self.child(parent, name))
        if activation is None or not _stock.computes(self.family, activation):
            raise self.skipped(module)
        return activation

    def residual_norm(self, parent: nn.Module, name: str | None) -> Norm | None:
        """It sees the residual divided by its multiplier, which only `eps` would notice."""
        norm = self.optional_norm(parent, name)
        return norm and replace(norm, eps=norm.eps / self.residual_multiplier**2)

    def optional_norm(self, parent: nn.Module, name: str | None) -> Norm | None:
        if type(module := member(parent, name)) is nn.Identity:
            self._unread.discard(module)
            return None
        return None if name is None else self.norm(parent, name)

    def norm(self, parent: nn.Module, name: str, size: int = 0, ending: str = "") -> Norm:
        """`ending` is how its class's name goes on."""
        module, size = self.child(parent, name), size or self.hidden_size
        is_rms, offset = self.family.norm == "rms", self.family.norm_offset
        if not type(module).__name__.endswith(("RMSNorm" if is_rms else "LayerNorm") + ending):
            raise self.skipped(module)
        eps = self.settings.read(module, stock.eps_name(module))
        if not eps >= 0:
            raise ValueError(f"{self.names[module]} has an eps of {eps}")
        if hasattr(module, "with_scale") and not self.settings.read(module, "with_scale"):
            like = getattr(self.base, self.family.final_norm).weight
            return Norm(like.data.new_full((size,), 1 - offset), None, float(eps), offset)
        bias = None if is_rms else self.tensor(module, "bias", size)
        return Norm(self.tensor(module, "weight", size), bias, float(eps), offset)

    def require_the_rest_idle(self) -> None:
        """Whatever has not been read must do nothing."""
        for module in self._unread:
            if not isinstance(module, nn.Dropout):
                raise self.skipped(module)
            if self._lays_out and self.settings.read(module, "training"):
                name = self.names[module]
                raise ValueError(f"{name} is in training mode; call eval() on the model")

    def skipped(self, module: nn.Module) -> TypeError:
        kind = type(module).__name__
        return TypeError(f"{self.names[module]} is a {kind}, which fused kernels would skip")

    def _quantized(self, module: QuantizedModule, name: str, layout: Layout) -> list[Quantized]:
        if (found := module.layouts[name]) != layout:
            raise ValueError(f"{self.names[module]}.{name} has {found}, not {layout}")
        return module.matrices(name)
