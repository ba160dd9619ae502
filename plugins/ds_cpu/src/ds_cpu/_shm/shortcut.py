"""The latency path of `inference_all_reduce`.

At 4 KiB the exchange takes half a microsecond, and each question put to a tensor a tenth of one.
So a layout is examined once, and afterwards recognised in a single call.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_cpu import _library
from ds_cpu._shm import calls
from ds_cpu._shm.sequencer import Sequencer
from ds_cpu._shm.transport import Transport

AllReduce = Callable[[Tensor, Any], None]

_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_SIZES = 256
_LAYOUTS_PER_SIZE = 4


def with_shortcut(general: AllReduce, transport: Transport, sequencer: Sequencer) -> AllReduce:
    mailbox = transport.direct
    start = _library.library().ds_shm_start_in_place
    mark_modified = torch._C._increment_version
    lock, backlog = sequencer.lock, sequencer.backlog
    known: dict[int, list[tuple[Callable[[Tensor], bool], Any, Any]]] = {}

    def all_reduce(tensor: Tensor, op: Any) -> None:
        for same_layout, same_op, arguments in known.get(tensor.numel(), ()):
            if op is same_op and same_layout(tensor):
                with lock:
                    arguments[3] = pointer = tensor.data_ptr()
                    # A freed view's address is just its offset, so a high one needs no look.
                    backed = pointer > 2**40 or (pointer and tensor.untyped_storage().nbytes())
                    if mailbox and backed and not backlog and sequencer.failure is None:
                        mark_modified((tensor,))
                        if status := start(arguments):
                            sequencer.advance(mailbox.finish(status, transport.watchdog()), True)
                        return
        general(tensor, op)
        mark_modified((tensor,))
        name = calls.op_name(op)
        if mailbox and _is_plain(tensor) and calls.has_kernel(tensor.dtype, name):
            if len(known) >= _SIZES:
                known.clear()
            guard = _TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            code = calls.code_of(calls.ALL_REDUCE, tensor.dtype, name)
            arguments = (ctypes.c_int64 * 4)(mailbox.handle, code, tensor.numel())
            others = known.get(tensor.numel(), [])[: _LAYOUTS_PER_SIZE - 1]
            known[tensor.numel()] = [(guard.check, op, arguments), *others]

    return all_reduce


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.is_neg()
