"""Tokenises a chat so that only the template's markers become control tokens, and a caller's text never does."""

import secrets
from typing import Any

from tokenizers import AddedToken, Tokenizer


class LiteralTokenizer:
    """The model's own pipeline, with each control token under a secret name that no text can spell.

    Encoding each stretch of text alone would not do: a tokenizer treats the start of a text specially, and a control
    token may take the spaces beside it.
    """

    def __init__(self, backend: Any, control_ids: dict[str, int], unknown_id: int | None) -> None:
        """`unknown_id` is the unknown token's. It is the only control token that ordinary text may encode to."""
        self._unknown_id = unknown_id
        self._markers = {token_id: marker for marker, token_id in control_ids.items()}
        secret = secrets.token_hex(8)
        self._secret_names = {marker: f"\0{secret}{token_id}\0" for marker, token_id in control_ids.items()}
        self._tokenizer = Tokenizer(backend.model)  # The vocabulary is shared, not copied.
        self._tokenizer.normalizer = backend.normalizer
        self._tokenizer.pre_tokenizer = backend.pre_tokenizer
        added = {
            token_id: self._renamed(token) if token_id in self._markers else token
            for token_id, token in backend.get_added_tokens_decoder().items()
        }
        self._tokenizer.add_tokens(list(added.values()))
        self._real_ids = {self._tokenizer.token_to_id(token.content): token_id for token_id, token in added.items()}

    def encode(self, segments: list[str]) -> list[int]:
        """`segments` alternates between text and the markers of control tokens."""
        named = segments.copy()
        named[1::2] = [self._secret_names[marker] for marker in segments[1::2]]
        (encoding,) = self._tokenizer.encode_batch_fast(["".join(named)], add_special_tokens=False)
        token_ids: list[int] = []
        for token_id in encoding.ids:
            if token_id in self._real_ids:
                token_ids.append(self._real_ids[token_id])
            elif token_id in self._markers and token_id != self._unknown_id:
                token_ids += self._spell(self._markers[token_id])
            else:
                token_ids.append(token_id)
        return token_ids

    def _renamed(self, token: Any) -> Any:
        return AddedToken(self._secret_names[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def _spell(self, marker: str) -> list[int]:
        """Some vocabularies, such as Unigram ones, hold their control tokens as ordinary pieces too."""
        return [token.id for character in marker for token in self._tokenizer.model.tokenize(character)]
