"""Builds what reads a job's tokens as they are drawn: its text, its reply parser and its constraint."""

from genq_engine.chat.reply import Reply
from genq_engine.constraints.constraint import Constraint
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.prompting import Prompted
from genq_engine.text.detokenizer import Detokenizer, special_tokens
from genq_engine.text.output import Output
from genq_protocol import JobFailed, Request, Sampling


class Replier:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        special = special_tokens(checkpoint.tokenizer.backend_tokenizer)
        self._hidden_in_text = frozenset(special)
        self._hidden_in_chat = self._hidden_in_text - checkpoint.reply_format.markers_among(special)

    def prepare(self, request: Request, prompt: Prompted, sampling: Sampling) -> tuple[Output, Constraint | None]:
        reply = self._reply(request, prompt.chat_text)
        is_constrained = sampling.constraint or request.must_call
        constraint = self._constraint(request, reply) if is_constrained else None
        output = self._output(prompt.sequence.token_ids, reply, sampling, is_chat=request.messages is not None)
        return output, constraint

    def _reply(self, request: Request, chat_text: str | None) -> Reply | None:
        reply_format = self._checkpoint.reply_format
        if chat_text is None or not (reply_format.has_markers or request.offered_tools):
            return None
        reply = Reply(reply_format, chat_text, request.offered_tools)
        if request.think is False and reply.is_thinking:
            raise JobFailed("unsupported", "This model's chat template cannot turn thinking off. Leave out think.")
        return reply

    def _constraint(self, request: Request, reply: Reply | None) -> Constraint:
        return Constraint(request, reply, self._checkpoint.vocabulary, self._checkpoint.eos_ids)

    def _output(self, prompt: list[int], reply: Reply | None, sampling: Sampling, is_chat: bool) -> Output:
        hidden = self._hidden_in_chat if reply else self._hidden_in_text
        # A chat's answer is a text of its own, so it loses a leading space, unless a grammar has counted that space.
        continues = () if is_chat and not sampling.constraint else prompt
        detokenizer = Detokenizer(self._checkpoint.tokenizer.backend_tokenizer, hidden, continues)
        return Output(detokenizer, reply, sampling.stop)
