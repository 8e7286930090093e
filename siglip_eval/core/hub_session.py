"""Timeouts for huggingface_hub's shared HTTP session, most of whose calls accept none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

READ_TIMEOUT = 120
# Users set a huge HF_HUB_ETAG_TIMEOUT to mean "never", and past 24 days `poll` overflows.
_MAX_TIMEOUT = 86_400
_CONNECT_FAILURES = ("connect_tcp.failed", "connect_unix_socket.failed", "start_tls.failed")


@contextmanager
def apply_request_timeouts() -> Iterator[None]:
    """Give `READ_TIMEOUT` seconds to every Hub request that has no timeout of its own.

    The timeout is a request hook on the current session. `set_client_factory` is not used, because
    it would permanently replace an application's own factory, with its proxies and certificates.

    Yields:
        Nothing. The hook is removed on exit.
    """
    from huggingface_hub import get_session

    hooks = get_session().event_hooks["request"]
    hooks.append(_set_timeouts)
    try:
        yield
    finally:
        hooks.remove(_set_timeouts)


def _set_timeouts(request: Any) -> None:
    request.extensions["timeout"] = {
        phase: min(seconds or READ_TIMEOUT, _MAX_TIMEOUT)
        for phase, seconds in request.extensions["timeout"].items()
    }
    request.extensions["trace"] = _convert_connect_error


def _convert_connect_error(event: str, details: dict[str, Any]) -> None:
    """Raise a failed connection as `NetworkError`, the base class of `ConnectError`.

    huggingface_hub retries both. After a `ConnectError` it also replaces the session, and the new
    one would have no timeout hook.
    """
    from huggingface_hub.utils import httpx

    if event.endswith(_CONNECT_FAILURES) and isinstance(error := details["exception"], Exception):
        raise httpx.NetworkError(f"Connection failed: {error}") from error
