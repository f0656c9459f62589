"""Who may call what over HTTP."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from pdray.protocol.episodes import KEY_PREFIX, key_digest
from pdray.protocol.errors import quote
from pdray.protocol.settings import Settings

ACCESS_KEY = "access"  # in the engine's directory


class Denial(NamedTuple):
    status: int
    message: str


class Access(Struct, frozen=True):
    """The rules of one listening address. They hold the keys' digests, so that only the launcher sees a key."""

    host: str = "127.0.0.1"
    api_key: bytes | None = None
    admin_key: bytes | None = None
    trusted_network: bool = False
    allowed_hosts: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: Settings) -> "Access":
        api_key, admin_key = (key_digest(key) if key else None for key in (settings.api_key, settings.admin_key))
        names = frozenset(_host_name(name.strip()) for name in (settings.allowed_hosts or "").split(",") if name)
        return cls(settings.host, api_key, admin_key, settings.trusted_network, names)

    @property
    def is_exposed(self) -> bool:
        return not (self.trusted_network or is_loopback(self.host))

    def why_unsafe(self) -> str | None:
        if self.api_key or not self.is_exposed:
            return None
        return (
            f"host {quote(self.host)} is beyond loopback and the engine has no API key, so anyone who can reach it "
            "could use it. Launch with PDRAY_API_KEY set, and PDRAY_ADMIN_KEY for pauses and updates; or, if you "
            "trust everyone on that network, with trusted_network (--trusted-network)"
        )

    def check_origin(self, headers: Mapping[str, str]) -> Denial | None:
        """Any web page can make its visitor's browser call a local port. Only a key would stop it otherwise."""
        if self.api_key:
            return None
        host = headers.get("host", "")
        if host and not self._is_own_name(_host_name(host)):
            return _foreign(f"the Host {quote(host)}")
        if page := headers.get("origin") or headers.get("referer"):
            site = page.partition("://")[2].partition("/")[0]
            is_own = site and (site.lower() == host.lower() or _host_name(site) in self.allowed_hosts)
            return None if is_own else _foreign(f"a web page at {quote(page)}")
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return _foreign("another site's web page")
        return None

    def check_generation(self, headers: Mapping[str, str]) -> Denial | None:
        if bearer_key(headers).startswith(KEY_PREFIX):  # even where no key is needed, lest an agent stray unrecorded
            return Denial(403, "an episode's key opens only the routes under that episode's base URL")
        return _check_key(headers, "API", self.api_key, self.admin_key) if self.api_key else None

    def check_control(self, headers: Mapping[str, str]) -> Denial | None:
        if self.admin_key:
            return _check_key(headers, "admin", self.admin_key)
        if self.is_exposed:
            return self.check_generation(headers) or Denial(
                403, "beyond loopback this route needs the admin key; launch the engine with PDRAY_ADMIN_KEY set"
            )
        # Over plain HTTP to another machine, a page can hide every sign of itself from a GET.
        is_browser = headers.get("user-agent", "").startswith("Mozilla/")
        if is_browser and not (self.api_key or "origin" in headers or "sec-fetch-site" in headers):
            return _foreign("a browser that does not say which page sent it")
        return self.check_generation(headers)

    def _is_own_name(self, name: str) -> bool:
        """A page can point its own domain at this address. It cannot own an address, or a name without a dot."""
        if is_loopback(name) or name in (*self.allowed_hosts, self.host.lower(), socket.gethostname().lower()):
            return True
        return not is_loopback(self.host) and bool(name) and ("." not in name or _address(name) is not None)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(site: str) -> str:
    """Without its port, in lower case. Empty if it is malformed."""
    try:
        return "" if "@" in site else urlsplit(f"//{site}").hostname or ""
    except ValueError:
        return ""


def _foreign(caller: str) -> Denial:
    advice = "add its name to the setting allowed_hosts, or launch with an API key"
    return Denial(403, f"an engine with no API key refuses {caller}; if that is yours, {advice}")


def bearer_key(headers: Mapping[str, str]) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def _check_key(headers: Mapping[str, str], kind: str, *digests: bytes | None) -> Denial | None:
    if any(hmac.compare_digest(key_digest(bearer_key(headers)), digest) for digest in digests if digest):
        return None
    return Denial(401, f"this route needs the {kind} key in the header 'Authorization: Bearer KEY'")
