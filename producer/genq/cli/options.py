"""Options that several commands share."""

from typing import Annotated, Any

import typer

from genq.async_client import find_endpoint
from genq_protocol.store import Endpoint


def setting(name: str, description: str, **options: Any) -> Any:
    """An option that is also a GENQ_* variable."""
    return typer.Option(f"--{name.replace('_', '-')}", envvar=f"GENQ_{name.upper()}", help=description, **options)


RedisUrl = Annotated[str | None, setting("redis_url", "redis://, rediss:// or unix://. Default: localhost.")]
ModelName = Annotated[str | None, setting("model", "The name that workers serve the model under.")]


def endpoint_of(redis_url: str | None) -> Endpoint:
    try:
        return find_endpoint(redis_url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--redis-url") from None
