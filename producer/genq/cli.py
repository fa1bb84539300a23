"""The `genq` command. The worker's subcommands mount through an entry point, so the client never imports it."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer
from pydantic import ValidationError

from genq.terminal import show
from genq_protocol import GenqError
from genq_protocol.errors import describe


def main() -> None:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They would print local variables, prompts among them.
    )
    app.callback()(_options)
    for command in entry_points(group="genq.commands"):
        app.command(command.name)(command.load())
    try:
        app()
    except ValidationError as error:
        _fail(describe(error), status=2)
    except GenqError as error:
        _fail(str(error), status=1)


def _print_version(asked: bool) -> None:
    if asked:
        show(f"genq {version('genq')}\n", sys.stdout)
        raise typer.Exit


def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A Redis job queue for LLM generation."""


def _fail(message: str, status: int) -> None:
    show(f"genq: {message}\n", sys.stderr)
    sys.exit(status)
