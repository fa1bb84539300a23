"""Turns a request's prompt, in any of its forms, into token ids."""

from collections.abc import Iterable
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple, cast

from genq_engine.frontend.chat.encoding import ChatEncoder
from genq_engine.frontend.chat.template import Chat
from genq_engine.frontend.metadata import ModelMetadata
from genq_engine.frontend.text.encoder import PromptEncoder
from genq_engine.sampling.defaults import guidance_scale
from genq_protocol import JobFailed, Message, Request
from genq_protocol.limits import MAX_PROMPT_IDS
from genq_protocol.prompts import AnyPrompt, as_chat, images_in
from genq_protocol.tools import tool_name


class Prompt(NamedTuple):
    token_ids: list[int]
    chat_text: str | None = None  # What the chat template wrote. None if the prompt is not a chat.
    image_files: tuple[bytes, ...] = ()  # `token_ids` has one placeholder for each, which the engine expands.


class InputProcessor:
    """Any thread may call it. Its methods raise `JobFailed` for a request that the model cannot take."""

    def __init__(self, model: ModelMetadata, longest_prompt: int = MAX_PROMPT_IDS) -> None:
        """A text of far more than `longest_prompt` tokens is refused before all of it has been tokenised."""
        self._model = model
        self._encoder = PromptEncoder(model.tokenizer, longest_prompt)
        self._chat_encoder_for = cache(partial(ChatEncoder, model, encoder=self._encoder))

    def encode_prompt(self, request: Request, prompt_time: datetime) -> Prompt:
        """`prompt_time` is the date and time that the chat template is given."""
        return self._encode(request.messages or request.prompt or [], request, prompt_time)

    def encode_negative_prompt(self, request: Request, prompt: Prompt, prompt_time: datetime) -> Prompt | None:
        """None unless the job uses guidance. The default negative prompt is the last token of `prompt`."""
        sampling = request.sampling
        if guidance_scale(sampling, self._model.sampling_defaults) in (None, 1) or sampling.max_tokens == 0:
            return None
        if sampling.negative_prompt is None:
            return Prompt(prompt.token_ids[-1:])
        return self._encode(sampling.negative_prompt, request, prompt_time)

    def check_token_ids(self, request: Request, prompt: Prompt, negative_prompt: Prompt | None = None) -> None:
        """Refuse an empty prompt, and any id in the prompts or the settings that is outside the vocabulary."""
        self._check_prompt("prompt", prompt)
        if negative_prompt:
            self._check_prompt("negative_prompt", negative_prompt)
        sampling = request.sampling
        self._check_in_vocabulary("stop_token_ids", sampling.stop_token_ids)
        self._check_in_vocabulary("allowed_token_ids", sampling.allowed_token_ids or ())
        self._check_in_vocabulary("logit_bias", (token_id for token_id, _ in sampling.logit_bias))

    def _encode(self, prompt: AnyPrompt, request: Request, prompt_time: datetime) -> Prompt:
        if isinstance(prompt, str):
            return Prompt(self._encoder.encode(prompt))
        if messages := as_chat(prompt):
            return self._encode_chat(messages, request, prompt_time)
        return Prompt(cast(list[int], prompt).copy())

    def _encode_chat(self, messages: list[Message], request: Request, prompt_time: datetime) -> Prompt:
        model, tools = self._model, request.offered_tools
        encoder = self._chat_encoder_for(model.template.source(tools))
        chat = Chat(messages, tools, _template_variables(request))
        text, token_ids = encoder.encode(chat, prompt_time)
        template_shows_tools = any(tool_name(tool) in text for tool in tools)
        if tools and not (model.reply_format.calls_tools and template_shows_tools):
            raise JobFailed("unsupported", "This model has no way to call tools that genq knows. Leave out tools.")
        if request.think and not model.reply_format.thought:
            raise JobFailed("unsupported", "This model does not think before it answers. Leave out think.")
        images = images_in(messages)
        if images and model.image_placeholder_id is None:
            raise JobFailed("unsupported", "genq cannot show images to this model. It can to Idefics3 and SmolVLM.")
        return Prompt(token_ids, text, tuple(image.data for image in images))

    def _check_prompt(self, field: str, prompt: Prompt) -> None:
        if not prompt.token_ids:
            raise JobFailed("empty_prompt", f"The {field} is empty: this model's tokenizer finds no token in it.")
        self._check_in_vocabulary(field, prompt.token_ids)

    def _check_in_vocabulary(self, field: str, token_ids: Iterable[int]) -> None:
        vocab_size = self._model.vocabulary.size
        highest = max(token_ids, default=0)
        if highest >= vocab_size:
            raise JobFailed(
                "invalid_token_id",
                f"Token id {highest} in {field} is outside this model's vocabulary (0 to {vocab_size - 1}).",
            )


def _template_variables(request: Request) -> dict[str, Any]:
    """A field of the request overrides the same name in `chat_template_kwargs`."""
    variables = dict(request.chat_template_kwargs or {})
    if request.wants_thought is not None:  # Many templates have this switch and no levels of effort.
        variables["enable_thinking"] = request.wants_thought
    if request.reasoning_effort:
        variables["reasoning_effort"] = request.reasoning_effort
    return variables
