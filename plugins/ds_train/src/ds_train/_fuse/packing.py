"""The bare model's forward. transformers keeps packed sequences apart only with no cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import ds_accel
from ds_models.stock import IMPLEMENTATIONS, by_name, positional_names
from ds_train._fuse import recurrent, varlen
from ds_train._fuse.layers import FusedAttention
from ds_train._fuse.stock import FusedMethod, has_hooks, has_kernels, has_stock_code, product_dtype

# The second line is what the Trainer and its collators add, which attention does not read.
_TEXT_INPUTS = (
    *("input_ids", "inputs_embeds", "position_ids", "per_layer_inputs", recurrent.STARTS),
    *("labels", "shift_labels", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _switch_on(setting: str) -> bool:
    return bool(getattr(ds_accel.get_accelerator(), setting)())


class PackedModel(FusedMethod):
    wants_fast_bf16 = False
    _switched: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_switched": ()}  # another process has its own settings

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._speed_up(next(module.parameters()))
        given = by_name(module, args, kwargs)
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if not isinstance(positions, Tensor) or positions.shape[-1] < 2:
            return None
        if positions.ndim == 3 and len(positions) == 4:  # Qwen3.5's for text, and then for images
            positions = positions[0]
        wants_cache = any(given.get(name) is not None for name in ("cache", "past_key_values"))
        wants_cache |= bool(given.get("use_cache"))
        # With any other mask, the caller has said who sees whom in attention.
        padding = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        if not (torch.compiler.is_compiling() and mask is None and not wants_cache):
            if (mask is not padding and not self._is_recurrent) or not _is_packed(
                positions, padding
            ):
                return None
            refuse_packing_without_positions(module, given)
        if wants_cache:
            raise ValueError("packed sequences cannot share a cache; leave out use_cache and cache")
        if padding is not None:  # each padding token becomes a sequence of its own
            follows_padding = pad(padding[:, :-1] == 0, (1, 0)) & (padding != 0)
            if (follows_padding & (positions != 0)).any():
                raise ValueError("a packed sequence has padding inside it")
            positions = positions * (padding != 0)
            given |= {
                "attention_mask": None,
                "position_ids": given["position_ids"] * (padding != 0),
            }
        if self._is_recurrent and hasattr(module, self.family.layers):
            given[recurrent.STARTS] = self._starts(module, positions, given)
        if positions.ndim == 2 and self._needs_no_mask(module, given):
            given["attention_mask"] = varlen.as_mask(_is_first(positions, given))
        return type(module).forward(module, **given | {"use_cache": False})

    @property
    def _is_recurrent(self) -> bool:
        return self.family is not None and self.family.recurrent is not None

    def _starts(self, base: Any, positions: Tensor, given: dict[str, Any]) -> Tensor:
        for layer in getattr(base, self.family.layers):
            mixer = getattr(layer, self.family.recurrent.name, None)
            if mixer is not None and not isinstance(mixer.forward, recurrent.FusedRecurrence):
                raise ValueError(
                    f"a {type(mixer).__name__} has a replaced forward, so it cannot keep packed "
                    "sequences apart; pad them"
                )
        if positions.ndim != 2:
            raise ValueError("packed sequences need position_ids of the shape [batch, tokens]")
        return pad(_is_first(positions, given).flatten(), (0, 1), value=True).nonzero()[:, 0].int()

    def _needs_no_mask(self, module: Any, given: dict[str, Any]) -> bool:
        """Any other tensor, such as an image's token types, may change who sees whom."""
        others = (value for name, value in given.items() if name not in _TEXT_INPUTS)
        if any(isinstance(value, Tensor | dict) for value in others) or "is_causal" in given:
            return False
        base: Any = getattr(module, "language_model", module)
        family, weight = self.family, next(base.parameters())
        return (
            family is not None
            and getattr(base.config, IMPLEMENTATIONS["attention"]) == "sdpa"
            and varlen.describes(base.config, family)
            and has_kernels("varlen attention", weight.device, product_dtype(weight))
            and all(
                _takes_first_keys(getattr(layer, family.attention, None))
                for layer in getattr(base, family.layers)
            )
        )

    def _speed_up(self, weight: Tensor) -> None:
        """These settings hold for the whole process, so each waits until a pass needs it."""
        needs = {
            # Otherwise every step would fault in its activations and largest gradients anew.
            "cache_memory": torch.is_grad_enabled(),
            "fast_bf16": self.wants_fast_bf16 and product_dtype(weight) == torch.bfloat16,
        }
        for setting, is_needed in needs.items():
            if is_needed and setting not in self._switched:
                _switch_on(setting)
                if not torch.compiler.is_compiling():  # where a change would compile it again
                    self._switched += (setting,)


def _takes_first_keys(attention: Any) -> bool:
    return attention is None or (
        isinstance(vars(attention).get("forward"), FusedAttention)
        and attention.is_causal
        and has_stock_code(attention)
        and not has_hooks(attention)
    )


def _is_first(positions: Tensor, given: dict[str, Any]) -> Tensor:
    """As in transformers' masks, a sequence starts wherever the positions do not go on."""
    inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    return pad(positions.diff() != 1, (1, 0), value=True).expand(len(inputs), -1)


def refuse_packing_without_positions(base: Any, given: dict[str, Any]) -> None:
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if positions is None or "position_ids" in positional_names(type(base)):
        return
    if _is_packed(positions, mask if isinstance(mask, Tensor) and mask.ndim == 2 else None):
        raise ValueError(f"{type(base).__name__} cannot keep packed sequences apart; pad them")


def _is_packed(positions: Tensor, mask: Tensor | None) -> bool:
    """Whether positions start again at 0 after a row's first real token."""
    real = torch.ones_like(positions) if mask is None else mask[:, -positions.shape[-1] :]
    return bool(((positions == 0) & (real != 0) & (real.cumsum(-1) > 1)).any())
