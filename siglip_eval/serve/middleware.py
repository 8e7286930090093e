"""ASGI middleware for access control, body limits and request metrics."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from siglip_eval.serve.authorization import check_access
from siglip_eval.serve.limits import (
    MAX_BUFFERED_BODIES,
    Limits,
    RequestError,
    create_overload_error,
)
from siglip_eval.serve.metrics import Metrics

BODY_SCOPE_KEY = "siglip.body"
_CLIENT_CLOSED_REQUEST = 499
_LINGER_SECONDS = 2
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    # uvicorn drops the connection after an exception, and the client must not reuse it.
    500: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    """Serialize a JSON response.

    Args:
        content: The body.
        status: The HTTP status.
        headers: Additional headers.

    Returns:
        The response.
    """
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: RequestError) -> Response:
    """Format an error as OpenAI's API does, so that its clients show the message.

    Args:
        error: The error.

    Returns:
        The response.
    """
    error_type = "invalid_request_error" if error.status < 500 else "server_error"
    details = {"message": str(error), "type": error_type, "param": None, "code": error.code}
    return json_response({"error": details}, error.status, _HEADERS_BY_STATUS.get(error.status))


class RequestGuardMiddleware:
    """Authorizes a request, buffers its body under `BODY_SCOPE_KEY`, and cancels on disconnect.

    Args:
        app: The wrapped application.
        limits: The body size limit and the client timeout.
        token: The bearer token, or None to accept only local clients.
        metrics: Records each request.
        routes: The paths that may appear as metric labels.
    """

    def __init__(
        self,
        app: ASGIApp,
        limits: Limits,
        token: str | None,
        metrics: Metrics,
        routes: Collection[str],
    ) -> None:
        self._app, self._limits, self._token = app, limits, token
        self._metrics, self._routes = metrics, routes
        self._buffered_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection.

        Args:
            scope: The connection's scope.
            receive: Receives ASGI messages.
            send: Sends ASGI messages.
        """
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), _CLIENT_CLOSED_REQUEST

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        try:
            check_access(scope["path"], headers, self._token)
            with self._track_buffer() as chunks:
                if await self._read_body(headers, receive, chunks):
                    chunks[:] = [b"".join(chunks)]
                    await self._call_app(
                        {**scope, BODY_SCOPE_KEY: chunks[0]}, receive, send_and_record_status
                    )
        except RequestError as error:
            await _send_error(error, headers, receive, send_and_record_status)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.count_request(route, status, time.perf_counter() - started)
        return None

    @contextmanager
    def _track_buffer(self) -> Iterator[list[bytes]]:
        chunks: list[bytes] = []
        try:
            yield chunks
        finally:
            self._buffered_bytes -= sum(map(len, chunks))
            chunks.clear()

    async def _read_body(
        self, headers: dict[str, str], receive: Receive, chunks: list[bytes]
    ) -> bool:
        """Buffer the body; return False on disconnect. A chunked body is counted as it arrives."""
        limit, size, more_body = self._limits.body_bytes, 0, True
        declared = int(headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                while more_body and max(declared, size) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    more_body = message.get("more_body", False)
                    if chunk := message.get("body", b""):
                        chunks.append(chunk)
                        size += len(chunk)
                        self._buffered_bytes += len(chunk)
                        if self._buffered_bytes > MAX_BUFFERED_BODIES * limit and size <= limit:
                            raise create_overload_error("buffered bytes")
        except TimeoutError:
            cause = f"The body did not arrive within {self._limits.client_seconds:g} seconds."
            raise RequestError(408, "too_slow", cause) from None
        if max(declared, size) > limit:
            cause = f"The body is over the limit of {limit:,} bytes. Send fewer or smaller images."
            raise RequestError(413, "body_too_large", cause)
        return True

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect(timeout: asyncio.Timeout) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            timeout.reschedule(0)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                watcher = asyncio.create_task(cancel_on_disconnect(timeout))
                try:
                    await self._app(scope, receive, send)
                finally:
                    watcher.cancel()


async def _send_error(
    error: RequestError, headers: dict[str, str], receive: Receive, send: Send
) -> None:
    """Send the error, then drain the body: closing early would reset the client's connection."""
    response = error_response(error)
    await send(
        {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    if headers.get("connection", "").lower() == "close":
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
    await send({"type": "http.response.body"})
