"""The scores of tokens. A long prompt's come to millions, so they are kept compactly."""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NotRequired, overload

from pydantic import Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema
from typing_extensions import TypedDict  # pydantic cannot read the one in `typing` before Python 3.12.

from genq_protocol.schema import Output

# A `TopLogprob` as plain values: id, text, raw_bytes, logprob.
TopRow = tuple[int, str, list[int] | None, float]

_Byte = Annotated[int, Field(ge=0, le=255)]


class _Token(Output):
    id: int
    text: str
    raw_bytes: list[_Byte] | None = None  # Only if `text` cannot spell them, because they hold part of a character.

    @property
    def piece(self) -> bytes:
        return token_bytes(self.text, self.raw_bytes)


class TopLogprob(_Token):
    logprob: float


class _TopFields(TypedDict):
    id: int
    text: str
    raw_bytes: NotRequired[list[_Byte] | None]
    logprob: float


class TopLogprobs(Sequence[TopLogprob]):
    """A read-only list that is held as one string of bytes. It makes a `TopLogprob` only when asked for one.

    As objects they would take twenty times the memory, and each pass of the garbage collector would stop the whole
    process to visit them.
    """

    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    @staticmethod
    def of(top: Sequence[TopLogprob]) -> "TopLogprobs":
        if isinstance(top, TopLogprobs):
            return top
        return _pack([(each.id, each.text, each.raw_bytes, each.logprob) for each in top])

    def rows(self) -> list[TopRow]:
        """The quick way to read them all."""
        rows: list[TopRow] = marshal.loads(self.packed)
        return rows

    def __len__(self) -> int:
        return len(self.rows())

    def __iter__(self) -> Iterator[TopLogprob]:
        return map(_from_row, self.rows())

    @overload
    def __getitem__(self, index: int) -> TopLogprob: ...
    @overload
    def __getitem__(self, index: slice) -> list[TopLogprob]: ...
    def __getitem__(self, index: int | slice) -> TopLogprob | list[TopLogprob]:
        if isinstance(index, slice):
            return list(map(_from_row, self.rows()[index]))
        return _from_row(self.rows()[index])

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TopLogprobs):
            return self.rows() == other.rows()
        return list(self) == other

    def __repr__(self) -> str:
        return repr(list(self))

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        """To pydantic it is a list of `TopLogprob`. JSON is read and written without making any."""
        as_fields = handler.generate_schema(list[_TopFields])
        as_objects = handler.generate_schema(list[TopLogprob])
        return core_schema.json_or_python_schema(
            json_schema=core_schema.no_info_after_validator_function(_from_fields, as_fields),
            python_schema=core_schema.no_info_after_validator_function(cls.of, as_objects),
            serialization=core_schema.plain_serializer_function_ser_schema(_to_fields, return_schema=as_fields),
        )


def token_bytes(text: str, raw_bytes: list[int] | None) -> bytes:
    return bytes(raw_bytes or text.encode())


def _pack(rows: list[TopRow]) -> TopLogprobs:
    return TopLogprobs(marshal.dumps(rows))


def _from_fields(top: list[_TopFields]) -> TopLogprobs:
    return _pack([(each["id"], each["text"], each.get("raw_bytes"), each["logprob"]) for each in top])


def _from_row(row: TopRow) -> TopLogprob:
    id, text, raw_bytes, logprob = row
    return TopLogprob(id=id, text=text, raw_bytes=raw_bytes, logprob=logprob)


def _to_fields(top: Sequence[TopLogprob]) -> list[_TopFields]:
    rows = TopLogprobs.of(top).rows()
    return [{"id": id, "text": text, "raw_bytes": raw, "logprob": logprob} for id, text, raw, logprob in rows]


class Logprob(_Token):
    """A token under the model's raw distribution, and the likeliest tokens in its place."""

    logprob: float | None = None  # None for a prompt's first token, which nothing predicts.
    top: Annotated[Sequence[TopLogprob], TopLogprobs]
