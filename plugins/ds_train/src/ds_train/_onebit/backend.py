"""Averaging across ranks at one bit for each element, with error feedback."""

from __future__ import annotations

import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_accel import ops
from ds_accel.distributed import ensure_process_group
from ds_accel.tensors import check_disjoint, check_plain, check_writable
from ds_train._onebit.idle import Idle

_SCALE_BYTES = 4
# Messages travel as these, since some backends widen each byte to a float.
_WORD = torch.int32


class CompressedBackend:
    """Collectives on one process group. `bytes_sent` counts what this rank has put on the wire."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        ensure_process_group()
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self.bytes_sent = 0

    def error_buffers(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """A zeroed `worker_error` and `server_error` for tensors like this one."""
        count = tensor.numel()
        worker, server = (
            torch.zeros(length, dtype=torch.float32, device=tensor.device)
            for length in (count, self._chunks(count)[self.rank])
        )
        return worker, server

    @torch.no_grad()
    def compressed_allreduce(
        self, tensor: Tensor, worker_error: Tensor, server_error: Tensor
    ) -> Tensor:
        """Replace `tensor` with an estimate of its mean over the ranks, the same on each.

        What the estimate misses stays in the two error buffers and is added to later calls. A
        non-finite value on any rank makes the result NaN, and never enters a buffer.
        """
        check_plain(tensor, "the tensor")
        own_length = self._chunks(tensor.numel())[self.rank]
        worker_error = _leading(worker_error, tensor.numel(), "worker_error", tensor)
        server_error = _leading(server_error, own_length, "server_error", tensor)
        check_writable(tensor, "the tensor")
        check_disjoint(
            [(tensor, "the tensor"), (worker_error, "worker_error"), (server_error, "server_error")]
        )
        flat = tensor.detach().contiguous().view(-1)
        if len(flat):
            self.average(flat, worker_error, server_error, Idle())
        return tensor if tensor.is_contiguous() else tensor.copy_(flat.view(tensor.shape))

    def average(self, flat: Tensor, worker_error: Tensor, server_error: Tensor, idle: Idle) -> None:
        lengths = self._chunks(len(flat))
        width = (lengths[0] + 7) // 8
        outgoing = _messages(*_compress(flat, worker_error, idle), self.size, width)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming.view(_WORD), outgoing.view(_WORD), group=self.group)
        mean = torch.empty_like(server_error)
        ops.average_signs(incoming[:, :width], _scales(incoming), mean)

        own_idle = idle.within(sum(lengths[: self.rank]), len(mean))
        outgoing = _messages(*_compress(mean, server_error, own_idle), 1, width)
        dist.all_gather(list(incoming.view(_WORD)), outgoing[0].view(_WORD), self.group)
        self.bytes_sent += 2 * (self.size - 1) * outgoing.nbytes
        scales = _scales(incoming)
        for rank, chunk in enumerate(flat.split(lengths)):
            ops.average_signs(incoming[rank : rank + 1, :width], scales[rank : rank + 1], chunk)
        idle.clear(flat)

    def _chunks(self, count: int) -> list[int]:
        """How many elements each rank averages. Chunks start on whole bytes."""
        full = -(-count // (8 * self.size)) * 8
        return [max(0, min(full, count - rank * full)) for rank in range(self.size)]

    def exact_mean(self, flat: Tensor) -> None:
        dist.all_reduce(flat.div_(self.size), group=self.group)  # a sum could overflow
        self.bytes_sent += 2 * (self.size - 1) * flat.nbytes // self.size

    def gather_bytes(self, message: bytes, device: torch.device) -> list[bytes]:
        """Each rank's message. All must be of one length."""
        mine = torch.frombuffer(bytearray(message), dtype=torch.uint8).to(device)
        everyone = mine.new_empty(self.size, len(message))
        dist.all_gather(list(everyone), mine, self.group)
        self.bytes_sent += (self.size - 1) * len(message)
        return list(map(bytes, everyone.tolist()))

    def gather_objects(self, message: object) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, message, self.group)
        self.bytes_sent += (self.size - 1) * max(len(pickle.dumps(each)) for each in everyone)
        return everyone


def _leading(buffer: Tensor, count: int, name: str, tensor: Tensor) -> Tensor:
    if buffer.dtype != torch.float32 or buffer.device != tensor.device:
        raise TypeError(f"{name} must be float32 on {tensor.device}; see error_buffers()")
    if buffer.numel() < count or not buffer.is_contiguous():
        raise ValueError(f"{name} must be {count} contiguous elements; see error_buffers()")
    return buffer.view(-1)[:count]


def _compress(values: Tensor, error: Tensor, idle: Idle) -> tuple[Tensor, Tensor]:
    idle.clear(values, error)
    return ops.compress_signs(values, error, len(values) - idle.total())


def _messages(bits: Tensor, scale: Tensor, count: int, width: int) -> Tensor:
    """`count` rows, each of `width` bytes of signs, padding to a whole word, and the scale."""
    rows = torch.nn.functional.pad(bits, (0, count * width - len(bits))).view(count, width)
    rows = torch.nn.functional.pad(rows, (0, -width % _WORD.itemsize))
    return torch.cat([rows, scale.view(1).view(torch.uint8).expand(count, -1)], dim=1)


def _scales(messages: Tensor) -> Tensor:
    return messages[:, -_SCALE_BYTES:].flatten().clone().view(torch.float32)
