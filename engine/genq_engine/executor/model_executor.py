"""The executor that takes a plan through the model and the sampler."""

from typing import NamedTuple

import torch
from torch import Tensor

from genq_engine.core.plan import Plan, PlanEntry, ResultEntry, Segment, StepResult
from genq_engine.executor.hardware import use_device
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Embedded, Span
from genq_engine.kernels.transfer import Download, upload_indices
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.sampler import NO_TOKEN, Drawn, Sampler, guide
from genq_engine.sampling.scoring import Scorer
from genq_protocol import JobFailed
from genq_protocol.limits import MAX_TOP_LOGPROBS

# A job downloads a pair of numbers for its draw, for that token's log-probability, and for each of the top tokens.
_MOST_FLOATS_PER_JOB = 2 * (2 + MAX_TOP_LOGPROBS)


class _PendingDraws(NamedTuple):
    """Tokens that the device has been told to draw, and that the host has not collected."""

    outcomes: list[ResultEntry]
    drawn: Tensor  # [outcomes, 2]: each token's id and probability.
    download: Download  # Of `drawn`, and then of the log-probabilities for the jobs that want them.


class ModelExecutor:
    """An `Executor`. With the usual sampling settings, only `collect` waits for the device."""

    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocabulary: Vocabulary, max_jobs: int) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.caches = [kernels.new_cache(layer, blocks) for layer in decoder.layers]
        self.bound_decoder = kernels.bind(decoder, self.caches)  # It replays recorded steps where it can.
        self._vocab_size = vocabulary.size
        self._sampler = Sampler(kernels)
        self._scorer = Scorer(kernels, vocabulary)
        self._threads = torch.get_num_threads()
        self._pending: _PendingDraws | None = None
        # One buffer is enough, since each download is collected before the next begins.
        self._download_buffer = torch.empty(
            max_jobs * _MOST_FLOATS_PER_JOB, dtype=torch.float32, pin_memory=kernels.device.type == "cuda"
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
        drawing, rows = _sampler_rows(result)
        if drawing:
            tables = self._draw(logits, [outcome.planned for outcome in drawing], rows)
            self._pending = _PendingDraws(drawing, tables[0], Download(tables, self._download_buffer))
        return result

    def collect(self, result: StepResult) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        drawn, *scores = pending.download.wait()
        for outcome, row in zip(pending.outcomes, drawn, strict=True):
            outcome.token_id, outcome.probability = Drawn.read(row)
            outcome.met_nan |= outcome.token_id == NO_TOKEN
        if scores:
            scored = [outcome for outcome in pending.outcomes if _wants_logprobs(outcome.planned)]
            for outcome, row in zip(scored, scores[0], strict=True):
                outcome.logprob = self._scorer.entry(row, outcome.planned.job.sampling.logprobs or 0)
                outcome.met_nan |= outcome.logprob is None

    def pack(self, plan: Plan) -> Batch:
        spans = [
            Span(segment.token_ids, segment.start, segment.blocks, segment.logit_rows, _image_rows(entry, segment))
            for entry in plan.entries
            for segment in entry.segments
        ]
        batch = Batch.pack(spans, self.kernels.block_size, self.kernels.device)
        if self._pending:
            _replace_placeholders(batch, plan, self._pending)
        return batch

    @torch.inference_mode()
    def run(self, batch: Batch) -> Tensor:
        self.kernels.use_threads(self._threads)
        return self.bound_decoder(batch)[:, : self._vocab_size]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile or load the kernels now, and not while the first job waits."""
        prompt = Span([0] * 8, start=0, blocks=[0], logits=1)
        logits = self.run(Batch.pack([prompt], self.kernels.block_size, self.kernels.device))
        for allowed in (None, bits_of([0], self._vocab_size)):  # A restricted row uses the float32 kernels.
            for settings in (RowSettings(top_k=2), RowSettings(typical_p=0.5, min_keep=self._vocab_size)):
                self._sampler.sample(logits, [Row(settings, allowed)])

    def _score_prompt(self, outcome: ResultEntry, logits: Tensor) -> None:
        entry = outcome.planned
        count = len(entry.scored_ids)
        top_tokens = entry.job.sampling.prompt_logprobs or 0
        scores = self._scorer.score(logits[entry.row - count : entry.row], entry.scored_ids, [top_tokens] * count)
        outcome.prompt_logprobs = [score for score in scores if score]
        outcome.met_nan = len(outcome.prompt_logprobs) < count

    def _draw(self, logits: Tensor, entries: list[PlanEntry], rows: list[Row]) -> list[Tensor]:
        """The table of draws, followed by a table of log-probabilities if any job wants them."""
        scored = [index for index, entry in enumerate(entries) if _wants_logprobs(entry)]
        if not scored:
            return [self._sampler.draw(_logits_to_sample(logits, entries), rows)]
        raw = _copy_rows(logits, [entries[index].row for index in scored])  # The sampler overwrites the originals.
        drawn = self._sampler.draw(_logits_to_sample(logits, entries), rows)
        token_ids = _copy_rows(drawn, scored)[:, 0].long()
        top_tokens = max(entry.job.sampling.logprobs or 0 for entry in entries)
        return [drawn, self._scorer.measure(raw, token_ids, top_tokens)]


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


def _sampler_rows(result: StepResult) -> tuple[list[ResultEntry], list[Row]]:
    """The entries that draw a token, and the sampler's input for each. A GPU runs the forward pass meanwhile."""
    drawing, rows = [], []
    for outcome in result:
        if outcome.planned.draws:
            try:
                rows.append(outcome.planned.job.next_row())
            except JobFailed as failure:
                outcome.failure = failure
            else:
                drawing.append(outcome)
    return drawing, rows


def _logits_to_sample(logits: Tensor, entries: list[PlanEntry]) -> Tensor:
    """One row for each entry. A guided job's row is steered away from its negative prompt's."""
    own = logits if len(entries) == len(logits) else _copy_rows(logits, [entry.row for entry in entries])
    guided = [index for index, entry in enumerate(entries) if len(entry.job.sequences) > 1]
    if guided:
        own = own.float()
        negative = _copy_rows(logits, [entries[index].row + 1 for index in guided]).float()
        scales = [entries[index].job.sampling.guidance_scale or 0 for index in guided]
        places = upload_indices(guided, own.device)
        own[places] = guide(own[places], negative, scales)
    return own


def _wants_logprobs(entry: PlanEntry) -> bool:
    return entry.job.sampling.logprobs is not None


def _copy_rows(table: Tensor, rows: list[int]) -> Tensor:
    return table[upload_indices(rows, table.device)]
