"""Options that several commands share."""

import json
from typing import Annotated, Any

import typer

from genq.async_client import find_endpoint
from genq_protocol.store import Endpoint


def setting(name: str, description: str, **options: Any) -> Any:
    """An option that is also a GENQ_* variable."""
    return typer.Option(flag(name), envvar=variable(name), help=description, **options)


def switch(name: str, description: str, **options: Any) -> Any:
    """A setting that is turned on with --name and off with --no-name."""
    return typer.Option(f"{flag(name)}/{flag(f'no_{name}')}", envvar=variable(name), help=description, **options)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    return f"GENQ_{name.upper()}"


def parse_json(text: str) -> Any:
    """The parser of an option whose value is JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"It is not JSON: {error}") from None


RedisUrl = Annotated[str | None, setting("redis_url", "redis://, rediss:// or unix://. Default: localhost.")]
ModelName = Annotated[str | None, setting("model", "The name that workers serve the model under.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]


def endpoint_of(redis_url: str | None) -> Endpoint:
    try:
        return find_endpoint(redis_url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--redis-url") from None
