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
        return self._encode_text(prompt, not (bos and prompt.startswith(bos)))

    def encode_chat(self, rendered: str) -> list[int]:
        return self._encode_text(rendered, add_special_tokens=False)

    def encode_pieces(self, pieces: list[str], tokenizer: LiteralTokenizer) -> list[int]:
        """`pieces` is text and control tokens in turn. The text stays text, whatever it spells."""
        self._check_length("".join(pieces))
        return tokenizer.encode(pieces)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        self._check_length(text)
        return self._tokenize(text, add_special_tokens)

    def _check_length(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a character, so a huge text is first counted a slice at a time."""
        counted = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            counted += len(self._tokenize(text[start : start + _SLICE], False))
            if counted // 2 > self._longest:  # The margin covers tokens that a cut splits.
                raise TooLong(
                    f"The prompt is too long: it has about {counted} tokens in its first {start + _SLICE} "
                    f"characters, and the worker has room for {self._longest}.",
                    Size(counted // 2, counted // 2),
                )

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a huge prompt does not stall the engine's thread.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)
