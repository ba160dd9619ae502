"""Every private name of torch and transformers that this package uses. FSDP's are in `fsdp`.

Each has a public fallback, or is checked before `prepare` or `attach` changes anything.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ds_accel.private_api import find, missing, require

_Function = TypeVar("_Function", bound=Callable[..., Any])
_DDP = "torch.nn.parallel:DistributedDataParallel"
FOR_EVERY_STAGE = (
    "torch._C:_current_graph_task_id",
    "torch._C:_will_engine_execute_node",
    "torch.autograd:Variable._execution_engine.queue_callback",
    *(f"torch.utils._pytree:{name}" for name in ("tree_leaves", "tree_map", "tree_map_only")),
)
# `Replicated` overrides or calls these. Stage 1 also overrides `_verify_same_dense_param_type`,
# without which torch's own check refuses a mix of dtypes.
FOR_STAGES_0_AND_1 = (
    *(f"{_DDP}.{name}" for name in ("_post_forward", "_build_params_for_reducer")),
    *(f"{_DDP}.{name}" for name in ("_assign_modules_buffers", "_sync_module_buffers")),
    f"{_DDP}._build_debug_param_to_name_mapping",
    "torch.distributed:Reducer._reset_state",
)


def check_torch(stage: int) -> None:
    for path in FOR_EVERY_STAGE:
        require(path, "ds_train.prepare")
    for path in FOR_STAGES_0_AND_1 if stage < 2 else ():
        require(path, f"stage {stage}")


# Autograd and DDP

pytree = find("torch.utils._pytree")


def current_backward() -> int:
    """A number for the backward pass that is running, or -1."""
    return int(torch._C._current_graph_task_id())


def will_reach(node: torch.autograd.graph.Node) -> bool:
    return bool(torch._C._will_engine_execute_node(node))


def after_backward(callback: Callable[[], object]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def is_inside_custom_function() -> bool:
    """Only there, and in inference mode, does torch switch off forward-mode gradients."""
    is_enabled = find("torch._C:_is_fwd_grad_enabled", lambda: True)
    return not is_enabled() and not torch.is_inference_mode_enabled()


def compiled_only_inline(function: _Function) -> _Function:
    """After a graph break, torch would compile it by itself, and reuse that for other functions."""
    frames = find("torch._C:_dynamo.eval_frame")
    try:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return cast(_Function, torch.compiler.disable(function))
    return function


def reduced_parameters(ddp: Any) -> list[Tensor]:
    return list(ddp._build_params_for_reducer()[0])


def forget_marks(reducer: Any) -> None:
    reducer._reset_state()


def is_joining(ddp: Any) -> bool:
    if not hasattr(ddp, "_join_config"):
        raise missing(
            "torch.distributed.algorithms.Joinable._join_config", "a step on several ranks"
        )
    return bool(ddp._join_config.enable)


# Tensors


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(list(tensors), 2, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to it. Ask `counts_uses` first."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def counts_uses() -> bool:
    return hasattr(torch._C, "_storage_Use_Count") and hasattr(torch.UntypedStorage, "_cdata")


def is_flattened(param: Tensor) -> bool:
    """By the first FSDP. If the mark goes, the ranks' shards still disagree, which is refused."""
    return "_fsdp_flattened" in vars(param)


# Modules

COMPILED = "_orig_mod"
WRAPPED = (COMPILED, "_checkpoint_wrapped_module")  # what wrappers call the module inside

_PUBLIC_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
NORMS = find("torch.nn.modules.batchnorm:_NormBase", _PUBLIC_NORMS)


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """A value may be None."""
    found = vars(module).get("_parameters")
    return dict(module.named_parameters("", False, False)) if found is None else found


def own_buffers(module: nn.Module) -> Mapping[str, Any]:
    found = vars(module).get("_buffers")
    return dict(module.named_buffers("", False, False)) if found is None else found


def non_persistent(module: nn.Module) -> Collection[str]:
    found = vars(module).get("_non_persistent_buffers_set")
    return own_buffers(module).keys() - module.state_dict().keys() if found is None else found


def remove_hooks(module: Any, kind: type) -> None:
    """A copy of a module has its hooks, but not their handles."""
    tables = {"_forward_pre_hooks": "_with_kwargs", "_forward_hooks": "_always_called"}
    for name, flags in tables.items():
        if not (hasattr(module, name) and hasattr(module, name + flags)):
            raise missing(
                f"torch.nn.Module.{name}{flags * hasattr(module, name)}", "casting inputs"
            )
        for key, hook in list(getattr(module, name).items()):
            if isinstance(hook, kind):
                del getattr(module, name)[key], getattr(module, name + flags)[key]


def own_initializer(module: nn.Module) -> Any:
    """None if it has none, and then `prepare` asks for `init=`."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


# transformers, and the libraries around it

# A trainer that no longer tests its flag is no longer refused a prepared model.
ACCELERATE_FLAG, LIGHTNING_FLAG = "_is_accelerate_prepared", "_automatic_optimization"
NORM_METHODS = CLIP_METHOD, NORM_METHOD = "_clip_grad_norm", "_get_grad_norm"  # `attach` checks


def model_initializer(model: Any) -> Any:
    """How a transformers model initialises each module inside it, or None for any other."""
    if not hasattr(type(model), "from_pretrained"):
        return None
    if hasattr(type(model), "_init_weights"):
        return model._init_weights
    if type(model).__module__.startswith("transformers.") and hasattr(model, "save_pretrained"):
        raise missing("transformers.PreTrainedModel._init_weights", "a meta model without init=")
    return None


def attention_implementation(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def has_loaded_adapter(model: Any) -> bool:
    """By transformers' own `load_adapter` or `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", hasattr(model, "peft_config")))


def accelerate_has_started(state: Any) -> bool:
    """Without this, a late `setup()` shows as the wrong device or world size, which is refused."""
    return bool(getattr(state, "_shared_state", None))
