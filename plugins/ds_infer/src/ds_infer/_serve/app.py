"""The routes, and running them."""

from __future__ import annotations

import socket
import threading
import time

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ds_infer._engine.engine import Engine
from ds_infer._serve.completions import Endpoint, Service
from ds_infer._serve.guards import Guards, json_response
from ds_infer._serve.metrics import Metrics
from ds_infer._serve.protocol import ApiError, ChatBody, TextBody
from ds_infer._serve.worker import Worker

_DRAIN_SECONDS = 300  # or a client that never reads would keep the server from ending


def make_app(service: Service) -> FastAPI:
    # FastAPI's own pages would have a browser fetch scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": service.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "ds-accel", "max_model_len": service.engine.max_tokens}
    for path, kind in {"/v1/chat/completions": ChatBody, "/v1/completions": TextBody}.items():
        app.router.add_route(path, Endpoint(service, kind), ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.require_name(name)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{request.method} {request.url.path}: {error.detail}"
            )
        if not isinstance(error, ApiError):
            error = ApiError(500, f"the server failed: {type(error).__name__}")
        return json_response(error.body, error.status)

    for failure in (ApiError, HTTPException, Exception):
        app.add_exception_handler(failure, refuse)
    return app


class Server:
    def __init__(
        self, engine: Engine, name: str, api_key: str | None, is_local: bool, max_requests: int
    ) -> None:
        self._worker = Worker(engine)
        app = make_app(Service(engine, name, self._worker, Metrics(engine), max_requests))
        settings = uvicorn.Config(
            Guards(app, api_key, is_local),
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            timeout_keep_alive=75,  # longer than clients keep theirs, so none closes under them
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        self._http = uvicorn.Server(settings)

    def run(self, listener: socket.socket) -> None:
        """The engine keeps this thread. Another would start a second, slower team of OpenMP's."""

        def answer() -> None:
            try:
                self._http.run([listener])
            finally:
                self._worker.stop()

        threading.Thread(target=answer, name="http", daemon=True).start()
        self._worker.work()

    def stop(self, *signal: object) -> None:
        """It finishes the requests that it has, unless it is told twice."""
        self._http.force_exit, self._http.should_exit = self._http.should_exit, True
