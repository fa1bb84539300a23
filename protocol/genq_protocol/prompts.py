"""The forms that a prompt takes: text, token ids, or a chat."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, Discriminator, Field, Tag, model_validator

from genq_protocol.images import ImageUrl
from genq_protocol.limits import MAX_IMAGES, MAX_MESSAGES, MAX_PROMPT_IDS
from genq_protocol.schema import Input, Name, Text, TokenId
from genq_protocol.tools import EarlierCall

T = TypeVar("T")


class TextPart(Input):
    type: Literal["text"]
    text: Text


class ImagePart(Input):
    type: Literal["image_url"]
    image_url: ImageUrl


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
# Choosing the branch first gives one error for a bad value, not one for each form it might have had.
# A new field with such a union must be listed in errors.py, which keeps the tags out of messages.
_Content = Annotated[
    Annotated[Text, Tag("text")] | Annotated[list[Part], Field(max_length=MAX_MESSAGES), Tag("parts")],
    Discriminator(lambda content: "parts" if isinstance(content, list | tuple) else "text"),
]


class Message(Input):
    role: Name
    content: _Content | None = None
    name: Name | None = None
    reasoning_content: Text | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[EarlierCall] | None = Field(default=None, max_length=MAX_MESSAGES)
    tool_call_id: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_empty_extras(cls, given: object) -> object:
        """OpenAI's SDK dumps a message with fields such as `refusal=None`."""
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if name in cls.model_fields or value not in (None, [])}
        return given

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else [TextPart(type="text", text=self.content or "")]


def as_chat(prompt: object) -> list[Message]:
    """A prompt's messages. Text and ids have none."""
    return prompt if isinstance(prompt, list) and _form(prompt) == "messages" else []


def images_in(messages: Iterable[Message]) -> list[ImageUrl]:
    with_parts = (message.content for message in messages if isinstance(message.content, list))
    return [part.image_url for parts in with_parts for part in parts if isinstance(part, ImagePart)]


def _few_images(messages: list[Message]) -> list[Message]:
    if len(images_in(messages)) > MAX_IMAGES:
        raise ValueError(f"a chat may have up to {MAX_IMAGES} images")
    return messages


def _not_empty(prompt: T) -> T:
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


def _form(prompt: object) -> str:
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict | Message):
        return "messages"
    return "text" if isinstance(prompt, str | bytes) else "ids"


_Ids = Annotated[list[TokenId], Field(max_length=MAX_PROMPT_IDS, fail_fast=True)]
Messages = Annotated[
    list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True), AfterValidator(_few_images)
]
Prompt = Annotated[
    Annotated[Text, Tag("text")] | Annotated[_Ids, Tag("ids")],
    Discriminator(lambda prompt: "text" if _form(prompt) == "text" else "ids"),
    AfterValidator(_not_empty),
]
AnyPrompt = Annotated[
    Annotated[Text, Tag("text")] | Annotated[_Ids, Tag("ids")] | Annotated[Messages, Tag("messages")],
    Discriminator(_form),
]
