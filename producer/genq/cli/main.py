"""Finds and runs a subcommand. Each is an entry point, so the client never imports the worker."""

import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from io import TextIOWrapper
from typing import Annotated

import typer
from pydantic import ValidationError

from genq.cli.exits import Exit, Stop
from genq.cli.terminal import note, show
from genq_protocol import GenqError
from genq_protocol.errors import describe


def main() -> None:
    app = make_app(sys.argv[1:])
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write what the locale has no code for.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_where, **_how: note(f"warning: {message}")
            app()
    except ValidationError as error:
        _fail(describe(error), Exit.USAGE)
    except Stop as stop:
        _fail(str(stop), stop.status)
    except (GenqError, OSError) as error:
        _fail(str(error), Exit.FAILED)


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """Only the command that `arguments` name is imported, which keeps the start short."""
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # They would print local variables, prompts among them.
    )
    app.callback()(_options)
    commands = entry_points(group="genq.commands")
    named = [command for command in commands if command.name in arguments[:1]]
    for command in named or commands:
        app.command(command.name)(command.load())
    return app


def _print_version(asked: bool) -> None:
    if asked:
        show(f"genq {version('genq')}\n", sys.stdout)
        raise typer.Exit


def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A Redis job queue for LLM generation."""


def _fail(message: str, status: Exit) -> None:
    note(message)
    sys.exit(status)
