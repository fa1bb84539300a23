"""The executor that takes a plan through the model and the sampler."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.core.job import Job
from genq_engine.core.plan import Plan, PlanEntry, ResultEntry, Segment, StepResult
from genq_engine.executor.hardware import use_device
from genq_engine.executor.model_runner import ModelRunner
from genq_engine.executor.rows_ahead import has_predictable_rows, is_same_row, row_ahead
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Embedded, Span
from genq_engine.kernels.chain.edits import Edit
from genq_engine.kernels.transfer import Download, upload_indices
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.sampler import NO_TOKEN, Drawn, guide
from genq_engine.sampling.scoring import Scorer
from genq_protocol import JobFailed
from genq_protocol.limits import MAX_TOP_LOGPROBS

# A draw downloads a pair of numbers for its token, for that token's log-probability, and for each of the top tokens.
_MOST_FLOATS_PER_DRAW = 2 * (2 + MAX_TOP_LOGPROBS)


class _WantedDraw(NamedTuple):
    job: Job
    logit_row: int
    row: Row


class _Draw(NamedTuple):
    """A draw that has reached the host."""

    row: Row
    drawn: list[float]  # The token's id and probability.
    scores: list[float] | None  # For its log-probabilities, if the job wants them.


class _PendingDraws(NamedTuple):
    """Tokens that the device has been told to draw, and that the host has not collected."""

    outcomes: list[ResultEntry]
    wanted: list[_WantedDraw]  # One for each outcome, and then those that are drawn ahead.
    drawn: Tensor  # [wanted, 2]: each token's id and probability.
    download: Download  # Of `drawn`, and then of the log-probabilities for the jobs that want them.


class ModelExecutor(ModelRunner):
    """An `Executor`. With the usual sampling settings, only `collect` waits for the device.

    Where it can, it draws ahead for all of a draft's positions at once. Such a draw is used only if the job comes to
    ask for that position with the very row that was predicted for it.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocabulary: Vocabulary, max_draws: int) -> None:
        super().__init__(decoder, kernels, blocks, vocabulary.size)
        self._scorer = Scorer(kernels, vocabulary)
        self._pending: _PendingDraws | None = None
        self._drawn_ahead: dict[int, _Draw] = {}  # By row of this step's logits.
        # One buffer is enough, since each download is collected before the next begins.
        self._download_buffer = torch.empty(
            max_draws * _MOST_FLOATS_PER_DRAW, dtype=torch.float32, pin_memory=kernels.device.type == "cuda"
        )
        self.warm_up()

    def forward(self, plan: Plan) -> Tensor:
        use_device(self.kernels.device)
        return self.run(self.pack(plan))

    @torch.inference_mode()
    def sample(self, logits: Tensor, entries: list[PlanEntry]) -> StepResult:
        result = [ResultEntry(entry) for entry in entries]
        for outcome in result:
            if outcome.planned.scored_ids:
                self._score_prompt(outcome, logits)
        if not entries[0].accepted:  # This is the step's first call.
            self._drawn_ahead.clear()

        outcomes, wanted, ahead = [], [], []
        for outcome, row in _sampler_rows(result):
            entry = outcome.planned
            early = self._drawn_ahead.get(entry.row)
            if early and is_same_row(early.row, row):
                self._fill_in(outcome, early)
            else:
                outcomes.append(outcome)
                wanted.append(_WantedDraw(entry.job, entry.row, row))
                ahead += _draws_ahead(entry, row)
        if wanted:
            may_overwrite = not any(entry.draft for entry in entries)
            tables = self._draw(logits, wanted + ahead, may_overwrite)
            self._pending = _PendingDraws(outcomes, wanted + ahead, tables[0], Download(tables, self._download_buffer))
        return result

    def collect(self, result: StepResult) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        drawn_rows, *score_tables = pending.download.wait()
        score_rows = chain.from_iterable(score_tables)
        for index, (wanted, drawn) in enumerate(zip(pending.wanted, drawn_rows, strict=True)):
            draw = _Draw(wanted.row, drawn, next(score_rows) if _wants_logprobs(wanted.job) else None)
            if index < len(pending.outcomes):
                self._fill_in(pending.outcomes[index], draw)
            else:
                self._drawn_ahead[wanted.logit_row] = draw

    def pack(self, plan: Plan) -> Batch:
        spans = [
            Span(segment.token_ids, segment.start, segment.blocks, segment.logit_rows, _image_rows(entry, segment))
            for entry in plan.entries
            for segment in entry.segments
        ]
        batch = self.batch_of(spans)
        if self._pending:
            _replace_placeholders(batch, plan, self._pending)
        return batch

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile or load the kernels now, and not while the first job waits."""
        prompt = Span([0] * 8, start=0, blocks=[0], logits=1)
        logits = self.run(self.batch_of([prompt]))
        for allowed in (None, bits_of([0], self.vocab_size)):  # A restricted row uses the float32 kernels.
            for settings in (RowSettings(top_k=2), RowSettings(typical_p=0.5, min_keep=self.vocab_size)):
                self.sampler.sample(logits, [Row(settings, allowed)])
        self.sampler.sample(logits, [Row(RowSettings(top_k=2), edits=(Edit(np.array([0]), np.array([1.0])),))])
        self._scorer.score(logits, [0], [1])

    def _score_prompt(self, outcome: ResultEntry, logits: Tensor) -> None:
        entry = outcome.planned
        count = len(entry.scored_ids)
        top_tokens = entry.job.sampling.prompt_logprobs or 0
        scores = self._scorer.score(logits[entry.row - count : entry.row], entry.scored_ids, [top_tokens] * count)
        outcome.prompt_logprobs = [score for score in scores if score]
        outcome.met_nan = len(outcome.prompt_logprobs) < count

    def _draw(self, logits: Tensor, wanted: list[_WantedDraw], may_overwrite: bool) -> list[Tensor]:
        """The table of draws, followed by a table of log-probabilities if any job wants them."""
        rows = [each.row for each in wanted]
        scored = [index for index, each in enumerate(wanted) if _wants_logprobs(each.job)]
        if not scored:
            return [self.sampler.draw(_logits_to_sample(logits, wanted, may_overwrite), rows)]
        raw = _copy_rows(logits, [wanted[index].logit_row for index in scored])  # The sampler overwrites the originals.
        drawn = self.sampler.draw(_logits_to_sample(logits, wanted, may_overwrite), rows)
        token_ids = _copy_rows(drawn, scored)[:, 0].long()
        top_tokens = max(each.job.sampling.logprobs or 0 for each in wanted)
        return [drawn, self._scorer.measure(raw, token_ids, top_tokens)]

    def _fill_in(self, outcome: ResultEntry, draw: _Draw) -> None:
        outcome.token_id, outcome.probability = Drawn.read(draw.drawn)
        outcome.met_nan |= outcome.token_id == NO_TOKEN
        if draw.scores:
            outcome.logprob = self._scorer.entry(draw.scores, outcome.planned.job.sampling.logprobs or 0)
            outcome.met_nan |= outcome.logprob is None


def _image_rows(entry: PlanEntry, segment: Segment) -> list[Embedded]:
    if not segment.sequence.images:
        return []
    length = len(segment.token_ids) - len(entry.draft)
    images = segment.sequence.images_within(segment.start, segment.start + length)
    return [entry.job.images[image.digest].within(segment.start - image.start, length) for image in images]


def _replace_placeholders(batch: Batch, plan: Plan, pending: _PendingDraws) -> None:
    """Copy the tokens that the previous step is drawing into the batch. They never leave the device."""
    row_of = {outcome.planned.job: row for row, outcome in enumerate(pending.outcomes)}
    moves = []
    end = 0
    for entry in plan.entries:
        for segment in entry.segments:
            end += len(segment.token_ids)
            if entry.chunk.samples and entry.job.awaits_token:
                moves.append((end - 1, row_of[entry.job]))
    if moves:
        places, rows = upload_indices(moves, batch.token_ids.device).unbind(1)
        batch.token_ids[places] = pending.drawn[rows, 0].long()


def _sampler_rows(result: StepResult) -> Iterator[tuple[ResultEntry, Row]]:
    """The entries that draw a token, and the sampler's input for each. A GPU runs the forward pass meanwhile."""
    for outcome in result:
        if outcome.planned.draws:
            try:
                yield outcome, outcome.planned.job.next_row()
            except JobFailed as failure:
                outcome.failure = failure


def _draws_ahead(entry: PlanEntry, next_row: Row) -> list[_WantedDraw]:
    """The draws that the job will need after its next one, if the rest of its draft is right."""
    unverified = len(entry.draft) - entry.accepted
    if not unverified or not has_predictable_rows(entry.job):
        return []
    return [
        _WantedDraw(entry.job, entry.row + ahead, row_ahead(entry.job, next_row, ahead))
        for ahead in range(1, unverified + 1)
    ]


def _logits_to_sample(logits: Tensor, wanted: list[_WantedDraw], may_overwrite: bool) -> Tensor:
    """One row for each draw. A guided job's row is steered away from its negative prompt's."""
    needs_no_copy = may_overwrite and len(wanted) == len(logits)
    own = logits if needs_no_copy else _copy_rows(logits, [each.logit_row for each in wanted])
    guided = [index for index, each in enumerate(wanted) if len(each.job.sequences) > 1]
    if guided:
        own = own.float()
        negative = _copy_rows(logits, [wanted[index].logit_row + 1 for index in guided]).float()
        scales = [wanted[index].job.sampling.guidance_scale or 0 for index in guided]
        places = upload_indices(guided, own.device)
        own[places] = guide(own[places], negative, scales)
    return own


def _wants_logprobs(job: Job) -> bool:
    return job.sampling.logprobs is not None


def _copy_rows(table: Tensor, rows: list[int]) -> Tensor:
    return table[upload_indices(rows, table.device)]
