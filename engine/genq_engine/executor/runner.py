"""Takes a step's chunks through the model and the sampler."""

from itertools import accumulate

import torch
from torch import Tensor

from genq_engine.core.job import Job
from genq_engine.core.scheduler import Chunk
from genq_engine.core.sequence import Sequence
from genq_engine.executor.turn import Choice, Turn, Work
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.kernels.transfer import Download, upload_indices
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.sampler import NO_TOKEN, Drawn, Sampler, guide
from genq_engine.sampling.scoring import Scorer
from genq_protocol import JobFailed
from genq_protocol.limits import MAX_TOP_LOGPROBS

_MOST_DOWNLOADED = 2 * (2 + MAX_TOP_LOGPROBS)  # For one job: its draw, and an id and a value for it and each rival.


class Runner:
    """With the usual settings, only `collect` waits for the device."""

    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocabulary: Vocabulary, max_jobs: int) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.caches = [kernels.new_cache(layer, blocks) for layer in decoder.layers]
        self._forward = kernels.bind(decoder, self.caches)
        self._vocab_size = vocabulary.size
        self._sampler = Sampler(kernels)
        self._scorer = Scorer(kernels, vocabulary)
        self._threads = torch.get_num_threads()
        # A step's download has been read by the time that the next one begins.
        self._pinned = torch.empty(
            max_jobs * _MOST_DOWNLOADED, dtype=torch.float32, pin_memory=kernels.device.type == "cuda"
        )
        self._warm_up()

    def pack(self, chunks: list[Chunk[Job]], drafts: dict[Job, list[int]], in_flight: Choice | None = None) -> Work:
        spans, turns, rows = [], [], 0
        for chunk in chunks:
            draft, own, new = drafts.get(chunk.job, []), chunk.job.sequence, chunk.lengths[0]
            turns.append(turn := Turn(chunk, own.computed + new, rows, own.scored_by(new), draft))
            scored = len(turn.scored_ids)
            for sequence, length in zip(chunk.job.sequences, chunk.lengths, strict=True):
                if length:
                    spans.append(_span(chunk.job, sequence, length, scored + chunk.samples, draft))
                rows, scored = rows + scored + chunk.samples + len(draft), 0
        batch = Batch.pack(spans, self.kernels.block_size, self.kernels.device)
        if in_flight:
            _fill_in_awaited(batch, chunks, in_flight)
        return Work(batch, turns)

    @torch.inference_mode()
    def forward(self, work: Work) -> Tensor:
        self.kernels.use_threads(self._threads)
        return self._forward(work.batch)[:, : self._vocab_size]

    @torch.inference_mode()
    def choose(self, logits: Tensor, turns: list[Turn]) -> Choice:
        for turn in turns:
            if turn.scored_ids:
                self._score_prompt(turn, logits[turn.first_row : turn.row])
        asked = _ask_chains([turn for turn in turns if turn.draws])
        if not asked:
            return Choice(turns, [], None, Download([], self._pinned))
        drawing = [turn for turn, _ in asked]
        tables = self._draw(logits, drawing, [row for _, row in asked])
        return Choice(turns, drawing, tables[0], Download(tables, self._pinned))

    def collect(self, choice: Choice) -> None:
        """Fills in the turns."""
        if not choice.drawing:
            return
        drawn, *scores = choice.download.wait()
        for turn, row in zip(choice.drawing, drawn, strict=True):
            turn.drawn = Drawn.read(row)
            turn.met_nan |= turn.drawn.token_id == NO_TOKEN
        for table in scores:
            for turn, row in zip(filter(_wants_logprobs, choice.drawing), table, strict=True):
                turn.logprob = self._scorer.entry(row, turn.job.sampling.logprobs or 0)
                turn.met_nan |= turn.logprob is None

    def _score_prompt(self, turn: Turn, logits: Tensor) -> None:
        entries = self._scorer.score(logits, turn.scored_ids, [turn.job.sampling.prompt_logprobs or 0] * len(logits))
        turn.prompt_logprobs = [entry for entry in entries if entry]
        turn.met_nan = len(turn.prompt_logprobs) < len(entries)

    def _draw(self, logits: Tensor, turns: list[Turn], rows: list[Row]) -> list[Tensor]:
        scored = [index for index, turn in enumerate(turns) if _wants_logprobs(turn)]
        if not scored:
            return [self._sampler.draw(_guided(logits, turns), rows)]
        raw = _rows(logits, [turns[index].row for index in scored])  # A copy: the sampler overwrites.
        drawn = self._sampler.draw(_guided(logits, turns), rows)
        most = max(turn.job.sampling.logprobs or 0 for turn in turns)
        return [drawn, self._scorer.measure(raw, _rows(drawn, scored)[:, 0].long(), most)]

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Compile or load the kernels now, and not while the first job waits."""
        batch = Batch.pack([Span([0] * 8, 0, [0], 1)], self.kernels.block_size, self.kernels.device)
        logits = self.forward(Work(batch, []))
        for allowed in (None, bits_of([0], self._vocab_size)):  # The second is sampled in float32.
            for knobs in (RowSettings(top_k=2), RowSettings(typical_p=0.5, min_keep=self._vocab_size)):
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


def _fill_in_awaited(batch: Batch, chunks: list[Chunk[Job]], in_flight: Choice) -> None:
    """Copy the tokens that the last step is drawing over their stand-ins, without their leaving the device."""
    row_of = {turn.job: row for row, turn in enumerate(in_flight.drawing)}
    spans = [(chunk, length) for chunk in chunks for length in chunk.lengths]
    ends = zip(spans, accumulate(length for _, length in spans), strict=True)
    moves = [(end - 1, row_of[chunk.job]) for (chunk, _), end in ends if chunk.samples and chunk.job.awaits_token]
    if moves and in_flight.drawn is not None:
        places, rows = upload_indices(moves, batch.token_ids.device).unbind(1)
        batch.token_ids[places] = in_flight.drawn[rows, 0].long()


def _wants_logprobs(turn: Turn) -> bool:
    return turn.job.sampling.logprobs is not None


def _rows(table: Tensor, rows: list[int]) -> Tensor:
    return table[upload_indices(rows, table.device)]


def _guided(logits: Tensor, turns: list[Turn]) -> Tensor:
    """One row for each turn, steered away from its negative prompt if it has one."""
    own = logits if len(turns) == len(logits) else _rows(logits, [turn.row for turn in turns])
    if guided := [index for index, turn in enumerate(turns) if len(turn.job.sequences) > 1]:
        own, negative = own.float(), _rows(logits, [turns[index].row + 1 for index in guided]).float()
        places = upload_indices(guided, own.device)
        own[places] = guide(own[places], negative, [turns[index].job.sampling.guidance_scale or 0 for index in guided])
    return own
