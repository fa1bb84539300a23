"""Random GBNF grammars whose short sentences are worked out by brute force, and ways to ask llguidance the same."""

import functools
from itertools import product

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from genq_engine.constraints.grammars import LIMITS
from tests.support.models import EOS, VOCAB_SIZE, byte_tokenizer

LETTERS = "abéè"  # The last two begin with the same byte.
_CLASSES = {"[ab]": "ab", "[a-b\\xe9]": "abé", "[^a]": "béè", "[è-é]": "èé", ".": LETTERS}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, None)}


@functools.cache
def bytes_only():
    return LLTokenizer(byte_tokenizer().backend_tokenizer.to_str(), VOCAB_SIZE, [EOS])


def allowed(matcher):
    mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8), bitorder="little")
    assert not matcher.is_error(), matcher.get_error()
    return mask


def start(grammar, tokenizer=None, limits=LIMITS):
    matcher = LLMatcher(tokenizer or bytes_only(), grammar, log_level=0, limits=limits)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(grammar, text):
    """Whether the masks let a model write these characters, or token ids, and then end."""
    matcher = start(grammar)
    for token_id in text.encode() if isinstance(text, str) else text:
        if matcher.is_stopped() or not allowed(matcher)[token_id]:
            return False
        assert matcher.consume_token(token_id), matcher.get_error()
    return matcher.is_accepting() and bool(allowed(matcher)[EOS])


def accepted_sentences(grammar, longest):
    found = set()
    pending = [("", start(grammar))]
    while pending:
        text, matcher = pending.pop()
        if matcher.is_accepting():
            found.add(text)
        for letter in LETTERS if len(text) < longest else "":
            token_ids = list(letter.encode())
            after = matcher.deep_copy()
            if after.try_consume_tokens(token_ids) == len(token_ids):
                pending.append((text + letter, after))
    return found


def random_grammar(rng, longest):
    """Return its source, and its sentences of up to `longest` of the `LETTERS`."""
    sentences = {name: set() for name in ["root", "x", "Y-1", "start"][: rng.randint(1, 4)]}

    def join(left, right):
        return {a + b for a, b in product(left, right) if len(a) + len(b) <= longest}

    def repeat(once, least, most):
        found, texts = set(), {""}
        for count in range((least + longest if most is None else most) + 1):
            found |= texts if count >= least else set()
            texts = join(texts, once)
        return found

    # Each of these returns some GBNF, and a function that gives its sentences from the rules' sentences so far.
    def item(depth):
        roll = rng.random()
        if roll < 0.3:
            text = "".join(rng.choices(LETTERS, [4, 3, 1, 1], k=rng.randint(1, 2)))
            return f'"{text}"', lambda: {text}
        if roll < 0.45:
            source = rng.choice(list(_CLASSES))
            return source, lambda: set(_CLASSES[source])
        if roll < 0.65 or depth == 0:
            name = rng.choice(list(sentences))
            return name, lambda: sentences[name]
        if roll < 0.75:
            source, texts = alternatives(depth - 1)
            return f"({source})", texts
        source, texts = item(depth - 1)
        sign = rng.choice(["*", "+", *_REPEATS])
        return source + sign, lambda: repeat(texts(), *_REPEATS[sign])

    def sequence(depth):
        items = [item(depth) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3]))]
        source = " ".join(source for source, _ in items) or '""'
        return source, lambda: functools.reduce(join, (texts() for _, texts in items), {""})

    def alternatives(depth):
        options = [sequence(depth) for _ in range(rng.randint(1, 3))]
        return " | ".join(source for source, _ in options), lambda: set().union(*(texts() for _, texts in options))

    rules = {name: alternatives(2) for name in sentences}
    while (grown := {name: texts() for name, (_, texts) in rules.items()}) != sentences:
        sentences.update(grown)
    return "\n".join(f"{name} ::= {source}" for name, (source, _) in rules.items()), sentences["root"]
