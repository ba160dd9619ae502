"""What stands for the logits that a fused loss never made."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ds_accel import DsAccelError
from ds_models.formats.modules import QuantizedLinear
from ds_models.ops.cross_entropy import capped
from ds_train import _internals
from ds_train._fuse.tracing import traceable

_OPERATORS = (
    *("getitem", "setitem", "len", "iter", "array", "neg", "abs", "reduce_ex"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(
        side + name
        for side in ("", "r")
        for name in ("add", "sub", "mul", "truediv", "pow", "matmul")
    ),
)
_INTEGERS = {2: torch.int16, 4: torch.int32}


@traceable(lambda weight: weight.new_empty(len(weight), dtype=_INTEGERS[weight.element_size()]))
def _checksums(weight: Tensor) -> Tensor:
    """torch's version counter misses writes through `.data`, and those of its fused optimizers."""
    bits = weight.view(_INTEGERS[weight.element_size()])
    return bits.sum(1, dtype=bits.dtype)


class LazyLogits:
    """They are computed, with their gradient, when first used as a tensor."""

    def __init__(self, hidden: Tensor, head: nn.Linear, softcap: float) -> None:
        self._hidden, self._head, self._softcap = hidden, head, softcap
        self._weight = head.weight
        # A quantized weight cannot be trained, so it is watched through its scales.
        self._watched = "weight_scales" if isinstance(head, QuantizedLinear) else "weight"
        self._stored = getattr(head, self._watched)
        self._checksums = _checksums(self._stored.detach().flatten(1))
        self._value: Tensor | None = None
        self.shape, self.device = torch.Size([*hidden.shape[:-1], len(self._weight)]), hidden.device
        # accelerate widens 16-bit results under autocast, and would compute these just to do so.
        self.dtype = torch.float32 if torch.is_autocast_enabled(self.device.type) else hidden.dtype

    def _tensor(self) -> Tensor:
        if _internals.is_inside_custom_function():
            raise DsAccelError(
                "an autograd.Function would drop the gradient of a fused model's logits, which "
                "are not yet a tensor; pass it output.logits[...]"
            )
        if self._value is None:
            if cause := self._obstacle():
                raise DsAccelError(
                    f"the fused loss made no logits, and they cannot be computed now: {cause}. "
                    "Call the model without labels to get them, or do not fuse it"
                )
            unmixed = torch.autocast(self.device.type, enabled=False)
            with torch.inference_mode(False), torch.enable_grad(), unmixed:
                logits = self._hidden.flatten(0, -2) @ self._weight.to(self._hidden.dtype).T
                logits = logits.view(self.shape)
                self._value = capped(logits, self._softcap).to(self.dtype)
        return self._value

    def _obstacle(self) -> str | None:
        if getattr(self._head, self._watched) is not self._stored:
            return "the head is sharded, or its weight has been replaced"
        is_stale = not torch.equal(self._checksums, _checksums(self._stored.detach().flatten(1)))
        return "the head's weight has changed, so read them before the step" if is_stale else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the logits have no attribute {name!r}")
        if name in ("retain_grad", "register_hook"):
            raise DsAccelError(
                f"the fused loss's gradient bypasses the logits, so {name} would miss it; "
                "call the model without labels, and compute the loss from its logits"
            )
        return getattr(self._tensor(), name)

    def __repr__(self) -> str:
        return f"<logits of shape {tuple(self.shape)}, computed when first used>"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _internals.pytree.tree_map_only(cls, cls._tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _passed_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._tensor(), name)(*args, **kwargs)


for _name in _OPERATORS:
    setattr(LazyLogits, f"__{_name}__", _passed_on(f"__{_name}__"))
