"""A flag for each field of `EngineSettings`, for the commands that can load a model."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from genq.cli.options import setting, switch
from genq_protocol.engine_settings import EngineSettings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Command = Callable[..., None]
Model = Annotated[str, setting("model", EngineSettings.model_fields["model"].description or "")]

_PANEL = "Running the model"
_OUTSIDE_PANEL = ("cuda_graphs", "overlap")


def takes_engine_settings(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command the engine's flags in place of its keyword-only parameter `engine`, which gets their values.

    Each command declares its own --model, because their defaults differ.
    """
    left_out = {"model", *without}
    flags = [_parameter(name, field) for name, field in EngineSettings.model_fields.items() if name not in left_out]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_engine_settings(*arguments: Any, **given: Any) -> None:
            engine = {flag.name: given.pop(flag.name, flag.default) for flag in flags}
            command(*arguments, engine=engine, **given)

        parameters: list[Parameter] = []
        for own in signature(command).parameters.values():
            parameters += flags if own.name == "engine" else [own]
        with_engine_settings.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        with_engine_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_engine_settings

    return decorate


def _parameter(name: str, field: FieldInfo) -> Parameter:
    forms = get_args(field.annotation)  # Such as (int, None).
    kind: Any = forms[0] if forms else field.annotation
    if get_origin(kind) is Literal:  # `EngineSettings` checks the choice.
        kind = str
    declare = switch if kind is bool else setting
    panel = None if name in _OUTSIDE_PANEL else _PANEL
    option = declare(name, field.description or "", min=_minimum(field), rich_help_panel=panel)
    annotation: Any = Annotated[kind | None, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def _minimum(field: FieldInfo) -> int | None:
    for limit in field.metadata:
        if hasattr(limit, "ge"):
            return int(limit.ge)
        if hasattr(limit, "gt"):
            return int(limit.gt) + 1
    return None
