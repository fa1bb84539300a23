"""`genq gateway`."""

from typing import Annotated

import typer

from genq.cli.options import ModelName, RedisUrl, endpoint_of, setting
from genq.gateway.settings import GatewaySettings
from genq_protocol import GenqError


def gateway(
    redis_url: RedisUrl = None,
    model: ModelName = None,
    extra_model: Annotated[
        list[str] | None, setting("extra_model", "Another model to queue for before it has had a worker. Repeatable.")
    ] = None,
    host: Annotated[str, setting("host", "The address to listen on. Any but loopback needs a key.")] = (
        GatewaySettings.host
    ),
    port: Annotated[int, setting("port", "The port to listen on; 0 takes a free one.", min=0, max=65535)] = (
        GatewaySettings.port
    ),
    api_key: Annotated[
        str | None, setting("api_key", "What callers must send. Prefer the variable: ps shows a flag.")
    ] = None,
    keep_alive: Annotated[
        float, setting("keep_alive", "Seconds between comments on a stream that is waiting.", min=0.01)
    ] = GatewaySettings.keep_alive,
    grace: Annotated[
        float, setting("grace", "Seconds that calls get to finish after SIGTERM or Ctrl-C.", min=0)
    ] = GatewaySettings.grace,
) -> None:
    """Serve OpenAI's chat and completions API, and queue each call as a job."""
    endpoint = endpoint_of(redis_url)
    if api_key and api_key.isspace():
        raise typer.BadParameter("it is blank", param_hint="--api-key")
    try:
        settings = GatewaySettings(
            host=host,
            port=port,
            api_key=api_key and api_key.strip(),  # A key from a file often ends in a line break.
            model=model,
            extra_models=tuple(extra_model or ()),
            keep_alive=keep_alive,
            grace=grace,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--host") from None
    try:
        from genq.gateway.server import serve
    except ModuleNotFoundError as error:
        raise GenqError(
            f"This command needs genq's gateway extra, and {error.name} is not installed. "
            "Install genq again with it: in a checkout, pip install '.[gateway]'"
        ) from None
    serve(endpoint, settings)
