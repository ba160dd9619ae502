"""Giving host memory the device's name, and taking it away again."""

import weakref

import torch
from torch import Tensor

_HOST = torch.device("cpu")
_HOST_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_borrow = torch._C._construct_storage_from_data_pointer


def on_metadata(operator: torch._ops.OpOverload, *args: object, **kwargs: object) -> Tensor:
    """Runs the host's kernel on device tensors, for operators that read no values."""
    return operator.redispatch(_HOST_KEYS, *args, **kwargs)


def to_device(host: Tensor) -> Tensor:
    """A device tensor that shares the host tensor's memory."""
    if host.dtype in (torch.float64, torch.complex128):
        raise RuntimeError("Acme has no float64")
    memory = host.untyped_storage()
    storage = _borrow(memory.data_ptr(), torch.device("acme", 0), memory.nbytes())
    weakref.finalize(storage, id, memory).atexit = False  # keeps the memory for as long as needed
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return on_metadata(torch.ops.aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def to_host(tensor: Tensor) -> Tensor:
    """A host tensor that shares the device tensor's memory, while that lives."""
    memory = tensor.untyped_storage()
    storage = _borrow(memory.data_ptr(), _HOST, memory.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
