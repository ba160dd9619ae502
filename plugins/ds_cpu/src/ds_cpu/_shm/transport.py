"""Collectives on contiguous tensors: through the mailbox, and between hosts through gloo."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

from ds_cpu._shm import calls
from ds_cpu._shm.calls import ALL_GATHER, ALL_REDUCE, BROADCAST, REDUCE_SCATTER, Call, Steps
from ds_cpu._shm.topology import discover

_GLOO_POLL = timedelta(milliseconds=50)
_PROBE_SECONDS = 1.0
_PROBE_TAG = 2**31 - 1


class Transport:
    def __init__(self, store: Any, rank: int, global_ranks: list[int], timeout: timedelta) -> None:
        self.rank, self.size, self._global_ranks = rank, len(global_ranks), global_ranks
        self.timeout = timeout
        # A store can outlive a group. Without a fresh prefix, gloo would dial dead addresses.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{self.size}"
        prefix = f"{attempt}/{store.add(f'generation/{attempt}/{rank}', 1)}"
        self.gloo = _connect(store, f"{prefix}/all", rank, self.size, timeout)
        topology = discover(self.gloo, global_ranks)
        self.hosts, self.mailbox = topology.hosts, topology.mailbox
        self._host = next(i for i, host in enumerate(self.hosts) if rank in host)
        self._local = self.hosts[self._host]
        self.direct = self.mailbox if len(self.hosts) == 1 else None
        self._leaders: Any = None
        if len(self.hosts) == self.size:
            self._leaders = self.gloo
        elif len(self.hosts) > 1 and self._local[0] == rank:
            self._leaders = _connect(store, f"{prefix}/hosts", self._host, len(self.hosts), timeout)

    def agree(self, call: Call) -> Steps:
        """A barrier that raises on every rank unless all are making the same call."""
        call = call.without_data()
        if self.direct:
            yield from self._locally(call)
        elif self.size > 1:
            everyone = torch.empty(self.size, 2, dtype=torch.int64, device="cpu")
            yield from self._gather_across_hosts(everyone, everyone.new_tensor(call))
            for peer, theirs in zip(self._global_ranks, everyone.tolist(), strict=True):
                if Call(*theirs) != call:
                    raise call.mismatch(self._global_ranks[self.rank], peer, Call(*theirs))

    def all_reduce(self, tensor: Tensor, op: str) -> Steps:
        call = Call(calls.code_of(ALL_REDUCE, tensor.dtype, op), tensor.numel())
        if self.direct:
            yield from self._locally(call, tensor, tensor)
        else:
            yield from self.agree(call)
            yield from self._reduce_across_hosts(tensor, op)

    def reduce_scatter(self, output: Tensor, source: Tensor, op: str) -> Steps:
        call = Call(calls.code_of(REDUCE_SCATTER, output.dtype, op), output.numel())
        if self.direct:
            yield from self._locally(call, source, output)
        else:
            yield from self.agree(call)
            whole = source.clone()
            yield from self._reduce_across_hosts(whole, op)
            output.copy_(whole.view(self.size, *output.shape)[self.rank])

    def all_gather(self, output: Tensor, source: Tensor) -> Steps:
        call = Call(calls.code_of(ALL_GATHER, source.dtype), source.nbytes)
        if self.direct:
            yield from self._locally(call, source, output)
        else:
            yield from self.agree(call)
            yield from self._gather_across_hosts(output, source)

    def broadcast(self, tensor: Tensor, root: int) -> Steps:
        call = Call(calls.code_of(BROADCAST, tensor.dtype, root=root), tensor.nbytes)
        if self.direct:
            yield from self._locally(call, tensor, tensor)
            return
        yield from self.agree(call)
        origin = next(i for i, host in enumerate(self.hosts) if root in host)
        if origin == self._host:
            yield from self._spread(tensor, self._local.index(root))
        yield from self._between_hosts(tensor, lambda g: g.broadcast(_bytes(tensor), origin))
        if origin != self._host:
            yield from self._spread(tensor)

    def wait_for_gloo(self, start: Callable[[], Any]) -> Steps:
        yield
        check = self.watchdog()
        try:
            work = start()
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):  # short waits let Ctrl-C through
                    work.wait(_GLOO_POLL)
                if not work.is_completed():
                    check()
            work.wait()
        except DistBackendError:
            raise
        except RuntimeError:
            self._check_connections()  # gloo's own message names no rank
            raise

    def watchdog(self) -> Callable[[], None]:
        """A function to call while waiting. It raises at the timeout, or if a far rank has died."""
        started = probed = time.monotonic()

        def check() -> None:
            nonlocal probed
            now = time.monotonic()
            if not self.direct and now - probed > _PROBE_SECONDS:
                probed = now
                self._check_connections()
            if now - started > self.timeout.total_seconds():
                late = self.mailbox.late_ranks() if self.mailbox else []
                awaited = f"rank {', '.join(map(str, late))}" if late else "gloo"
                raise DistBackendError(
                    f"ds_shm: timed out after {self.timeout.total_seconds():g} s "
                    f"waiting for {awaited}"
                )

        return check

    def _check_connections(self) -> None:
        dead = []
        for peer, name in enumerate(self._global_ranks):
            try:
                if peer != self.rank:  # never answered, but it raises at once on a closed socket
                    self.gloo.recv([torch.empty(1, device="cpu")], peer, _PROBE_TAG)
            except RuntimeError as error:
                if "imeout" not in str(error) and "imed out" not in str(error):
                    dead.append(f"rank {name}")
        if dead:
            raise DistBackendError(f"ds_shm: {', '.join(dead)} died or exited")

    def _locally(
        self, call: Call, source: Tensor | None = None, target: Tensor | None = None
    ) -> Steps:
        if self.mailbox:
            pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (source, target)]
            yield from self.mailbox.run(call, pointers[0], pointers[1], self.watchdog())

    def _between_hosts(self, tensor: Tensor, start: Callable[[Any], Any]) -> Steps:
        if self._leaders is not None and self.size > 1 and tensor.numel():
            yield from self.wait_for_gloo(lambda: start(self._leaders))

    def _spread(self, tensor: Tensor, root: int = 0) -> Steps:
        call = Call(calls.code_of(BROADCAST, tensor.dtype, root=root), tensor.nbytes)
        yield from self._locally(call, tensor, tensor)

    def _reduce_across_hosts(self, tensor: Tensor, op: str) -> Steps:
        wide = tensor.float() if tensor.element_size() == 2 else tensor  # so it is rounded once
        partial = "SUM" if op == "AVG" else op
        call = Call(calls.code_of(ALL_REDUCE, wide.dtype, partial), wide.numel())
        yield from self._locally(call, wide, wide)
        yield from self._between_hosts(
            wide, lambda g: g.allreduce([wide], getattr(ReduceOp, partial))
        )
        yield from self._spread(wide)
        if op == "AVG":
            wide.div_(self.size)
        if wide is not tensor:
            tensor.copy_(wide)

    def _gather_across_hosts(self, output: Tensor, source: Tensor) -> Steps:
        if not source.numel():
            return
        mine = _bytes(source)
        rows = mine.new_empty(len(self.hosts), max(map(len, self.hosts)), len(mine))
        ours = mine.new_zeros(rows.shape[1:])
        ours[0] = mine
        yield from self._locally(Call(calls.code_of(ALL_GATHER), len(mine)), mine, ours)
        rows[self._host] = ours
        yield from self._between_hosts(ours, lambda g: g.allgather([list(rows)], [ours]))
        yield from self._spread(rows)
        by_rank = _bytes(output).view(self.size, -1)
        for host, gathered in zip(self.hosts, rows, strict=True):
            by_rank[host] = gathered[: len(host)]


def _connect(store: Any, prefix: str, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timeout)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
