"""Finds and runs a subcommand. They mount through entry points, so the client never imports the worker."""

import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer
from pydantic import ValidationError

from genq.cli.terminal import show
from genq_protocol import GenqError
from genq_protocol.errors import describe


def main() -> None:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They would print local variables, prompts among them.
    )
    app.callback()(_options)
    commands = entry_points(group="genq.commands")
    # Importing only the one that was asked for keeps the start short.
    for command in [each for each in commands if [each.name] == sys.argv[1:2]] or commands:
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
