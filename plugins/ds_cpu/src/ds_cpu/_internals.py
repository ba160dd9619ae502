"""Every private name of torch that this package uses, each with a fallback or a check."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_accel import DeviceError
from ds_accel.private_api import find, require

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Threads, tensors and products

TORCH_LIBRARY = find("torch._C:__file__")  # without it, kernels warn and use one thread

# An object's C++ address comes after Python's header, for a tensor and for what pybind11 wraps.
_HEADER = object.__basicsize__
_word_at = ctypes.c_void_p.from_address


def handle_offset() -> int | None:
    """Where a tensor points to its C++ object. Without it, optimizers ask each one in Python."""
    if (field := find("torch:Tensor._cdata")) is None:
        return None
    tensor = torch.empty(0, device="cpu")
    offsets = (_HEADER, _HEADER + 8)
    return next(
        (at for at in offsets if _word_at(id(tensor) + at).value == field.__get__(tensor)), None
    )


mkldnn_is_enabled = find("torch._C:_get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled)
mkldnn_linear = find("torch:ops.mkldnn._linear_pointwise.default")  # or torch's product stays

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # or torch's attention stays


def unregister(library: torch.library.Library) -> None:
    """Without this method, torch does it when the last reference goes."""
    getattr(library, "_destroy", lambda: None)()


# Collectives. Where torch cannot say whether something is watching, they take the slower way.

is_profiling = find("torch.autograd:_profiler_enabled", lambda: True)
dispatch_modes = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
compiler_tracks_works = find(
    "torch._C:_distributed_c10d._allow_inflight_collective_as_graph_input", lambda: True
)
increment_version = find("torch._C:_increment_version", torch.autograd.graph.increment_version)

_record_fast = find("torch._C:_profiler._RecordFunctionFast")
_frames = find("torch._C:_dynamo.eval_frame")


def record(name: str, tensors: Sequence[Tensor]) -> AbstractContextManager[Any]:
    event: AbstractContextManager[Any] = (
        _record_fast(name, list(tensors)) if _record_fast else torch.profiler.record_function(name)
    )
    return event


def untraced(function: _Function) -> _Function:
    """Keep torch.compile out. Dynamo compiles each frame that it sees start, even from C++.

    This marks the code itself, since `torch.compiler.disable` costs microseconds at every call.
    """
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)  # type: ignore[no-any-return]
    return function


ALL_GATHER_OPERATOR, REDUCE_SCATTER_OPERATOR = "_allgather_base_", "_reduce_scatter_base_"
_GROUP_METHODS = (  # our group calls or overrides these
    *("_id", "_register_backend", "_set_default_backend", "_set_group_name", "_set_group_desc"),
    *("_allgather_base", "_reduce_scatter_base"),
)
FOR_SHARED_MEMORY = (
    "torch._C:_storage_Use_Count",
    *(f"torch.distributed:ProcessGroup.{name}" for name in _GROUP_METHODS),
    *(
        f"torch:ops.c10d.{op}.default._schema"
        for op in (ALL_GATHER_OPERATOR, REDUCE_SCATTER_OPERATOR)
    ),
)


def check_torch(group: ProcessGroup) -> None:
    for path in FOR_SHARED_MEMORY:
        require(path, "the ds_shm backend (unlike backend='gloo')")
    if _word_at(id(group) + _HEADER).value != group._id():  # type: ignore[attr-defined]
        raise DeviceError(f"ds_shm does not work with this build of torch {torch.__version__}")


def is_shared(work: torch.distributed.Work) -> bool:
    """Whether C++ holds it too. torch's counter for storages reads a base class that both have."""
    return bool(torch._C._storage_Use_Count(_word_at(id(work) + _HEADER).value) > 1)  # type: ignore[arg-type]


def schema_of(operator: Any) -> Any:
    return operator._schema


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)
