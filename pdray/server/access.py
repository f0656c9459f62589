"""Who may call what."""

import ipaddress
from dataclasses import dataclass, field

from pdray.policies.access import Access
from pdray.protocol.settings import Settings


@dataclass(frozen=True)
class Keys:
    """The admin key opens every route. Without one, the API key guards the control routes too."""

    api: str | None = field(default=None, repr=False)
    admin: str | None = field(default=None, repr=False)

    def access(self, host: str) -> Access:
        return Access.of(Settings(model="", host=host, api_key=self.api, admin_key=self.admin))

    def warning(self, host: str) -> str | None:
        if self.api or _is_loopback(host):
            return None
        exposed = "generate" if self.admin else "generate, pause the engine and replace its weights"
        return f"listening on {host!r} without an API key: whoever can reach it can {exposed}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
