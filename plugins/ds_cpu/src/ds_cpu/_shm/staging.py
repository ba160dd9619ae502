"""Fitting the caller's tensors, of any layout, to a transport that takes contiguous memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_cpu._shm.calls import Steps
from ds_cpu._shm.transport import Transport


def check(tensors: Sequence[Tensor], written: bool) -> None:
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ValueError(f"ds_shm takes CPU tensors, not one on {tensor.device}")
        if tensor.layout != torch.strided:
            raise ValueError(f"ds_shm takes dense tensors here, not {tensor.layout}")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise ValueError(f"ds_shm takes plain tensors, not a {type(tensor).__name__}")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("ds_shm was given a tensor whose memory has been freed")
        expanded = not tensor.is_contiguous() and any(
            stride == 0 and size > 1
            for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        )
        if written and expanded:
            raise ValueError("ds_shm cannot write to an expanded tensor; clone it first")


def check_parts(whole: Sequence[Tensor], part: Tensor, size: int) -> None:
    """`whole` must hold `size` pieces like `part`: in one tensor, or in one tensor each."""
    wanted = [part.numel() * size] if len(whole) == 1 else [part.numel()] * size
    if [t.numel() for t in whole] != wanted or any(t.dtype != part.dtype for t in whole):
        found = ", ".join(f"{tensor.numel()} of {tensor.dtype}" for tensor in whole)
        raise ValueError(f"ds_shm needs {size} x {part.numel()} of {part.dtype}, not {found}")


def all_reduce(transport: Transport, tensor: Tensor, op: str) -> Steps:
    plain = _plain(tensor)
    yield from transport.all_reduce(plain, op)
    _write_back(tensor, plain)


def broadcast(transport: Transport, tensor: Tensor, root: int) -> Steps:
    plain = _plain(tensor)
    yield from transport.broadcast(plain, root)
    if root != transport.rank:
        _write_back(tensor, plain)


def all_gather(transport: Transport, outputs: Sequence[Tensor], source: Tensor) -> Steps:
    whole = (
        _plain(outputs[0]) if len(outputs) == 1 else source.new_empty(len(outputs), source.numel())
    )
    yield from transport.all_gather(whole, _apart(_plain(source), whole, transport.rank))
    if len(outputs) == 1:
        _write_back(outputs[0], whole)
    else:
        for output, row in zip(outputs, whole, strict=True):
            _write_back(output, row.view(output.shape))


def reduce_scatter(
    transport: Transport, output: Tensor, sources: Sequence[Tensor], op: str
) -> Steps:
    whole = _plain(sources[0] if len(sources) == 1 else torch.cat([s.flatten() for s in sources]))
    plain = _apart(_plain(output), whole, transport.rank)
    yield from transport.reduce_scatter(plain, whole, op)
    _write_back(output, plain)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _apart(part: Tensor, whole: Tensor, rank: int) -> Tensor:
    """`part` itself if it is clear of `whole` or is just this rank's piece of it; else a copy."""
    offset = part.data_ptr() - whole.data_ptr()
    return (
        part.clone()
        if -part.nbytes < offset < whole.nbytes and offset != rank * part.nbytes
        else part
    )


def _write_back(tensor: Tensor, plain: Tensor) -> None:
    # Like torch's own backends, this leaves the version counter alone; DDP and FSDP rely on that.
    if plain is not tensor:
        tensor.data.copy_(plain)
