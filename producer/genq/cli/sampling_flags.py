"""A flag for each field of `Sampling`, made from the model itself."""

from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from genq.cli.options import flag, parse_json, setting, switch
from genq_protocol import Sampling

_PLAIN = (bool, int, float, str, list[int], list[str])
_PANEL = "Sampling"


def sampling_parameters() -> list[Parameter]:
    """Each defaults to None, which leaves the choice to `Sampling` and then to the model."""
    return [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=_option(name, _forms(field.annotation), field.description or ""),
        )
        for name, field in Sampling.model_fields.items()
    ]


def _option(name: str, forms: list[Any], description: str) -> Any:
    kind = next((form for form in forms if form in _PLAIN), None)
    if kind is None:
        return Annotated[
            Any | None, setting(name, description, parser=parse_json, metavar="JSON", rich_help_panel=_PANEL)
        ]
    if get_origin(kind) is list:
        description += " May be repeated."
    if kind == list[str]:  # A variable would be split at its spaces.
        return Annotated[kind | None, typer.Option(flag(name), help=description, rich_help_panel=_PANEL)]
    return Annotated[kind | None, (switch if kind is bool else setting)(name, description, rich_help_panel=_PANEL)]


def _forms(annotation: Any) -> list[Any]:
    """The types that a field takes, without their constraints, which `Sampling` checks."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _forms(arguments[0])
    if origin in (Union, UnionType):
        return [form for argument in arguments if argument is not NoneType for form in _forms(argument)]
    if origin is list:
        return [origin[form] for form in _forms(arguments[0])]
    return [annotation]
