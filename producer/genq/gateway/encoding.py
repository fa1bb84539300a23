"""Writes JSON in slices, so that a large answer does not stall the loop, or exist whole as Python objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from pydantic_core import to_json

from genq.pacing import SLICE_BYTES, wait_for_next_slice

_ITEMS_AT_ONCE = 64  # A token's scores take up to 2 KB.


@dataclass(frozen=True)
class Encoded:
    """A value that is JSON already."""

    slices: list[bytes]


async def in_slices(fragments: Iterator[bytes]) -> list[bytes]:
    """Joins the fragments into slices, and lets other tasks run after each."""
    slices = []
    current = bytearray()
    for fragment in fragments:
        if len(fragment) >= SLICE_BYTES:  # It is a slice as it is, and a copy would double its memory.
            slices += [bytes(current), fragment]
        else:
            current += fragment
            if len(current) < SLICE_BYTES:
                continue
            slices.append(bytes(current))
        current.clear()
        await wait_for_next_slice()
    return list(filter(None, [*slices, bytes(current)]))


def json_fragments(value: object, only_ascii: bool = False) -> Iterator[bytes]:
    """The JSON of `value`, a little at a time. An iterator in it is written as an array."""
    if isinstance(value, Encoded):
        yield from value.slices
    elif isinstance(value, dict):
        yield b"{"
        for index, (name, item) in enumerate(value.items()):
            yield (b",%b:" if index else b"%b:") % to_json(name, ensure_ascii=only_ascii)
            yield from json_fragments(item, only_ascii)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from json_fragments(item, only_ascii)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        separator = b""
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            yield separator + to_json(items, ensure_ascii=only_ascii)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield to_json(value, ensure_ascii=only_ascii)
