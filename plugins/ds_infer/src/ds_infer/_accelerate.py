"""`accelerate`: putting a transformers model on the fused kernels."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import ds_accel
from ds_accel.methods import guard_copies
from ds_accel.tensors import FLOATS, move_in_place
from ds_infer import _internals, _parallel, _positions, _sharding, _state_dicts, _stock
from ds_infer._forward import EvalOnly, ForgetsWeights, FusedForward, FusedHead, TextOnly
from ds_infer._share import Share
from ds_models import families
from ds_models.formats import quantizing, state_dicts
from ds_models.formats.modules import QuantizedLinear, QuantizedModule
from ds_models.stock import has_optional_forward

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
    base, family = _stock.decoder_of(model)
    for name, flag in {"tensor_parallel": tensor_parallel, "capture_graph": capture_graph}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if not isinstance(dtype, torch.dtype | None):
        raise ValueError(f"dtype must be a torch dtype such as torch.bfloat16, not {dtype!r}")
    if group is not None and not tensor_parallel:
        raise ValueError("group= is for tensor_parallel=True")
    share = Share()
    check(model, share, dtype)
    accelerator = ds_accel.get_accelerator()
    check_capture(capture_graph, tensor_parallel)
    if quantize is not None:
        quantizing.check_format(quantize)
        quantizing.check_model(model)
        quantizing.check_weights(model, model)
    layers = getattr(base, family.layers)
    if tensor_parallel:
        _internals.check_generate(model)
        facts = [f"{dtype or base.dtype} with quantize={quantize}", *_parallel.fingerprint(model)]
        share = _parallel.plan(base.config, facts, group)
    if share.size > 1 and any(isinstance(module, QuantizedModule) for module in model.modules()):
        raise ValueError("a quantized model cannot be sharded; give quantize= to accelerate()")
    uses = list(layers.named_parameters(remove_duplicate=False))
    if share.size > 1 and len(list(layers.parameters())) < len(uses):
        raise ValueError("the model's blocks share parameters, so they cannot be sharded")

    def shard(part: nn.Module) -> None:
        if share.size > 1 and part in layers:
            _sharding.shard(part, base.config, family, share)

    for module in filter(has_optional_forward, model.modules()):
        del vars(module)["forward"]
    if quantize is not None:
        quantizing.quantize(model, quantize, accelerator.device(), shard)
    else:
        for layer in layers:
            shard(layer)
    _install(model, share, dtype, capture_graph)
    return model


def check_capture(capture_graph: bool, tensor_parallel: bool) -> None:
    accelerator = ds_accel.get_accelerator()
    if capture_graph and not accelerator.supports_graphs():
        raise ValueError(
            f"capture_graph needs a device with graphs, and {accelerator.name} has none"
        )
    if capture_graph and tensor_parallel:
        raise ValueError("capture_graph is not supported with tensor_parallel")


def place(model: Any, dtype: torch.dtype | None) -> None:
    """On the selected device, in evaluation mode."""
    device, found = ds_accel.get_accelerator().device(), families.decoder_of(model)
    for param in model.parameters():  # on an outside vendor's device, `to` would untie them
        if param.device != device:
            is_cast = param.is_floating_point()
            move_in_place(param, device, dtype if dtype and is_cast else param.dtype)
    if found:
        _positions.restore_frequencies(found[0])
    model.to(device, dtype).eval()


def check(model: Any, share: Share, dtype: torch.dtype | None = None) -> None:
    """Raises TypeError or ValueError for a model that the kernels could not serve."""
    base, family = _stock.decoder_of(model)
    for module in (base, model.base_model):
        if "forward" in vars(module) and not has_optional_forward(module):
            again = isinstance(base.forward, FusedForward)
            raise ValueError(
                f"the model {'is already accelerated' if again else 'has a replaced forward'}"
            )
    accelerator = ds_accel.get_accelerator()
    accelerator.check_model(model)
    FusedForward.check(base, family, share)
    _stock.check_parameters(model)
    _internals.member_tables(base)
    if (dtype := dtype or base.dtype) not in FLOATS or dtype not in accelerator.supported_dtypes():
        raise ValueError(
            f"dtype {dtype!r} is not a float32, bfloat16 or float16 of {accelerator.name}"
        )


def _install(
    model: Any, share: Share, dtype: torch.dtype | None = None, capture_graph: bool = False
) -> None:
    """The model's layers hold this rank's share already."""
    base, _ = _stock.decoder_of(model)
    if not isinstance(model.get_input_embeddings(), QuantizedModule):  # which has these hooks
        state_dicts.guard(model)
    if share.size > 1:
        _state_dicts.guard(model, share)
        vars(model)["save_pretrained"] = vars(base)["save_pretrained"] = _parallel.refuse_saving
        if hasattr(model, "generate"):
            vars(model)[_internals.STOPPING_CRITERIA] = _parallel.CriteriaInStep(model, share)
    vars(base)["forward"] = FusedForward(base, share, capture_graph)
    vars(base)[_internals.APPLY] = ForgetsWeights(base)
    if (wrapper := model.base_model) is not base:
        vars(wrapper)["forward"] = TextOnly(wrapper)
        guard_copies(wrapper)
    place(model, dtype or base.dtype)
    base.forward.prepare()
    for module in (model, base):
        vars(module)["train"] = EvalOnly(module)
        guard_copies(module)
    head: Any = getattr(model, "lm_head", None)
    if type(head) in (nn.Linear, QuantizedLinear) and "forward" not in vars(head):
        vars(head)["forward"] = FusedHead(head, share)
        guard_copies(head)
