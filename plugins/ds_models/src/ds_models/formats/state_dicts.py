"""Hooks that refuse a state dict of other weights before any is loaded.

Left alone, torch would load whatever fits, and either complain afterwards or not notice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ds_models import _internals
from ds_models.formats.modules import QuantizedModule

_State = dict[str, Any]


def guard(model: Any) -> None:
    for module in model.modules():
        module.register_load_state_dict_pre_hook(_check)
        if isinstance(module, QuantizedModule):
            module.register_state_dict_post_hook(_add_shapes)  # type: ignore[no-untyped-call]
            module.register_load_state_dict_pre_hook(_drop_shapes)  # type: ignore[no-untyped-call]


def _add_shapes(module: Any, state: _State, prefix: str, metadata: Any) -> None:
    """Padding hides the true shapes. Under the float weight's name, they also stop a float model
    from taking this state and keeping its own matrices."""
    if _internals.is_inside_peft("get_peft_model_state_dict"):
        for name in module.stored():  # it would save those of an adapted head, which no base takes
            del state[prefix + name]
        return
    for name, layout in module.layouts.items():
        state[prefix + name] = torch.tensor(layout.shape)


def _drop_shapes(module: Any, state: _State, prefix: str, *_: Any) -> None:
    for name in module.layouts:
        state.pop(prefix + name, None)


def _check(model: nn.Module, state: _State, prefix: str, *_: Any) -> None:
    for path, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if isinstance(module, QuantizedModule):
            for name in module.layouts:
                _check_matrix(module, name, state, f"{path}." if path else "")
    first_names: dict[nn.Parameter, str] = {}
    for name, param in model.named_parameters(prefix[:-1], remove_duplicate=False):
        first = first_names.setdefault(param, name) if name in state else name
        if first != name and not torch.equal(state[first], state[name]):
            raise ValueError(f"{first} and {name} differ in the state dict, but are tied here")


def _check_matrix(module: QuantizedModule, name: str, state: _State, prefix: str) -> None:
    layout, key = module.layouts[name], prefix + name
    wanted = {prefix + part: facts for part, facts in layout.stored(name, module.format).items()}
    if not any(each in state for each in (key, *wanted)):
        return
    if key in state and state[key].ndim > 1:
        raise ValueError(
            f"{key} is quantized here, so float weights cannot be loaded; "
            "load them before quantizing"
        )
    for each in (key, *wanted):
        if each not in state:
            raise ValueError(f"the state dict has only a part of {key}: it lacks {each}")
    if (shape := tuple(state[key].tolist())) != layout.shape:
        raise ValueError(f"{key} has shape {shape} in the state dict, and {layout.shape} here")
    for each, facts in wanted.items():
        if (found := (tuple(state[each].shape), state[each].dtype)) != facts:
            raise ValueError(
                f"{key} is {module.format} here, but not in the state dict: "
                f"{each} has shape and dtype {found}, not {facts}"
            )
