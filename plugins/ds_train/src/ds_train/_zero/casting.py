"""Float inputs of another dtype than the model's. They are rounded only as a layer takes them.

Regression targets and timesteps never reach a layer as they are, so they keep their values.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ds_train import _internals


def _functions(is_wanted: Callable[[str], bool]) -> tuple[Any, ...]:
    """`torch.compile` can compare functions, but cannot name or hash them all."""
    owners = {owner: dir(owner) for owner in (torch, nn.functional, Tensor)}
    found = (getattr(o, name) for o, names in owners.items() for name in names if is_wanted(name))
    return tuple(filter(callable, found))


# Those with which a module's own code applies its weights
_PRODUCTS = _functions(
    {
        *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm"),
        *("baddbmm", "einsum", "layer_norm", "group_norm", "rms_norm"),
        *(f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)),
    }.__contains__
)
# These refuse a mix of dtypes. A loss may do so only in its backward pass, and compiled code cannot
# try again.
_STRICT = _functions(
    lambda name: (
        name.endswith(("_loss", "_attention"))
        or name.startswith(("lerp", "index_", "scatter", "masked_scatter", "grid_sample"))
        or name in ("dot", "mv", "cdist", "cross", "tensordot", "binary_cross_entropy")
    )
)
_IN_PLACE = _functions(lambda name: name == "__setitem__" or (name[0] != "_" and name[-1] == "_"))
_running = threading.local()


def _floats(values: Any) -> list[Tensor]:
    leaves = _internals.pytree.tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if all(leaf.dtype == dtype for leaf in _floats(value)):
        return value  # itself, since the callee may write to a container
    return _internals.pytree.tree_map_only(
        Tensor, lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, value
    )


def _cast_all(args: Any, kwargs: Any, dtype: torch.dtype) -> Any:
    return tuple(_cast(v, dtype) for v in args), {k: _cast(v, dtype) for k, v in kwargs.items()}


class _Hook:
    may_be_skipped = True  # a fused forward sees to its own dtypes

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype


class CastInputs(_Hook):
    """A pre-hook for torch's own layers, which take all their inputs."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        floats = _floats((args, kwargs))
        if all(x.dtype == self.dtype or _is_autocast(x) for x in floats):
            return None
        return _cast_all(args, kwargs, self.dtype)


def _is_autocast(x: Tensor) -> bool:
    return (
        x.dtype != torch.float64
        and x.element_size() < 4
        and torch.is_autocast_enabled(x.device.type)
    )


class _Mixing(TorchFunctionMode):
    """Lets functions take floats of several dtypes. Only a weight's input is ever rounded."""

    @_internals.compiled_only_inline
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _PRODUCTS or function in _STRICT:
            args, kwargs = _unmixed(function, args, kwargs) or (args, kwargs)
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            if (unmixed := _unmixed(function, args, kwargs)) is None:
                raise
        return function(*unmixed[0], **unmixed[1])


def _unmixed(function: Any, args: Any, kwargs: Any) -> Any:
    floats = _floats((args, kwargs))
    if all(x.dtype == floats[0].dtype for x in floats) or "out" in kwargs:
        return None
    deciding: list[Tensor] = [
        x for x in floats if function in _PRODUCTS and isinstance(x, nn.Parameter)
    ]
    if function in _IN_PLACE:
        deciding = floats  # the first is written in place
    return _cast_all(
        args, kwargs, (deciding or sorted(floats, key=lambda x: -x.element_size()))[0].dtype
    )


class _Enter(_Hook):
    """A pre-hook for a module with code of its own, which need not give an input to a weight."""

    has_hooked_layers = False
    is_always_mixed = False  # as the model has buffers of another dtype

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if getattr(_running, "module", None) is not None:
            return
        is_plain = (x.dtype == self.dtype or _is_autocast(x) for x in _floats((args, kwargs)))
        if not self.is_always_mixed and all(is_plain):
            return
        # Only now, so that a model whose inputs are tokens has no hooks on its layers.
        if not self.has_hooked_layers and not torch.compiler.is_compiling():
            self.has_hooked_layers = True
            _hook_layers(module)
        _running.module, _running.mode = module, _Mixing()
        _running.mode.__enter__()


class _Leave(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if getattr(_running, "module", None) is module:
            _running.module = None
            _running.mode.__exit__(None, None, None)


def _hook_layers(model: nn.Module) -> None:
    for layer in list(model.modules())[1:]:
        if weights := _floats(list(_internals.own_parameters(layer).values())):
            _hook(layer, weights[0].dtype, has_hooked_layers=True)


def _hook(module: nn.Module, dtype: torch.dtype, has_hooked_layers: bool = False) -> None:
    is_layer = type(module).forward.__module__.startswith("torch.nn.modules.")
    if is_layer and (weights := _floats(list(_internals.own_parameters(module).values()))):
        module.register_forward_pre_hook(CastInputs(weights[0].dtype), with_kwargs=True)
    else:
        enter = _Enter(dtype)
        enter.has_hooked_layers = has_hooked_layers
        if not has_hooked_layers:
            wide = (getattr(*place).dtype != dtype for place in exact_buffers(module))
            enter.is_always_mixed = enter.has_hooked_layers = any(wide)
        if enter.is_always_mixed:
            _hook_layers(module)
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(_Leave(dtype), always_call=True)


def exact_buffers(model: nn.Module) -> set[tuple[nn.Module, str]]:
    """The user's own, such as a noise schedule. Libraries' layers expect theirs to be cast."""
    return {
        (module, name)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and not name.endswith("inv_freq")
        if not _is_a_librarys(module, is_root=module is model)
    }


def _is_a_librarys(module: nn.Module, is_root: bool) -> bool:
    """Users add buffers to a model that is only a `Sequential`."""
    package = type(module).forward.__module__.partition(".")[0]
    return package in ("transformers", "peft") or (package == "torch" and not is_root)


def cast_inputs(model: nn.Module, dtype: torch.dtype | None, enabled: bool = True) -> None:
    # A copy of a prepared model comes with the hooks that suited the original.
    if dtype or not enabled:
        for module in model.modules():
            _internals.remove_hooks(module, _Hook)
    if dtype and enabled:
        _hook(model, dtype)
