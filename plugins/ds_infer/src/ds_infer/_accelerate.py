"""`accelerate`: putting a transformers model on the fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import ds_accel
from ds_accel.methods import guard_copies
from ds_accel.tensors import move_in_place
from ds_infer import _internals, _parallel, _positions, _quantizing, _reading, _state_dicts
from ds_infer._families import family_of
from ds_infer._forward import EvalOnly, ForgetsWeights, FusedForward, FusedHead
from ds_infer._quantized import QuantizedLinear
from ds_infer._share import Share
from ds_infer._stock import DTYPES, check_parameters, has_optional_forward

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(
    model: _Model,
    tensor_parallel: bool = False,
    *,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    capture_graph: bool = False,
    quantize: str | None = None,
) -> _Model:
    """Run a transformers decoder, such as a Llama, on the selected accelerator's fused kernels.

    The model is moved there, put in evaluation mode and changed in place, and is also returned.
    With `tensor_parallel`, the ranks of `group` each keep a part of its heads and MLPs, and must
    all make the same calls. With `capture_graph`, a decoding step is captured once and replayed.
    With `quantize`, which is "int8" or "int4", its matrices are replaced by ones of that size.
    Whatever is not supported raises, and leaves the model as it was.
    """
    accelerate_in_place(model, tensor_parallel, dtype, group, capture_graph, quantize)
    return model


def accelerate_in_place(
    model: Any,
    tensor_parallel: bool,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    capture_graph: bool = False,
    quantize: str | None = None,
    load: Callable[[nn.Module], None] | None = None,
) -> None:
    """`load` gives a module its weights, just before they are sharded and quantized."""
    family = family_of(model)
    base: Any = model.base_model
    for name, flag in {"tensor_parallel": tensor_parallel, "capture_graph": capture_graph}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if not isinstance(dtype, torch.dtype | None):
        raise ValueError(f"dtype must be a torch dtype such as torch.bfloat16, not {dtype!r}")
    if group is not None and not tensor_parallel:
        raise ValueError("group= is for tensor_parallel=True")
    if "forward" in vars(base):
        again = isinstance(base.forward, FusedForward)
        raise ValueError(
            f"the model {'is already accelerated' if again else 'has a replaced forward'}"
        )
    accelerator = ds_accel.get_accelerator()
    accelerator.check_model(model)
    _reading.check(base, family)
    check_parameters(model)
    _internals.tables(base, _internals.MEMBER_TABLES)
    dtype = dtype or base.dtype
    if dtype not in DTYPES or dtype not in accelerator.supported_dtypes():
        raise ValueError(
            f"dtype {dtype!r} is not a float32, bfloat16 or float16 of {accelerator.name}"
        )
    if capture_graph and not accelerator.supports_graphs():
        raise ValueError(
            f"capture_graph needs a device with graphs, and {accelerator.name} has none"
        )
    if capture_graph and tensor_parallel:
        raise ValueError("capture_graph is not supported with tensor_parallel")
    if quantize is not None:
        _quantizing.check(model, quantize)
    if quantize is not None and load is None:
        _quantizing.check_weights(model.named_parameters())
    share = Share.whole(base.config)
    if tensor_parallel:
        _internals.check_generate(model)
        share = _parallel.plan(model, family, f"{dtype} with quantize={quantize}", group)

    for module in filter(has_optional_forward, model.modules()):
        del vars(module)["forward"]
    load, device = load or (lambda module: None), accelerator.device()
    if quantize is not None:
        _quantizing.quantize_embedding_and_head(model, device, load)
    for layer in getattr(base, family.layers):
        load(layer)
        if share.size > 1:
            _parallel.shard(layer, base.config, family, share)
        if quantize is not None:
            _quantizing.quantize_layer(layer, base.config, family, share, quantize, device)
    load(model)
    if quantize is not None:
        _quantizing.finish(model)
    if share.size > 1:
        vars(model)["save_pretrained"] = vars(base)["save_pretrained"] = _parallel.refuse_saving
        if hasattr(model, "generate"):
            vars(model)[_internals.STOPPING_CRITERIA] = _parallel.CriteriaInStep(model, share)
    _state_dicts.guard(model, share)
    _positions.restore_frequencies(base)
    vars(base)["forward"] = FusedForward(base, share, capture_graph)
    vars(base)[_internals.APPLY] = ForgetsWeights(base)
    for param in model.parameters():  # on an outside vendor's device, `to` would untie them
        if param.device != device:
            move_in_place(param, device, dtype if param.is_floating_point() else param.dtype)
    model.to(device, dtype).eval()
    base.forward.prepare()
    for module in (model, base):
        vars(module)["train"] = EvalOnly(module)
        guard_copies(module)
    head: Any = getattr(model, "lm_head", None)
    if type(head) in (nn.Linear, QuantizedLinear) and "forward" not in vars(head):
        vars(head)["forward"] = FusedHead(head, share)
        guard_copies(head)
