"""The process group that torch.distributed drives."""

# torch's stubs list each overload, and our methods take them all.
# mypy: disable-error-code="override"

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ProcessGroup

from ds_cpu import BACKEND, _internals
from ds_cpu._internals import untraced
from ds_cpu._shm import arguments, dispatch, work
from ds_cpu._shm.hosts import Hosts
from ds_cpu._shm.methods import FastMethods
from ds_cpu._shm.plans import Planner
from ds_cpu._shm.sequencer import FORKED, Sequencer, all_sequencers
from ds_cpu._shm.topology import discover

_EXIT_SECONDS = 10.0  # for the callbacks of futures

_groups: weakref.WeakSet[ShmProcessGroup] = weakref.WeakSet()


class ShmProcessGroup(FastMethods):
    """Its collectives arrive through `dispatch`. Send and recv reach gloo by the base class."""

    @untraced
    def __init__(self, store: Any, rank: int, global_ranks: list[int], timeout: timedelta) -> None:
        size = len(global_ranks)
        ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg]
        _internals.check_torch(self)
        dispatch.install(ShmProcessGroup)
        self._store, self._global_ranks = store, global_ranks
        # A store can outlive a group. Without a fresh prefix, gloo would dial dead addresses.
        attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
        prefix = f"{attempt}/{store.add(f'generation/{attempt}/{rank}', 1)}"

        def connector(name: str) -> Callable[[int, int], Any]:
            named = dist.PrefixStore(f"{prefix}/{name}", store)
            return lambda rank, size: dist.ProcessGroupGloo(named, rank, size, timeout)

        gloo = connector("all")(rank, size)
        topology = discover(gloo, global_ranks)
        self._hosts = topology.hosts
        several = len(topology.hosts) > 1
        hosts = Hosts(gloo, topology, global_ranks, connector("hosts")) if several else None
        self._serve_with(Planner(rank, size), Sequencer(topology.mailbox, hosts, timeout))
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, gloo)
        self._set_default_backend(self.BackendType.GLOO)
        weakref.finalize(self, self.sequencer.retire).atexit = False
        _groups.add(self)

    @property
    def hosts(self) -> list[list[int]]:
        """The group's ranks, sorted into sets that share memory."""
        return self._hosts

    @untraced
    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.sequencer.timeout = timeout
        if self.sequencer.hosts and self.sequencer.hosts.leaders is not None:
            self.sequencer.hosts.leaders.set_timeout(timeout)
        super().set_timeout(timeout)

    @untraced
    def shutdown(self) -> None:
        self.sequencer.close()
        work.release_unused()

    @untraced
    def abort(self) -> None:
        self.sequencer.fail("the group was aborted")

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> ProcessGroup | None:
        """A group of `ranks`, which only they need call. Other ranks get None."""
        ranks = sorted(ranks)
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= self.size():
            raise arguments.RefusedError(f"cannot split ranks {ranks} off {self.size()} ranks")
        if opts is not None or any(device.type != "cpu" for device in device_types or ()):
            raise arguments.RefusedError("splits with no options, and only for the CPU")
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self.group_name}:split:{ranks}"
        group = ShmProcessGroup(
            dist.PrefixStore(f"split/{ranks}", self._store),
            ranks.index(self.rank()),
            [self._global_ranks[rank] for rank in ranks],
            timeout or self.sequencer.timeout,
        )
        _internals.name_group(group, name, group_desc or f"{self.group_desc}:split")
        return group

    def merge_remote_group(self, *values: Any, **options: Any) -> NoReturn:
        raise arguments.RefusedError("cannot merge groups; make one with new_group instead")


def _disown_groups() -> None:
    """A forked child, such as a data loader's worker, shares the rank's memory and sockets."""

    def refuse(*values: Any, **options: Any) -> NoReturn:
        raise DistBackendError(FORKED)

    for sequencer in all_sequencers():
        sequencer.disown()
    for group in _groups:
        for name in ("send", "recv", "recv_anysource", "monitored_barrier", "split_group"):
            setattr(group, name, refuse)


def _finish_at_exit() -> None:
    """Peers need our part of what is queued, unless we are leaving because of an error.

    Either way our threads must be out of torch, or Python's shutdown aborts the process.
    """
    for sequencer in all_sequencers():
        if not sequencer.backlog:  # a daemon thread's blocking call does not hold us up
            continue
        if hasattr(sys, "last_value"):
            sequencer.fail("it exited with an error")
        else:
            sequencer.finish_calls()
    deadline = time.monotonic() + _EXIT_SECONDS
    while not all(map(Sequencer.is_idle, all_sequencers())) and time.monotonic() < deadline:
        time.sleep(0.002)


os.register_at_fork(after_in_child=_disown_groups)
atexit.register(_finish_at_exit)
