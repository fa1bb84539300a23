"""Tells when a model that writes freely has chosen to call a tool, so that a grammar can take over."""

import re
from collections.abc import Iterable

from genq_engine.constraints.tool_calls.grammars import WRAPPER
from genq_engine.frontend.replies.call_shapes import CallShape
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_engine.frontend.replies.regions import CallSoFar
from genq_engine.frontend.replies.response_templates import TAG, TOOL_CALLS, mentions

_LONGEST_HEAD = 512  # A bare call names its tool within this many characters.


class CallTrigger:
    def __init__(self, reply_format: ReplyFormat, shape: CallShape, tool_names: Iterable[str]) -> None:
        self._shape = shape
        head = shape.before_name.lstrip()
        tag = TAG.match(head)
        # JSON with no marker may be an answer, so it is a call only once it names a tool.
        self._is_bare = not tag and head[:1] in ("", "{", "[")
        key = r"\s*".join(map(re.escape, head.lstrip("[{").split()))
        names = "|".join(map(re.escape, tool_names))
        self._bare_name = re.compile(f"{key}({names}){re.escape(shape.before_arguments[:1])}")
        # An opener with the name in it may end in the same token that begins the arguments. So the grammar takes over
        # at the opener's first marker, unless other regions open with that too.
        first_marker = tag.group() if tag else head
        other_fields = {name: field for name, field in reply_format.fields.items() if name != TOOL_CALLS}
        is_telling = shape.opener_tail is not None and not mentions(other_fields, first_marker)
        self._first_marker = first_marker if is_telling else None

    def text_for_grammar(self, call: CallSoFar) -> str | None:
        """The call so far, with its start as the chat template would write it. None if it may not be a call."""
        shape = self._shape
        if call.name is not None and call.body is not None:
            return shape.before_name + call.name + (shape.opener_tail or "") + call.body
        if self._is_bare:
            return self._bare_call(call.text)
        text = call.text.lstrip()
        if call.body is None and not (self._first_marker and text.startswith(self._first_marker)):
            return None
        return shape.before_name.removesuffix(shape.before_name.lstrip()) + text

    def _bare_call(self, text: str) -> str | None:
        named = self._bare_name.search(text, 0, _LONGEST_HEAD)
        if not named:
            return None
        before, rest = text[: named.start(1)], text[named.start(1) :]
        extra_depth = before.count("{") - self._shape.before_name.count("{")
        if extra_depth > 1 or '"arguments"' in before or '"parameters"' in before:
            return None  # The grammar would miss what has been written already.
        return WRAPPER * extra_depth + self._shape.before_name + rest
