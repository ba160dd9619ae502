"""Stepping the engine, beside the event loop. Neither ever waits for the other."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
from collections.abc import Callable
from functools import partial

from ds_infer._engine.engine import Engine
from ds_infer._engine.request import Request, Update

Inbox = asyncio.Queue[Update]


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._outbox: list[tuple[Inbox, Update]] = []

    def submit(self, requests: list[Request], inbox: Inbox) -> None:
        self._loop = asyncio.get_running_loop()
        self._orders.put(partial(self._submit, requests, inbox))

    def cancel(self, request: Request) -> None:
        self._orders.put(partial(self._engine.cancel, request))

    def stop(self) -> None:
        self._orders.put(None)

    def _submit(self, requests: list[Request], inbox: Inbox) -> None:
        for request in requests:
            try:
                self._engine.submit(request, lambda update: self._outbox.append((inbox, update)))
            except Exception as error:
                self._outbox.append((inbox, request.fail(error)))

    def work(self) -> None:
        while True:
            if self._engine.is_idle or not self._orders.empty():
                if (order := self._orders.get()) is None:
                    return
                order()
            else:
                try:
                    self._engine.step()
                except Exception:  # its requests have failed, and the others go on
                    logging.getLogger("ds_infer").exception("a step failed")
            if self._outbox:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(_deliver, self._outbox)
                self._outbox = []


def _deliver(outbox: list[tuple[Inbox, Update]]) -> None:
    for inbox, update in outbox:
        inbox.put_nowait(update)
