"""The arguments that `run` and `submit` share, and the request that they make."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from pydantic import ValidationError

from genq.cli.exits import Exit, Stop
from genq.cli.options import flag, parse_json, setting, switch
from genq.cli.sampling_flags import sampling_parameters
from genq_protocol import Request, Sampling, image_part
from genq_protocol.errors import describe
from genq_protocol.images import ImageUrl
from genq_protocol.limits import MAX_IMAGE_BYTES, MAX_REQUEST_BYTES
from genq_protocol.request import ReasoningEffort


class Question(NamedTuple):
    request: Request
    fallback: Request | None = None  # The prompt as plain text, if nothing that was asked for needs a chat.


def takes_question(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the shared arguments in place of its first parameter, a `Question`."""
    _, *own = signature(command).parameters.values()
    *named, _ = signature(_read_question).parameters.values()
    shared = [*named, *sampling_parameters()]

    @wraps(command)
    def with_question(**given: Any) -> None:
        question = _read_question(**{parameter.name: given.pop(parameter.name) for parameter in shared})
        command(question, **given)

    parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in [*own, *shared]]
    with_question.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_question.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_question


def _read_question(
    prompt: Annotated[str | None, typer.Argument(help="What to ask. With - or none, standard input is read.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--raw", envvar="GENQ_CHAT", help="Answer the prompt, or continue it. Default: answer."),
    ] = None,
    system: Annotated[str | None, setting("system", "A system prompt.")] = None,
    think: Annotated[bool | None, switch("think", "Reason before answering. Default: the model's.")] = None,
    reasoning_effort: Annotated[
        ReasoningEffort | None, setting("reasoning_effort", "How much to reason. Default: the model's.")
    ] = None,
    chat_template_kwargs: Annotated[
        Any | None,
        setting("chat_template_kwargs", "Variables for the chat template.", parser=parse_json, metavar="JSON"),
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="An image file to ask about. May be repeated.")] = None,
    tools: Annotated[
        Any | None, setting("tools", "Tools to offer, as OpenAI lists them.", parser=parse_json, metavar="JSON")
    ] = None,
    timeout: Annotated[float | None, setting("timeout", "Seconds that the job may run for.")] = None,
    **sampling: Any,
) -> Question:
    for_template = {
        "think": think,
        "reasoning_effort": reasoning_effort,
        "chat_template_kwargs": chat_template_kwargs,
        "tools": tools,
    }
    chat_options = {"system": system, "image": image, **for_template}
    needs_chat = [name for name, value in chat_options.items() if value is not None]
    if chat is False and needs_chat:
        raise Stop(Exit.USAGE, f"--raw cannot go with {flag(needs_chat[0])}, given as a flag or a GENQ_* variable.")
    fields = {"sampling": Sampling(**sampling), "timeout": timeout}
    text = _read_prompt(prompt)
    as_text = Request.model_validate({"prompt": text, **fields})
    if chat is False:
        return Question(as_text)
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    content = [*map(_read_image, image), {"type": "text", "text": text}] if image else text
    messages.append({"role": "user", "content": content})
    as_chat = Request.model_validate({"messages": messages, **for_template, **fields})
    return Question(as_chat, None if chat or needs_chat else as_text)


def _read_prompt(argument: str | None) -> str:
    if argument is not None and argument != "-":
        return argument
    if sys.stdin is None or (argument is None and sys.stdin.isatty()):
        raise Stop(Exit.USAGE, "Give a prompt, as an argument or on standard input.")
    data = sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1)
    if len(data) > MAX_REQUEST_BYTES:
        raise Stop(Exit.USAGE, f"Standard input has more than {MAX_REQUEST_BYTES} bytes, the most for a request.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Stop(Exit.USAGE, f"Standard input is not UTF-8 text: see byte {error.start}.") from None


def _read_image(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            part = image_part(file.read(MAX_IMAGE_BYTES + 1))
        ImageUrl.model_validate(part["image_url"])  # Here the error can name the file.
    except (OSError, ValidationError) as error:
        reason = describe(error).removeprefix("url: ") if isinstance(error, ValidationError) else error.strerror
        raise Stop(Exit.USAGE, f"--image {path}: {reason}") from None
    return part
