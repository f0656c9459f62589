"""Who may call what."""

import hmac
import ipaddress
from dataclasses import dataclass, field

from fastapi import HTTPException, Request


@dataclass(frozen=True)
class Keys:
    """The admin key opens every route. Without one, the API key guards the control routes too."""

    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    async def guard_generation(self, request: Request) -> None:
        if self.api:
            _require(request, self.api, self.admin)

    async def guard_control(self, request: Request) -> None:
        if self.admin or self.api:
            _require(request, self.admin or self.api)

    def warning(self, host: str) -> str | None:
        if self.api or _is_loopback(host):
            return None
        exposed = "generate" if self.admin else "generate, pause the engine and replace its weights"
        return f"listening on {host!r} without an API key: whoever can reach it can {exposed}"


def _require(request: Request, *keys: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in keys if key]
    if scheme.lower() != "bearer" or not any(matches):
        raise HTTPException(401, "this route needs its key in the header 'Authorization: Bearer KEY'")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
