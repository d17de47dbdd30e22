"""Who may call the server: whoever has its key or, if it has none, any program but another site's web page."""

import hmac
import ipaddress
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from did_megatron.serving.requests import ApiError

_ADVICE = "Start it with a key in DID_API_KEY, or with --allow-host"


@dataclass(frozen=True)
class AccessRules:
    """A server's key, and the names that it answers to when it has none."""

    key: str | None
    trusted: frozenset[str]  # the user vouches for these names, and for the pages that they serve
    own: frozenset[str]  # this machine's
    is_loopback: bool

    @classmethod
    def of(cls, key: str | None, host: str, is_loopback: bool, trusted: Iterable[str]) -> "AccessRules":
        own = {host, socket.gethostname()}
        if not key and not is_loopback:
            own.add(socket.getfqdn())
        return cls(key, frozenset(map(name_in, trusted)), frozenset(map(name_in, own)), is_loopback)

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self.key.encode())
        ):
            raise ApiError(401, "send the server's API key, as `Authorization: Bearer KEY`", code="invalid_api_key")

    def check_caller(self, headers: Mapping[str, str]) -> None:
        """A page can call any address, or point its own name at this one. Its browser tells of both."""
        if self.key:  # which no page has
            return
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._answers_to(name_in(host)):
            raise ApiError(403, f"this server has no key, so it does not answer to the name {host[:100]}. {_ADVICE}")
        if origin and origin.partition("://")[2].lower() != host.lower() and name_in(origin) not in self.trusted:
            raise ApiError(403, f"this server has no key, so a page of {origin[:100]} may not call it. {_ADVICE}")

    def _answers_to(self, name: str) -> bool:
        """Whether no stranger can own that name."""
        if name in self.trusted or name in self.own or f".{name}".endswith(".localhost"):
            return bool(name)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            # Nobody can register the names by which a cluster's nodes and containers call each other.
            is_private = "." not in name or name.endswith((".local", ".internal"))
            return bool(name) and is_private and not self.is_loopback
        return True


def name_in(address: str) -> str:
    """The host of a URL or of `HOST:PORT`, or nothing if it has none."""
    try:
        return (urlsplit(address if "://" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
