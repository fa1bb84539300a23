"""The bytes of each token, which DRY's breakers, grammars and log-probabilities all need."""

from typing import Any

from llguidance import LLTokenizer

from genq_protocol import JobFailed


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, eos_ids: frozenset[int]) -> None:
        self.size = size
        self._tokenizer = tokenizer.backend_tokenizer
        self.pieces: list[bytes]
        self._grammar_tokenizer: LLTokenizer | str
        try:
            # The model may have more embedding rows than the tokenizer has tokens, or fewer.
            with_spare_rows = max(size, max(self._tokenizer.get_vocab().values()) + 1)
            ends = sorted(eos_ids) or None
            self._grammar_tokenizer = known = LLTokenizer(self._tokenizer.to_str(), with_spare_rows, ends)
        except ValueError as error:  # Such a model is still good for every job that needs no grammar.
            self._grammar_tokenizer = str(error)
            self.pieces = [self._tokenizer.decode([token_id], False).encode() for token_id in range(size)]
        else:
            exists = self._tokenizer.id_to_token
            self.pieces = [known.decode_bytes([token_id]) if exists(token_id) else b"" for token_id in range(size)]

    @property
    def for_grammars(self) -> LLTokenizer:
        if isinstance(self._grammar_tokenizer, str):
            raise JobFailed("unsupported", f"This model's tokenizer cannot be read as bytes: {self._grammar_tokenizer}")
        return self._grammar_tokenizer

    def text(self, token_id: int) -> str:
        """Special tokens are spelt out, and part of a character shows as U+FFFD."""
        return self.pieces[token_id].decode(errors="replace")

    def describe(self, token_id: int) -> dict[str, Any]:
        """The fields that name a token in a `Logprob`."""
        text, piece = self.text(token_id), self.pieces[token_id]
        return {"id": token_id, "text": text, "raw_bytes": None if text.encode() == piece else list(piece)}

    def encode(self, text: bytes) -> list[int]:
        """Encode the text as ordinary tokens, even where it spells a special one."""
        token_ids: list[int] = []
        for token_id in self.for_grammars.tokenize_bytes(text):
            piece = self.for_grammars.decode_bytes([token_id])
            is_special = len(piece) > 1 and self.for_grammars.is_special_token(token_id)
            if is_special:  # Neither half of it spells the special token.
                token_ids += self.encode(piece[:1]) + self.encode(piece[1:])
            else:
                token_ids.append(token_id)
        return token_ids
