"""Exchanges over several hosts: through the mailbox inside each, and through gloo between them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp

from ds_cpu._shm import calls
from ds_cpu._shm.calls import Exchange, Terms
from ds_cpu._shm.mailbox import Check
from ds_cpu._shm.topology import Topology

_GLOO_POLL = timedelta(milliseconds=50)
_PROBE_SECONDS = 1.0
_PROBE_TAG = 2**31 - 1
_BLAME_SECONDS = 2.0


class Hosts:
    """`connect(rank, size)` makes the gloo group that joins the first rank of each host."""

    def __init__(
        self,
        gloo: Any,
        topology: Topology,
        global_ranks: list[int],
        connect: Callable[[int, int], Any],
    ) -> None:
        self._gloo, self._global_ranks = gloo, global_ranks
        self._rank, self._size = gloo.rank(), gloo.size()
        self._hosts, self._mailbox = topology.hosts, topology.mailbox
        self._host = self._host_of(self._rank)
        self._local = self._hosts[self._host]
        self._probed = time.monotonic()
        self.leaders: Any = None
        if len(self._hosts) == self._size:
            self.leaders = gloo
        elif self._local[0] == self._rank:
            self.leaders = connect(self._host, len(self._hosts))

    def run(self, staged: Exchange, check: Check) -> None:
        """Each side of `staged` is at most one tensor."""
        terms = staged.terms
        self._probed = time.monotonic()
        self._agree(staged, check)
        if terms.kind >= calls.BARRIER or (not terms.length and terms.kind != calls.ALL_TO_ALL):
            return
        source, target = (_bytes(side) for side in (staged.sources, staged.targets))
        if terms.kind <= calls.REDUCE_SCATTER:
            self._reduce(staged, source, target, check)
        elif terms.kind == calls.ALL_GATHER:
            self._all_gather(target, source, check)
        elif terms.kind == calls.BROADCAST:
            self._broadcast(source if terms.root == self._rank else target, terms.root, check)
        else:
            self._all_to_all(staged, source, target, check)

    def check_peers(self) -> None:
        """Raises if a rank on another host has died. It looks about once a second."""
        if time.monotonic() - self._probed > _PROBE_SECONDS:
            self._probed = time.monotonic()
            self._check_connections()

    def _agree(self, staged: Exchange, check: Check) -> None:
        """Raises on every rank unless all make the same call. gloo would abort, or hang."""
        ours, balance = staged.terms, 0
        if ours.kind == calls.ALL_TO_ALL:
            ours = ours._replace(length=0)
            for peer, (sent, received) in enumerate(zip(*self._sizes(staged), strict=True)):
                balance ^= hash((self._rank, peer, sent)) ^ hash((peer, self._rank, received))
        everyone = torch.empty(self._size, 4, dtype=torch.int64, device="cpu")
        mine = everyone.new_tensor([*ours, balance])
        self._all_gather(_bytes([everyone]), _bytes([mine]), check)
        balance = 0
        for peer, (*theirs, share) in zip(self._global_ranks, everyone.tolist(), strict=True):
            if Terms(*theirs) != ours:
                raise ours.mismatch(self._global_ranks[self._rank], peer, Terms(*theirs))
            balance ^= share
        if balance:
            raise ours.imbalance()

    def _reduce(self, staged: Exchange, source: Tensor, target: Tensor, check: Check) -> None:
        terms, real = staged.terms, staged.sources[0].dtype.to_real()
        values = source.view(real)
        # 16-bit values are widened, so that they are rounded once.
        wide = values.to(
            torch.float32 if real.itemsize == 2 else real, copy=terms.kind != calls.ALL_REDUCE
        )
        op = "SUM" if terms.op == "AVG" else terms.op
        if real == torch.bool and op == "SUM":
            op = "BOR"  # gloo would add up the bytes
        both = [wide]
        local = Terms.of(calls.ALL_REDUCE, wide.dtype, wide.nbytes, op)
        self._mailbox.run(Exchange(local, both, both), check)
        self._between_hosts(lambda gloo: gloo.allreduce(both, getattr(ReduceOp, op)), check)
        self._spread(wide, 0, check)
        result = target.view(real)
        if terms.kind == calls.REDUCE_SCATTER:
            before = sum((staged.sent or [terms.length] * self._size)[: self._rank])
            wide = wide[before // real.itemsize :]
        wide = wide[: len(result)]
        if terms.op == "AVG":
            wide.div_(self._size)
        result.copy_(wide)

    def _all_gather(self, target: Tensor, source: Tensor, check: Check) -> None:
        rows = source.new_empty(len(self._hosts), max(map(len, self._hosts)), len(source))
        ours = source.new_zeros(rows.shape[1:])
        local = Terms.of(calls.ALL_GATHER, torch.uint8, len(source))
        self._mailbox.run(Exchange(local, [source], [ours]), check)
        self._between_hosts(lambda gloo: gloo.allgather([list(rows)], [ours]), check)
        self._spread(rows, 0, check)
        by_rank = target.view(self._size, -1)
        for host, gathered in zip(self._hosts, rows, strict=True):
            by_rank[host] = gathered[: len(host)]

    def _broadcast(self, tensor: Tensor, root: int, check: Check) -> None:
        origin = self._host_of(root)
        if origin == self._host:
            self._spread(tensor, self._local.index(root), check)
        self._between_hosts(lambda gloo: gloo.broadcast(tensor, origin), check)
        if origin != self._host:
            self._spread(tensor, 0, check)

    def _all_to_all(self, staged: Exchange, source: Tensor, target: Tensor, check: Check) -> None:
        """Gather and scatter too, as all-to-alls in which most pieces are empty."""
        sent, received = self._sizes(staged)
        if -len(source) < source.data_ptr() - target.data_ptr() < len(target):
            source = source.clone()
        self._wait(lambda: self._gloo.alltoall_base(target, source, received, sent), check)

    def _sizes(self, staged: Exchange) -> tuple[list[int], list[int]]:
        """The bytes that we send to each rank, and that we receive from each."""
        if staged.sent is not None and staged.received is not None:
            return list(staged.sent), list(staged.received)
        length, root = staged.terms.length, staged.terms.root
        with_root = [length * (peer == root) for peer in range(self._size)]
        as_root = [length * (self._rank == root)] * self._size
        return (with_root, as_root) if staged.terms.kind == calls.GATHER else (as_root, with_root)

    def _spread(self, tensor: Tensor, root: int, check: Check) -> None:
        """Broadcast inside this host, from the rank at index `root`."""
        terms = Terms.of(calls.BROADCAST, torch.uint8, tensor.nbytes, root=root)
        sides = ([tensor], []) if self._local[root] == self._rank else ([], [tensor])
        self._mailbox.run(Exchange(terms, *sides), check)

    def _between_hosts(self, start: Callable[[Any], Any], check: Check) -> None:
        if self.leaders is not None:
            self._wait(lambda: start(self.leaders), check)

    def _wait(self, start: Callable[[], Any], check: Check) -> None:
        try:
            work = start()
            while not work.is_completed():
                with contextlib.suppress(RuntimeError):
                    work.wait(_GLOO_POLL)
                if not work.is_completed():
                    check()
            work.wait()
        except DistBackendError:
            raise
        except RuntimeError as error:
            # gloo's message names no rank. A dead rank's sockets close one by one, so the one
            # that we probe may still look open just after another has failed.
            deadline = time.monotonic() + (0 if _is_timeout(error) else _BLAME_SECONDS)
            self._check_connections()
            while time.monotonic() < deadline:
                time.sleep(0.02)
                self._check_connections()
            check()
            raise DistBackendError(f"ds_shm: gloo failed between hosts: {error}") from error

    def _check_connections(self) -> None:
        dead = []
        for peer, name in enumerate(self._global_ranks):
            try:
                if peer != self._rank:  # never answered, but it raises at once on a closed socket
                    self._gloo.recv([torch.empty(1, device="cpu")], peer, _PROBE_TAG)
            except RuntimeError as error:
                if not _is_timeout(error):
                    dead.append(f"rank {name}")
        if dead:
            raise DistBackendError(f"ds_shm: {', '.join(dead)} died or exited")

    def _host_of(self, rank: int) -> int:
        return next(index for index, host in enumerate(self._hosts) if rank in host)


def _is_timeout(error: RuntimeError) -> bool:
    return "imeout" in str(error) or "imed out" in str(error)


def _bytes(side: Any) -> Tensor:
    if not side or not side[0].numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    tensor: Tensor = side[0].data
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
