"""Turns a prompt of any form into the tokens that the model reads."""

from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple, cast

from genq_engine.core.sequence import Sequence
from genq_engine.frontend.chat.encoding import ChatEncoder
from genq_engine.frontend.chat.template import Chat
from genq_engine.frontend.text.prompts import PromptEncoder
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.vision.encoder import Illustrated
from genq_protocol import JobFailed, Message, Request
from genq_protocol.prompts import AnyPrompt, as_chat, images_in
from genq_protocol.tools import tool_name


class Prompted(NamedTuple):
    sequence: Sequence
    chat_text: str | None = None  # What the template wrote.
    illustrated: Illustrated | None = None


class Prompter:
    def __init__(self, checkpoint: Checkpoint, longest: int) -> None:
        self._checkpoint = checkpoint
        self._encoder = PromptEncoder(checkpoint.tokenizer, longest)
        self._chat_encoder_for = cache(partial(ChatEncoder, checkpoint, encoder=self._encoder))

    def encode(self, prompt: AnyPrompt, request: Request, prompt_time: datetime) -> Prompted:
        """`request` gives the cache scope, and a chat its tools and the template's variables."""
        if isinstance(prompt, str):
            return Prompted(Sequence(self._encoder.encode(prompt), request.cache_scope))
        if messages := as_chat(prompt):
            return self._encode_chat(messages, request, prompt_time)
        return Prompted(Sequence(cast(list[int], prompt).copy(), request.cache_scope))

    def _encode_chat(self, messages: list[Message], request: Request, prompt_time: datetime) -> Prompted:
        checkpoint, tools = self._checkpoint, request.offered_tools
        encoder = self._chat_encoder_for(checkpoint.template.source(tools))
        text, token_ids = encoder.encode(Chat(messages, tools, _template_variables(request)), prompt_time)
        if tools and not (checkpoint.reply_format.calls_tools and any(tool_name(tool) in text for tool in tools)):
            raise JobFailed("unsupported", "This model has no way to call tools that genq knows. Leave out tools.")
        if request.think and not checkpoint.reply_format.thought:
            raise JobFailed("unsupported", "This model does not think before it answers. Leave out think.")
        if not (images := images_in(messages)):
            return Prompted(Sequence(token_ids, request.cache_scope), text)
        if not checkpoint.images:
            raise JobFailed("unsupported", "genq cannot show images to this model. It can to Idefics3 and SmolVLM.")
        placed = checkpoint.images.place(token_ids, [image.data for image in images], request.cache_scope)
        return Prompted(Sequence(placed.token_ids, request.cache_scope, placed.spans), text, placed)


def _template_variables(request: Request) -> dict[str, Any]:
    """A field of the request beats the same name in `chat_template_kwargs`."""
    variables = dict(request.chat_template_kwargs or {})
    if request.wants_thought is not None:  # Many templates have this switch and no levels of effort.
        variables["enable_thinking"] = request.wants_thought
    if request.reasoning_effort:
        variables["reasoning_effort"] = request.reasoning_effort
    return variables
