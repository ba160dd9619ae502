"""Comparing one short fused pass with the model's own code.

A look-alike has a family's modules and other results, and so does patched code. The pass runs on a
miniature with the model's class and settings. In float32 and with weights that all matter, it shows
what a real model's rounding would hide, and the real weights may be sharded or not yet loaded.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from ds_accel.contracts import pin
from ds_models import stock
from ds_models._plugin import PLAIN_OPS
from ds_models.family import Family, head_shape

_TOKENS, _WORDS, _HIDDEN_SIZE = 8, 64, 32
_LARGEST = {
    **{"num_hidden_layers": 8, "intermediate_size": 24, "moe_intermediate_size": 8, "n_inner": 24},
    **{"sliding_window": 3, "shared_expert_intermediate_size": 8},
}
_TOLERANCE = 2e-4
_passed: set[object] = set()


def require_own_result(kind: Any, config: Any, family: Family, fuse: Callable[[Any], Any]) -> None:
    """Raises ValueError unless `fuse` leaves the results of this class of model as they were."""
    key = kind, family, fuse, repr(vars(config)), stock.code_in(family.home)
    if key in _passed:
        return
    with (
        torch.device("cpu"),
        torch.random.fork_rng([]),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        contextlib.ExitStack() as pins,
    ):
        for op in PLAIN_OPS:  # the host may have no kernels
            pins.enter_context(pin(op, "reference"))
        # What transformers says of its own slow code is not about the user's model.
        pins.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        torch.default_generator.manual_seed(0)
        try:
            try:
                error = _error(_miniature(kind, config, family, _HIDDEN_SIZE), fuse)
            except RuntimeError:  # some code takes the heads together to be as wide as the model
                error = _error(_miniature(kind, config, family, 4 * head_shape(config)[2]), fuse)
        except Exception as cause:  # the code may be anyone's
            raise ValueError(
                f"{kind.__name__} cannot be compared with its own code: {cause!r}"
            ) from cause
    if not error < _TOLERANCE:
        raise ValueError(
            f"fused kernels would not give the results of {kind.__name__}'s own code, which has "
            f"been patched or is not what the family {family.model_type} describes"
        )
    _passed.add(key)


def _miniature(kind: Any, config: Any, family: Family, hidden_size: int) -> Any:
    config, (heads, kv_heads, head_dim) = copy.deepcopy(config), head_shape(config)
    settings: dict[str, Any] = {
        "vocab_size": _WORDS,
        "hidden_size": hidden_size,
        "pad_token_id": None,
    }
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 4 if kv_heads == heads else 2}
    settings |= {k: min(v, most) for k, most in _LARGEST.items() if (v := getattr(config, k, 0))}
    if family.positions.startswith("rotary"):  # whose scaling may have a factor for each element
        settings["head_dim"] = head_dim
    settings |= family.miniature(config)
    config.per_layer_config = None
    for name, value in settings.items():
        setattr(config, name, value)
    for part, name in stock.IMPLEMENTATIONS.items():
        setattr(config, name, "eager" if part == "experts" else None)
    model = kind(config).float().eval()
    for name, param in model.named_parameters():
        if param.ndim == 1:
            param.data.normal_(name.endswith("weight") - family.norm_offset, 0.2)
        else:
            param.data.normal_(0, max(param.shape[-1], hidden_size) ** -0.5)
    for layer in getattr(model.base_model, family.layers) if family.layer_multiplier else ():
        getattr(layer, family.layer_multiplier or "").normal_(1, 0.2)
    return model


def _error(model: Any, fuse: Callable[[Any], Any]) -> float:
    tokens = torch.randint(_WORDS, (3, _TOKENS))
    # Some families change their arithmetic only in a long sequence.
    last = getattr(model.config, "max_position_embeddings", _TOKENS) - 1
    positions = torch.linspace(0, last, _TOKENS).long().expand(tokens.shape)
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": positions}
    if has_head := model is not model.base_model:
        inputs["labels"] = tokens

    def run() -> Tensor:
        output = model(input_ids=tokens, use_cache=False, return_dict=True, **inputs)
        result: Tensor = (output.logits if has_head else output.last_hidden_state).detach()
        return result.flatten(1)

    own = run()
    fuse(model)
    # By the median sequence, since a near tie may send one of its tokens to another expert.
    return float(((run() - own).norm(dim=1) / own.norm(dim=1)).median())
