"""Learns the exact text of a model's tool calls, so that a grammar can be written for them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from genq_engine.frontend.replies.probes import ARGUMENTS, NAME, Probes

_JSON_ARGUMENTS = re.compile(r"\s*".join(map(re.escape, re.findall(r'"\w+"|\w+|\S', json.dumps(ARGUMENTS)))))
_KEY_OR_VALUE = re.compile("|".join(str(part) for pair in ARGUMENTS.items() for part in pair))


class KeyValueSyntax(NamedTuple):
    """The texts around arguments that are not written as JSON, but as keys and values."""

    before_string: str  # Between a key and its value.
    after_string: str
    before_other: str  # Between a key and a value that is not a string. Such a value has no closing text.
    before_next_key: str
    without_arguments: str | None  # What follows the name in a call with no arguments. None if unknown.

    def write(self, arguments: dict[str, object]) -> str:
        return self.before_next_key.join(
            key + self.before_string + value + self.after_string
            if isinstance(value, str)
            else key + self.before_other + json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        )


class CallShape(NamedTuple):
    """A call is written as `before_name`, the name, `before_arguments`, the arguments, and `after`."""

    before_name: str
    before_arguments: str
    after: str
    repeats: bool  # Whether one reply can have several calls.
    pairs: KeyValueSyntax | None = None  # None if the arguments are a JSON object.
    opener_tail: str | None = None  # What follows the name in the parser's opener, if the name is in the opener.
    joiner: str | None = None  # From one call's arguments to the next name, if several calls share their markers.

    def write(self, name: str, arguments: str) -> str:
        """`arguments` is JSON, which may be broken."""
        if self.pairs:
            with suppress(ValueError, AttributeError):
                arguments = self.pairs.write(json.loads(arguments))
        return self.before_name + name + self.before_arguments + arguments + self.after


class ReadBack(NamedTuple):
    """A region of calls that the parser could read."""

    text: str
    opener: str
    has_closed: bool  # Whether it closed before the reply ended, so that another call may follow.


def learn_shape(probes: Probes, read_back: Callable[[str], ReadBack | None]) -> CallShape | None:
    """`read_back` gives the first region of calls in a turn."""
    single = read_back(probes.calling_turn(ARGUMENTS))
    if not single or single.text.count(NAME) != 1:
        return None
    before_name, _, rest = single.text.partition(NAME)
    if len(parts := _JSON_ARGUMENTS.split(rest)) == 2:
        shape = CallShape(before_name.lstrip("\n"), parts[0], parts[1], single.has_closed)
    elif learnt := _learn_pairs(rest, read_back(probes.calling_turn({}))):
        before_arguments, pairs, after = learnt
        shape = CallShape(before_name.lstrip("\n"), before_arguments, after, single.has_closed, pairs)
    else:
        return None
    if NAME in single.opener:
        shape = shape._replace(opener_tail=single.opener.partition(NAME)[2])
    double = read_back(probes.calling_turn(ARGUMENTS, ARGUMENTS))
    if double and double.text.count(NAME) == 2:
        joiner = double.text.split(NAME)[1].removeprefix(rest.removesuffix(shape.after))
        shape = shape._replace(repeats=True, joiner=joiner)
    return shape


def _learn_pairs(text: str, empty: ReadBack | None) -> tuple[str, KeyValueSyntax, str] | None:
    """Relies on the probe's arguments being a string and then two numbers."""
    expected = [str(part) for pair in ARGUMENTS.items() for part in pair]
    if _KEY_OR_VALUE.findall(text) != expected:
        return None
    first, before_string, string_to_key, before_other, before_next_key, _, after = _KEY_OR_VALUE.split(text)
    if not string_to_key.endswith(before_next_key):
        return None
    after_string = string_to_key.removesuffix(before_next_key)
    without_arguments = empty.text.partition(NAME)[2] if empty else None
    return first, KeyValueSyntax(before_string, after_string, before_other, before_next_key, without_arguments), after
