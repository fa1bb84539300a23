"""Turns a prompt's text into token ids."""

from typing import Any

from genq_engine.frontend.text.literal import LiteralTokenizer
from genq_engine.interface import Size, TooLong

_SLICE = 2**17


class PromptEncoder:
    def __init__(self, tokenizer: Any, longest: int) -> None:
        self._tokenizer = tokenizer
        self._longest = longest

    def encode(self, prompt: str) -> list[int]:
        # Text that the caller has already templated brings its own BOS.
        bos = self._tokenizer.bos_token
        has_bos = bos and prompt.startswith(bos)
        return self._encode_text(prompt, add_special_tokens=not has_bos)

    def encode_chat(self, rendered: str) -> list[int]:
        return self._encode_text(rendered, add_special_tokens=False)

    def encode_segments(self, segments: list[str], tokenizer: LiteralTokenizer) -> list[int]:
        """`segments` alternates between text and markers. Nothing in the text becomes a control token."""
        self._check_length("".join(segments))
        return tokenizer.encode(segments)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_length(text)
        return self._tokenize(text, add_special_tokens)

    def _check_length(self, text: str) -> None:
        """Tokenising uses hundreds of bytes of memory per character, so a huge text is first counted in slices."""
        counted = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            counted += len(self._tokenize(text[start : start + _SLICE], False))
            if counted // 2 > self._longest:  # Halved, because slicing can split tokens and so overcount.
                raise TooLong(
                    f"The prompt is too long: it has about {counted} tokens in its first {start + _SLICE} "
                    f"characters, and the worker has room for {self._longest}.",
                    Size(counted // 2, counted // 2),
                )

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a huge prompt does not stall the engine's thread.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)
