"""Turns tokens into text one at a time, without ever releasing half a character."""

from collections.abc import Container, Sequence
from functools import partial
from itertools import filterfalse, islice

from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 8


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    added = tokenizer.get_added_tokens_decoder()
    return {token_id: token.content for token_id, token in added.items() if token.special}


class Detokenizer:
    """A token's text depends on what precedes it (SentencePiece drops the space that starts a text).

    So new tokens are decoded together with the last ones released, and the text of those is then removed.
    """

    def __init__(self, tokenizer: Tokenizer, skipped: Container[int], continues: Sequence[int] = ()) -> None:
        """`skipped` tokens give no text. `continues` is the prompt, if the output continues its text."""
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        self._skipped = skipped
        self._context: list[int] = []
        self._context_text = ""
        self._unreleased: list[int] = []
        context: list[int] = []
        last_first = filterfalse(skipped.__contains__, reversed(continues))
        for token_id in islice(last_first, _LONGEST_CONTEXT):
            context.insert(0, token_id)
            text = self._decode(context)
            if text and not text.endswith(_UNFINISHED):
                self._context, self._context_text = context, text
                break

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        self._unreleased.append(token_id)
        text = self.unreleased_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context, self._unreleased = self._unreleased, []
        self._context_text = self._decode(self._context)
        return text

    def text_of(self, token_id: int) -> str:
        """The token's text on its own, even if it is a skipped one."""
        return str(self._decode([token_id]))

    def unreleased_text(self) -> str:
        text: str = self._decode(self._context + self._unreleased)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # One invalid byte token makes its whole run of byte tokens undecodable, even those in the context.
        return str(self._decode(self._unreleased))
