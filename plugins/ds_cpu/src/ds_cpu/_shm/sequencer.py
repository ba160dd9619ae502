"""Running a group's collectives one at a time, in the order in which they were called.

On one host, a collective of one exchange runs in the caller's thread, which is fastest. It moves
to a background thread only if it is asynchronous and finds a peer late. All others are queued for
that thread.

Callers take no lock, and the background thread can finish any call that a caller has started. So
a signal handler may use this group, or wait on any other, at any moment.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ds_cpu._shm import arguments, staging
from ds_cpu._shm.calls import REFUSED, Exchange, MismatchError, Plan
from ds_cpu._shm.hosts import Hosts
from ds_cpu._shm.mailbox import DONE, MISMATCH, PATIENCE, STATUS, WAITING, Check, Mailbox, Started
from ds_cpu._shm.waiting import Wait, outlast, patiently
from ds_cpu._shm.work import PendingWork, ShmWork

FORKED = "ds_shm: this process is a fork of the rank that made the group, so it cannot use it"

_PATIENCE_SECONDS = 1.0
_IDLE_SECONDS = 0.5

_Job = tuple[Callable[[Check], None], float | None, PendingWork]

_sequencers: weakref.WeakSet[Sequencer] = weakref.WeakSet()


def all_sequencers() -> list[Sequencer]:
    """Those of destroyed groups too, for as long as they have a thread."""
    return list(_sequencers)


class Sequencer:
    """`hosts` is None where all ranks share `mailbox`."""

    def __init__(self, mailbox: Mailbox, hosts: Hosts | None, timeout: timedelta) -> None:
        self.mailbox, self.hosts, self.timeout = mailbox, hosts, timeout
        self.backlog: set[PendingWork] = set()
        self.failure: str | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._turn = threading.Lock()  # among background threads only
        self._free: set[threading.Thread] = set()  # those that are not running the user's code
        self._working: set[threading.Thread] = set()  # those with a job, or its callbacks, in hand
        self._serving = True
        self._add_thread()
        _sequencers.add(self)

    def submit(
        self, plan: Plan, outputs: Sequence[Tensor], asynchronous: bool, seconds: float | None
    ) -> ShmWork:
        """`seconds` takes the place of the group's timeout."""
        self._check_usable()
        if isinstance(plan, list):
            if len(plan) == 1 and not self.backlog and not self.hosts:
                work = self._run_here(plan[0], outputs, asynchronous, seconds)
                if work is not None:
                    return work
            plan = [staging.pinned(exchange) for exchange in plan]
        work = self._enqueue(functools.partial(self._run_plan, plan), outputs, seconds)
        if not asynchronous:
            work.wait()
        return work

    def planned(self, planning: Callable[..., Plan], *arguments: Any) -> Plan:
        """A call that is refused still takes its turn, or the peers' would pair with the next."""
        try:
            return planning(*arguments)
        except Exception:
            with contextlib.suppress(DistBackendError):
                self.submit([Exchange(REFUSED)], (), asynchronous=True, seconds=None)
            raise

    def see_through(
        self,
        started: Started,
        targets: Sequence[Tensor],
        outputs: Sequence[Tensor],
        asynchronous: bool,
        seconds: float | None,
    ) -> ShmWork:
        """Go on with a call that has started and not succeeded yet."""
        started.pin()
        staged = started.exchange.targets
        if asynchronous:
            if targets is not staged:
                targets = [t if any(t is s for s in staged) else t.detach() for t in targets]
            return self._enqueue(
                functools.partial(self._finish, started, targets), outputs, seconds
            )
        try:
            patiently(self._waiting_for(started, targets, seconds), self.fail)
        except DistBackendError as error:
            self._note(error)
            raise
        return ShmWork(outputs)

    def recover(self, error: BaseException, started: Started, targets: Sequence[Tensor]) -> None:
        """A handler may raise just after a call has begun. The peers still need it finished."""
        has_begun = started.call[STATUS] in (WAITING, DONE)
        if has_begun and self.failure is None:
            outlast(error, self._waiting_for(started, targets, None), self.fail)

    def patience_ns(self, seconds: float | None = None) -> int:
        """How long a blocking call waits in native code, where no signal handler can run."""
        return int(1e9 * min(_PATIENCE_SECONDS, seconds or self.timeout.total_seconds()))

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self.mailbox.leave(reason)

    def disown(self) -> None:
        """In a forked child, which has none of our threads."""
        self.failure, self._serving = FORKED, False
        self._working.clear()
        self.mailbox.disown()

    def is_idle(self) -> bool:
        is_closed = not self._serving and self.failure is not None  # no thread takes its backlog
        return not self._working and (is_closed or not self.backlog)

    def finish_calls(self) -> None:
        if self.failure is None and (self.backlog or self.mailbox.is_busy()):
            # Whoever waits for a collective that fails hears of it.
            with contextlib.suppress(DistBackendError):
                self._enqueue(self.mailbox.drain, (), None).wait()

    def retire(self) -> None:
        """End the background threads once the backlog is done. It does not wait for them."""
        self._serving = False
        self._jobs.put(None)

    def close(self) -> None:
        if not self._serving:
            return
        try:
            self.finish_calls()
        finally:
            self.fail("the group was destroyed")
            self.retire()
            self.mailbox.release()
        for thread in self._free - {threading.current_thread()}:
            thread.join()

    def _run_here(
        self,
        exchange: Exchange,
        outputs: Sequence[Tensor],
        asynchronous: bool,
        seconds: float | None,
    ) -> ShmWork | None:
        started = self.mailbox.prepare(staging.stage(exchange, self.mailbox.size))
        if not asynchronous:
            started.call[PATIENCE] = self.patience_ns(seconds)
        try:
            if (status := self.mailbox.start(started.call)) == DONE:
                staging.write_back(exchange.targets, started.exchange.targets)
                return ShmWork(outputs)
            if status in (WAITING, MISMATCH):
                return self.see_through(started, exchange.targets, outputs, asynchronous, seconds)
        except BaseException as error:
            self.recover(error, started, exchange.targets)
            raise
        return None

    def _finish(self, started: Started, targets: Sequence[Tensor], check: Check) -> None:
        self.mailbox.finish(started, check)
        staging.write_back(targets, started.exchange.targets)

    def _waiting_for(
        self, started: Started, targets: Sequence[Tensor], seconds: float | None
    ) -> Wait:
        watchdog = self._watchdog(seconds, spent=started.call[PATIENCE] / 1e9)

        def wait(give_up: Check) -> None:
            def check() -> None:
                watchdog()
                give_up()

            self._finish(started, targets, check)

        return wait

    def _run_plan(self, plan: Plan, check: Check) -> None:
        for exchange in plan:
            for tensor in (*exchange.sources, *exchange.targets):
                arguments.check_memory(tensor)
            staged = staging.stage(exchange, 1 if self.hosts else self.mailbox.size)
            (self.hosts or self.mailbox).run(staged, check)
            staging.write_back(exchange.targets, staged.targets)

    def _watchdog(self, seconds: float | None, spent: float = 0) -> Check:
        limit = self.timeout.total_seconds() if seconds is None else seconds
        deadline = time.monotonic() + limit - spent

        def check() -> None:
            self._check_usable()
            if self.hosts:
                self.hosts.check_peers()
            if time.monotonic() > deadline:
                late = ", ".join(map(str, self.mailbox.late_ranks()))
                awaited = f"rank {late}" if late else "the other ranks"
                raise DistBackendError(
                    f"ds_shm: timed out after {limit:g} s waiting for {awaited}; "
                    "set a longer timeout if that is too soon"
                )

        return check

    def _check_usable(self) -> None:
        if self.failure is FORKED:
            raise DistBackendError(FORKED)
        if self.failure is not None:
            raise DistBackendError(f"ds_shm: the group can no longer be used: {self.failure}")

    def _note(self, error: BaseException) -> None:
        """After any error but a mismatch, the ranks are out of step for good."""
        if not isinstance(error, MismatchError):
            self.fail(str(error).removeprefix("ds_shm: ") or type(error).__name__)

    # The background threads

    def _enqueue(
        self, run: Callable[[Check], None], outputs: Sequence[Tensor], seconds: float | None
    ) -> PendingWork:
        work = PendingWork(outputs, self.fail)
        self.backlog.add(work)
        self._jobs.put((run, seconds, work))
        if not self._serving:  # closed meanwhile, so there may be no thread left to refuse it
            self._check_usable()
        return work

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="ds_shm", daemon=True)
        thread.start()
        self._free.add(thread)

    def _serve(self) -> None:
        serving = True
        while serving:
            try:
                serving = self._serve_one()
            finally:  # only now have the job's tensors been let go
                self._working.discard(threading.current_thread())

    def _next_job(self) -> _Job | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_IDLE_SECONDS)
            # A call's own thread may be in a signal handler, which waits for a peer that waits
            # for this call. That thread hears of any error when it comes back.
            with contextlib.suppress(DistBackendError):
                self.mailbox.drain(self._check_usable)

    def _serve_one(self) -> bool:
        with self._turn:
            job = self._next_job()
            if job is None:
                self._jobs.put(None)  # for the next thread
                return False
            self._working.add(threading.current_thread())
            run, seconds, work = job
            failure = None
            try:
                self._check_usable()
                with torch.inference_mode():  # the caller's tensors may have been made in it
                    run(self._watchdog(seconds))
            except Exception as error:
                self._note(failure := error)
            del job, run
            self.backlog.discard(work)
            work.complete(failure)
            if not work.signals:
                return True
            # A future's callback may wait for later collectives, so another thread must serve them.
            self._free.discard(threading.current_thread())
            if not self._free:
                self._add_thread()
        work.notify()
        if len(self._free) > 1:
            return False
        self._free.add(threading.current_thread())
        return True
