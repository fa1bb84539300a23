"""Works out which of a tokenizer's added tokens give a chat its structure."""

import re
import string
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from jinja2 import nodes

from genq_engine.frontend.chat.template import compile_template
from genq_engine.frontend.metadata import ModelMetadata
from genq_engine.frontend.replies.response_templates import END_THINK, THINK, TOOL_CALLS, mentions
from genq_protocol import JobFailed, Message

# Some templates build a turn's marker from its role, as in "<|" + role + "|>".
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")
# Added tokens also include words, runs of spaces, and switches that users type, such as /nothink.
_LOOKS_LIKE_A_MARKER = re.compile(r"<.+|[^\w\s/].*\w.*", re.DOTALL)
_NAMES_A_THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)
_AROUND_A_NAME = string.punctuation + string.whitespace + "\N{FULLWIDTH VERTICAL LINE}"


class ControlTokens:
    """Every special token, and each other added token that the template writes or a reply is parsed by.

    The rest, such as Gemma's <table>, are ordinary vocabulary. A control token's text is called a marker.
    """

    def __init__(self, model: ModelMetadata, source: str) -> None:
        """`source` is the text of the chat template."""
        added = model.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        syntax = compile_template(source).environment.parse(source)
        strings = {node.value for node in syntax.find_all(nodes.Const) if isinstance(node.value, str)}
        plain_turn = _try_to_render(model, ["user"])
        turns = [_try_to_render(model, ["user", role]) for role in _ROLES]
        literal_texts = [node.data for node in syntax.find_all(nodes.TemplateData)]
        written = [*strings, *literal_texts, plain_turn, *turns]
        # Without slashes, an opening marker is found wherever its closing one is written, and the other way round.
        all_written = "\0".join(written).replace("/", "")
        always = {*model.eos_ids, model.image_placeholder_id}
        parsed = model.reply_format.markers_among({each: token.content for each, token in added.items()})

        def is_control(token_id: int, text: str) -> bool:
            is_used = token_id in parsed or text.replace("/", "") in all_written
            return is_used and bool(_LOOKS_LIKE_A_MARKER.fullmatch(text))

        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if token.content.strip() and (token.special or token_id in always or is_control(token_id, token.content))
        }
        self.pattern = _any_of(self.ids)
        self.reply_pattern = _any_of(self._reply_markers(model, syntax, plain_turn))

        # A marker is known by the brackets at its ends. One that begins with a letter has to be searched for whole.
        edges = {edge for marker in self.ids for edge in (marker.strip()[0], marker.strip()[-1])}
        self.edges = {edge for edge in edges if not edge.isalnum()}
        self.word_pattern = _any_of(marker for marker in self.ids if marker.strip()[0].isalnum())
        self._names = {_name_in(marker) for marker in self.ids} - {""}
        self._read_by_template = {*_ROLES, *strings, *(node.attr for node in syntax.find_all(nodes.Getattr))}

    def is_name(self, text: str) -> bool:
        """Whether a template could make a marker of `text` by putting it in brackets."""
        return _name_in(text) in self._names and not self.is_keyword(text)

    def is_keyword(self, text: str) -> bool:
        """Whether the template's logic may depend on this very word."""
        return text in self._read_by_template and text.isidentifier()

    def _reply_markers(self, model: ModelMetadata, syntax: nodes.Template, plain_turn: str) -> set[str]:
        """The markers that a model writes within its turn, around a thought or a call. They never delimit a turn."""
        reply_format = model.reply_format
        # Where the answer has an opener, as with gpt-oss, a thought or a call is a turn of its own.
        regions = [] if reply_format.answer_has_opener else [reply_format.thought, reply_format.fields.get(TOOL_CALLS)]
        split_on = {
            call.args[0].value
            for call in syntax.find_all(nodes.Call)
            if isinstance(call.node, nodes.Getattr) and call.node.attr == "split"
            if call.args and isinstance(call.args[0], nodes.Const)
        }
        markers = {THINK, END_THINK}
        for marker, token_id in self.ids.items():
            is_in_reply = (marker in split_on or mentions(regions, marker)) and marker not in plain_turn
            if token_id not in model.eos_ids and (is_in_reply or _NAMES_A_THOUGHT.search(marker)):
                markers.add(marker)
        return markers


def _try_to_render(model: ModelMetadata, roles: list[str]) -> str:
    with suppress(JobFailed):
        return model.template.render([Message(role=role, content="Hi") for role in roles], reply=False)
    return ""


def _name_in(marker: str) -> str:
    return marker.strip(_AROUND_A_NAME).lower()


def _any_of(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest marker, and captures it. With no markers it matches nothing."""
    return re.compile(f"({_as_trie(sorted(markers)) or '(?!)'})")


def _as_trie(ordered: list[str]) -> str:
    """A tokenizer may have a thousand markers. Sharing their prefixes keeps a search from trying each in turn."""
    branches = [
        re.escape(first) + _as_trie([marker[1:] for marker in group]) if first else ""
        for first, group in groupby(ordered, lambda marker: marker[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
