"""Takes a step's chunks through the model and the sampler."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from genq_engine.job import Job
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.knobs import Knobs
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.sampler import NO_TOKEN, Drawn, Sampler, guide
from genq_engine.sampling.scoring import Scorer
from genq_engine.scheduling.scheduler import Chunk
from genq_engine.scheduling.sequence import Sequence
from genq_engine.text.vocabulary import Vocabulary
from genq_protocol import JobFailed, Logprob


@dataclass(slots=True)
class Turn:
    """One job's part in a step: which rows of the logits are its own, and what came of them."""

    chunk: Chunk[Job]
    first_row: int
    scored_ids: list[int]  # The prompt tokens that its first rows predict.
    draft: list[int]  # Guesses at its next tokens. Each has a row, after the one that predicts it.
    followed: int = 0  # How many of them have been drawn.
    drawn: Drawn | None = None
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    failure: JobFailed | None = None
    met_nan: bool = False

    @property
    def job(self) -> Job:
        return self.chunk.job

    @property
    def draws(self) -> bool:
        return self.chunk.samples and self.job.max_tokens > 0

    @property
    def row(self) -> int:
        """The row that predicts its next token. Under guidance, the negative prompt's follows."""
        return self.first_row + len(self.scored_ids) + self.followed

    def following(self) -> "Turn | None":
        """Once its token is recorded: the turn for the next, if that was guessed and so has logits already."""
        if self.drawn and self.draft[self.followed : self.followed + 1] == [self.drawn.token_id]:
            return Turn(self.chunk, self.first_row, [], self.draft, self.followed + 1)
        if self.draft:
            self.job.drafter.learn(len(self.draft), self.followed)
        return None


class Work(NamedTuple):
    """The batch is a copy, so jobs may be cancelled and their blocks freed while it runs."""

    batch: Batch
    turns: list[Turn]


class Runner:
    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocabulary: Vocabulary) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.caches = [kernels.new_cache(layer, blocks) for layer in decoder.layers]
        self._forward = kernels.bind(decoder, self.caches)
        self._vocab_size = vocabulary.size
        self._sampler = Sampler(kernels)
        self._scorer = Scorer(kernels, vocabulary)
        self._threads = torch.get_num_threads()
        self._warm_up()

    def pack(self, chunks: list[Chunk[Job]], drafts: dict[Job, list[int]]) -> Work:
        spans, turns, rows = [], [], 0
        for chunk in chunks:
            draft = drafts.get(chunk.job, [])
            turns.append(turn := Turn(chunk, rows, chunk.job.sequence.scored_by(chunk.lengths[0]), draft))
            scored = len(turn.scored_ids)
            for sequence, length in zip(chunk.job.sequences, chunk.lengths, strict=True):
                if length:
                    spans.append(_span(chunk.job, sequence, length, scored + chunk.samples, draft))
                rows, scored = rows + scored + chunk.samples + len(draft), 0
        return Work(Batch.pack(spans, self.kernels.block_size, self.kernels.device), turns)

    @torch.inference_mode()
    def choose(self, logits: Tensor, turns: list[Turn]) -> None:
        """Fills in the turns."""
        for turn in turns:
            if turn.scored_ids:
                self._score_prompt(turn, logits[turn.first_row : turn.row])
        if rows := _ask_chains([turn for turn in turns if turn.draws]):
            self._sample(logits, *map(list, zip(*rows, strict=True)))

    @torch.inference_mode()
    def forward(self, work: Work) -> Tensor:
        self.kernels.use_threads(self._threads)
        return self._forward(work.batch)[:, : self._vocab_size]

    def _score_prompt(self, turn: Turn, logits: Tensor) -> None:
        entries = self._scorer.score(logits, turn.scored_ids, [turn.job.sampling.prompt_logprobs or 0] * len(logits))
        turn.prompt_logprobs = [entry for entry in entries if entry]
        turn.met_nan = len(turn.prompt_logprobs) < len(entries)

    def _sample(self, logits: Tensor, turns: list[Turn], rows: list[Row]) -> None:
        scored = [turn for turn in turns if turn.job.sampling.logprobs is not None]
        raw = logits[[turn.row for turn in scored]] if scored else logits  # A copy: the sampler overwrites.
        for turn, drawn in zip(turns, self._sampler.sample(_guided(logits, turns), rows), strict=True):
            turn.drawn = drawn
            turn.met_nan |= drawn.token_id == NO_TOKEN
        if scored:
            token_ids = [turn.drawn.token_id for turn in scored if turn.drawn]
            entries = self._scorer.score(raw, token_ids, [turn.job.sampling.logprobs or 0 for turn in scored])
            for turn, entry in zip(scored, entries, strict=True):
                turn.logprob = entry
                turn.met_nan |= entry is None

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Compile or load the kernels now, and not while the first job waits."""
        batch = Batch.pack([Span([0] * 8, 0, [0], 1)], self.kernels.block_size, self.kernels.device)
        logits = self.forward(Work(batch, []))
        for allowed in (None, bits_of([0], self._vocab_size)):  # The second is sampled in float32.
            for knobs in (Knobs(top_k=2), Knobs(typical_p=0.5, min_keep=self._vocab_size)):
                self._sampler.sample(logits, [Row(knobs, allowed)])


def _span(job: Job, sequence: Sequence, length: int, logits: int, draft: list[int]) -> Span:
    start, end = sequence.computed, sequence.computed + length
    images = [job.images[at.digest].within(start - at.start, length) for at in sequence.images_within(start, end)]
    return Span(sequence.token_ids[start:end] + draft, start, sequence.blocks, logits + len(draft), images)


def _ask_chains(turns: list[Turn]) -> list[tuple[Turn, Row]]:
    """This is host work, so on a GPU it overlaps the forward pass."""
    rows = []
    for turn in turns:
        try:
            rows.append((turn, turn.job.next_row()))
        except JobFailed as failure:
            turn.failure = failure
    return rows


def _guided(logits: Tensor, turns: list[Turn]) -> Tensor:
    """One row for each turn, steered away from its negative prompt if it has one."""
    own = logits if len(turns) == len(logits) else logits[[turn.row for turn in turns]]
    if guided := [index for index, turn in enumerate(turns) if len(turn.job.sequences) > 1]:
        own, negative = own.float(), logits[[turns[index].row + 1 for index in guided]].float()
        own[guided] = guide(own[guided], negative, [turns[index].job.sampling.guidance_scale or 0 for index in guided])
    return own
