"""Reading peft's LoRA layers as plain factors, without importing peft."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import linear

from ds_accel.methods import Method, guard_copies
from ds_models import stock


class Factors(NamedTuple):
    """An adapter adds `scale * b @ a` to a matrix. Experts are along a first dimension."""

    a: Tensor
    b: Tensor
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return linear(linear(x, self.a.to(x.dtype)) * self.scale, self.b.to(x.dtype))


def is_lora(module: nn.Module, kind: str) -> bool:
    forward = type(module).forward
    return type(module).__name__ == kind and stock.author_of(forward) == "peft.tuners.lora.layer"


def active_names(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else [n for n in layer.active_adapters if n in layer.lora_A]


def factors_of(layer: Any, name: str) -> Factors | None:
    """None for a variant, such as DoRA. Dropout is left to the caller."""
    if is_lora(layer, "ParamWrapper") and layer.get_param().ndim == 3:
        a, b, experts = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.num_experts
        b = b.unflatten(1, (-1, experts)).permute(2, 0, 1)
        return Factors(a.unflatten(0, (experts, -1)), b, layer.scaling[name])
    if not is_lora(layer, "Linear") or name in layer.lora_variant:
        return None
    a, b = layer.lora_A[name], layer.lora_B[name]
    is_plain = type(a) is type(b) is nn.Linear and b.bias is None
    return Factors(a.weight, b.weight, layer.scaling[name]) if is_plain else None


def keep_factors(module: nn.Module, name: str, factors: Factors) -> None:
    """They run beside the matrix of this name, unmerged, once it is quantized."""
    a, b, scale = factors
    if not (a.isfinite().all() and b.isfinite().all()):
        raise ValueError("the adapter has weights that are not finite")
    dtype = module.origin[1] if hasattr(module, "layouts") else getattr(module, name).dtype  # type: ignore[index]
    module.register_buffer(f"{name}_lora_a", a.detach().to(dtype).contiguous())
    module.register_buffer(f"{name}_lora_b", (b.detach() * scale).to(dtype).contiguous())


def adapt_experts(parent: nn.Module, arguments: Any) -> None:
    """A forward pre-hook, as peft may wrap the experts at any time."""
    for child in parent.children():
        is_new = is_lora(child, "ParamWrapper") and "forward" not in vars(child)
        if is_new and hasattr(child.get_base_layer(), "layouts"):  # type: ignore[operator]
            vars(child)["forward"] = AdaptedExperts(child)
            guard_copies(child)


class AdaptedExperts(Method):
    """peft's own `forward` would add its product to every expert's matrix."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if options.pop("adapter_names", None):
            raise ValueError("adapters on experts cannot differ within a batch")
        layer, added = self.module, dict[str, list[Any]]()
        while is_lora(layer, "ParamWrapper"):
            added[layer.parameter_name] = [factors_of(layer, name) for name in active_names(layer)]
            layer = layer.base_layer
        return layer(*arguments, **options, added=added)
