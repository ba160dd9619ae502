"""Answering one request for completions, for as long as its client listens."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ds_accel import DsAccelError
from ds_infer._engine.engine import Engine
from ds_infer._engine.vocabulary import TooLong
from ds_infer._serve.choices import Choice, Delta, chat_choices, text_choices
from ds_infer._serve.guards import json_response
from ds_infer._serve.metrics import Metrics
from ds_infer._serve.protocol import ApiError, Body, ChatBody, TextBody
from ds_infer._serve.responses import ChatCompletion, Completion
from ds_infer._serve.worker import Inbox, Worker

LARGEST_BODY = 8 * 2**20  # bytes
_BODY_SECONDS = 60
_HUNG_UP = 499  # the usual status in logs, which no client receives
_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    engine: Engine
    name: str
    worker: Worker
    metrics: Metrics
    max_requests: int
    requests: int = 0  # that are being prepared or generated, counting each choice

    def require_name(self, name: str) -> None:
        if name != self.name:
            message = f"this server has only the model {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def require_room(self, count: int) -> None:
        if self.requests and self.requests + count > self.max_requests:
            message = f"the queue is full, at {self.max_requests} requests; try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")


class Endpoint:
    """An ASGI application, since a route's function is not told that its client has gone."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = _HUNG_UP
        try:
            data = await _read_body(Request(scope, receive))
            exchange = _Exchange(self._service, self._kind, scope, receive, send)
            tasks = [asyncio.ensure_future(each) for each in (exchange.answer(data), receive())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await tasks[0]
            status = exchange.status
        except ApiError as error:
            status = error.status
            await json_response(error.body, status)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._service.metrics.requests.labels(str(status)).inc()


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {LARGEST_BODY // 2**20} MiB")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > LARGEST_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive in {_BODY_SECONDS} seconds") from None
    return bytes(data)


class _Exchange:
    def __init__(
        self, service: Service, kind: type[Body], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service, self._kind, self._asgi = service, kind, (scope, receive, send)
        self._send, self._start, self._places = send, time.perf_counter(), 0
        self.status = _HUNG_UP

    async def answer(self, data: bytes) -> None:
        service = self._service
        try:
            self._hold(1)
            body, choices = await run_in_threadpool(self._prepare, data)
            self._hold(len(choices))
            kind = ChatCompletion if isinstance(body, ChatBody) else Completion
            response = kind(service.name, service.engine.vocabulary, choices, body.n or 1)
            async with contextlib.aclosing(self._deltas(choices)) as deltas:
                if body.stream:
                    wants_usage = body.stream_options and body.stream_options.include_usage
                    await self._stream(response, deltas, bool(wants_usage))
                    return
                found = [delta async for delta in deltas]
        finally:
            self._hold(0)
        whole = await run_in_threadpool(lambda: json_response(response.whole(found)))
        self.status = 200
        await whole(*self._asgi)

    def _hold(self, places: int) -> None:
        """In the queue."""
        self._service.requests -= self._places
        self._places = 0
        if places:
            self._service.require_room(places)
        self._service.requests += places
        self._places = places

    def _prepare(self, data: bytes) -> tuple[Body, list[Choice]]:
        body, engine = self._kind.parse(data), self._service.engine
        self._service.require_name(body.model)
        try:
            if isinstance(body, ChatBody):
                return body, chat_choices(engine, body)
            assert isinstance(body, TextBody)
            return body, text_choices(engine, body)
        except TooLong as error:
            raise ApiError(400, str(error), code="context_length_exceeded") from None
        except ValueError as error:
            raise ApiError(400, str(error)) from None

    async def _deltas(self, choices: list[Choice]) -> AsyncGenerator[Delta]:
        worker, metrics, inbox = self._service.worker, self._service.metrics, Inbox()
        live = {choice.request: choice for choice in choices}
        worker.submit(list(live), inbox)
        try:
            while live:
                update = await inbox.get()
                if (choice := live.get(update.request)) is None:
                    continue  # it ended here before the engine knew
                if (error := update.request.error) is not None and update.token is None:
                    cause = error if isinstance(error, DsAccelError) else type(error).__name__
                    raise ApiError(500, f"generation failed: {cause}")
                delta = choice.take(update)
                metrics.generated_tokens.inc()
                if choice.tokens == 1:
                    metrics.first_token.observe(time.perf_counter() - self._start)
                    metrics.prompt_tokens.inc(choice.prompt_tokens)
                    metrics.cached_tokens.inc(choice.cached_tokens)
                if delta.finish_reason or choice.has_begun_a_strict_call:
                    worker.cancel(live.pop(update.request).request)
                    if not delta.finish_reason:
                        await run_in_threadpool(choice.force_call)
                        live[choice.request] = choice
                        worker.submit([choice.request], inbox)
                yield delta
        finally:
            for request in live:
                worker.cancel(request)

    async def _stream(
        self, response: Completion, deltas: AsyncGenerator[Delta], wants_usage: bool
    ) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        for opening in response.opening():
            await self._event(opening)
        try:
            async for delta in deltas:
                if chunk := response.chunk(delta):
                    await self._event(chunk)
            if wants_usage:
                await self._event(response.usage_chunk())
            self.status = 200
        except ApiError as error:
            self.status = error.status
            await self._event(error.body)
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _event(self, body: Any) -> None:
        data = f"data: {json.dumps(body)}\n\n".encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": True})
