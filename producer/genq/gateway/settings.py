"""How a gateway is set up."""

from dataclasses import dataclass, field
from ipaddress import ip_address


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    model: str | None = None
    extra_models: tuple[str, ...] = ()
    keep_alive: float = 10
    grace: float = 25  # Within the 30 s that Kubernetes allows by default.

    def __post_init__(self) -> None:
        if not self.api_key and not is_loopback(self.host):
            raise ValueError("listening beyond loopback needs an API key: set GENQ_API_KEY or --api-key")

    @property
    def models(self) -> set[str]:
        return set(filter(None, [self.model, *self.extra_models]))


def is_loopback(host: str) -> bool:
    """Names are not resolved, because a name's owner could point it at any address."""
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
