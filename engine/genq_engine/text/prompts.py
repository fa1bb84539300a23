"""Turns a request's text or chat into token ids."""

from typing import Any

from genq_protocol import JobFailed, Message, Request


class PromptEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, request: Request) -> list[int]:
        if request.messages is not None:
            return self._tokenize(self._render(request.messages), add_special_tokens=False)
        if isinstance(request.prompt, str):
            # Text that the caller has already templated brings its own BOS.
            bos = self._tokenizer.bos_token
            return self._tokenize(request.prompt, not (bos and request.prompt.startswith(bos)))
        return list(request.prompt or ())

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a huge prompt does not stall the engine's thread.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _render(self, messages: list[Message]) -> str:
        if not self._tokenizer.chat_template:
            raise JobFailed(
                "no_chat_template",
                "This model has no chat template. Send a plain prompt instead of messages.",
            )
        chat = [message.model_dump(exclude_none=True) for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # A template is a program, and can raise anything.
            raise JobFailed(
                "chat_template_error", f"The model's chat template refused the messages: {error}"
            ) from error
