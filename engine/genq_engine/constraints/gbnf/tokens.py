"""References to tokens. llguidance follows only one reading of each token, so no token may have two."""

from contextlib import suppress

from genq_engine.constraints.gbnf.nodes import Choice, Node, Sequence, Token, character, chars, loops, reachable


class TokenClasses:
    """Divides the vocabulary into classes that do not overlap: each token that the grammar names, and the rest."""

    def __init__(self, root: Node, eos_ids: list[int]) -> None:
        named = sorted({token.id for token in _tokens(root)})
        self._named = {token_id: number for number, token_id in enumerate(named)}
        # As in llama.cpp, a negation does not let the text end before the grammar does.
        self._eos_ids = eos_ids
        not_the_rest = ",".join(map(str, sorted({*named, *eos_ids})))
        self.lark = [*(f"<[{token_id}]>" for token_id in named), f"<[^{not_the_rest}]>"]

    def matched_by(self, token: Token) -> list[int]:
        """Indices into `lark`."""
        if not token.is_negated:
            return [self._named[token.id]]
        excluded = {token.id, *self._eos_ids}
        others = [number for token_id, number in self._named.items() if token_id not in excluded]
        return [*others, len(self._named)]


def spell_out_tokens(root: Node) -> None:
    """Where it allows the same texts, replace a reference to ordinary tokens with characters."""
    special = {token.id for token in _tokens(root) if token.text is None}
    unbounded = set(loops(root))
    for node in reachable(root):
        for index, token in enumerate(node.parts):
            if not isinstance(token, Token):
                continue
            if token.text and not token.is_negated:
                with suppress(UnicodeDecodeError):  # Part of a character can only stay a token.
                    node.parts[index] = Sequence([character(ord(letter)) for letter in token.text.decode()])
            elif token.text is None and token.is_negated and node in unbounded:
                others = [Token(id=token_id, text=None) for token_id in sorted(special - {token.id})]
                node.parts[index] = Choice([chars([], negated=True), *others])


def _tokens(root: Node) -> list[Token]:
    return [node for node in reachable(root) if isinstance(node, Token)]
