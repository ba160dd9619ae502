"""What is checked before any route: who is asking, and from where."""

from __future__ import annotations

import ipaddress
import json
import secrets
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ds_infer._serve.protocol import ApiError


def json_response(body: Any, status: int = 200) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return "@" not in host and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


class Guards:
    """A web page can reach loopback, by its own origin or by a name that it points there."""

    def __init__(self, app: ASGIApp, api_key: str | None, is_local: bool) -> None:
        self._app, self._key, self._is_local = app, api_key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        handler = self._app if refusal is None else json_response(refusal.body, refusal.status)
        await handler(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if self._is_local and not _is_loopback(host):
            return ApiError(403, "the Host header must name localhost or a loopback address")
        if self._is_local and headers.get("origin", f"http://{host}") != f"http://{host}":
            return ApiError(403, "requests from web pages of another origin are refused")
        if self._key is None or scope["path"] == "/health":
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        if scheme.lower() == "bearer" and is_right:
            return None
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
