"""Who may call the server: whoever has its key or, if it has none, any program but another site's web page."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from fastapi import Request

from did_megatron.serving.requests import ApiError

_ADVICE = "Start it with a key in DID_API_KEY, or with --allow-host"


class AccessRules:
    """A server's key, and the names that it answers to when it has none. The checks are FastAPI dependencies."""

    def __init__(self, key: str | None, host: str, is_loopback: bool, trusted: Iterable[str]) -> None:
        self.key = key
        self._is_loopback = is_loopback
        self._trusted = set(map(name_in, trusted))  # their pages may call too
        machine = [host, socket.gethostname(), host if key or is_loopback else socket.getfqdn()]
        self._names = self._trusted.union(map(name_in, machine))

    async def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self.key.encode())):
            raise ApiError(401, "send the server's API key, as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def check_caller(self, request: Request) -> None:
        """Refuses another site's page. `Origin` shows a direct call, and `Host` shows DNS rebinding."""
        if self.key:  # which no such page has
            return
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        if host and not ((name := name_in(host)) and self._answers_to(name)):
            raise ApiError(403, f"this server has no key, so it does not answer to the name {host[:100]}. {_ADVICE}")
        if origin and origin.partition("://")[2].lower() != host.lower() and name_in(origin) not in self._trusted:
            raise ApiError(403, f"this server has no key, so a page of {origin[:100]} may not call it. {_ADVICE}")

    def _answers_to(self, name: str) -> bool:
        """Whether no stranger can own the name."""
        try:
            return bool(ipaddress.ip_address(name))
        except ValueError:
            # Nobody can register the names by which a cluster's nodes and containers call each other.
            is_private = "." not in name or name.endswith((".local", ".internal"))
            return name in self._names or f".{name}".endswith(".localhost") or (is_private and not self._is_loopback)


def name_in(address: str) -> str:
    """The host of a URL or of `HOST:PORT`, or an empty string if it has none."""
    try:
        return (urlsplit(address if "://" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
