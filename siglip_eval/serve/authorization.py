"""Access control: a bearer token, or without one, loopback clients only."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from siglip_eval.core.errors import InputError
from siglip_eval.serve.limits import RequestError

TOKEN_VARIABLE = "SIGLIP_TOKEN"
# They say nothing of the model or the images, and a probe or a browser's first visit has no token.
_PUBLIC_PATHS = frozenset({"/health", "/", "/search.js", "/search.css"})
_HOST_PATTERN = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_TOKEN_HINT = "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"


def is_loopback(host: str) -> bool:
    """Check whether a host is reachable only from this machine.

    Args:
        host: An IP address or a host name.

    Returns:
        True for a loopback address and for 'localhost'.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(address: str, token: str | None) -> None:
    """Check that the service may listen on an address.

    Args:
        address: The address to bind.
        token: The bearer token, if any.

    Raises:
        InputError: If `address` is not loopback and there is no token, or the token is malformed.
    """
    if token is None and not is_loopback(address):
        raise InputError(
            f"Other machines can reach {address or 'that address'}, so it needs a token: set "
            f"{TOKEN_VARIABLE}, or give --token-file. {_TOKEN_HINT}"
        )
    if token is not None and not re.fullmatch(r"[!-~]{16,512}", token):
        raise InputError(
            f"The token must be 16 to 512 ASCII characters with no space among them. {_TOKEN_HINT}"
        )


def check_access(path: str, headers: Mapping[str, str], token: str | None) -> None:
    """Authorize a request.

    Args:
        path: The request's path.
        headers: Its headers, with lower-case names.
        token: The bearer token, or None to accept only local, same-origin requests.

    Raises:
        RequestError: With status 401 for a wrong token, or 403 for a wrong host or origin.
    """
    if token is None:
        _check_local(path, headers)
    elif path not in _PUBLIC_PATHS:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(credentials.strip().encode(), token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise RequestError(
                401, "unauthorized", "Send the token, as 'Authorization: Bearer TOKEN'."
            )


def _check_local(path: str, headers: Mapping[str, str]) -> None:
    """Reject cross-site requests and DNS rebinding, by which web pages can reach loopback."""
    host = headers.get("host", "").lower()
    parts = _HOST_PATTERN.fullmatch(host)
    if not parts or not is_loopback(parts["ipv6"] or parts["name"]):
        message = "Without a token, the service answers only as localhost. Set one for other names."
        raise RequestError(403, "wrong_host", message)
    follows_link = path == "/" and headers.get("sec-fetch-mode") == "navigate"
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    if headers.get("origin", f"http://{host}") != f"http://{host}" or (
        is_cross_site and not follows_link
    ):
        raise RequestError(403, "wrong_origin", "Pages of other sites may not call this service.")
