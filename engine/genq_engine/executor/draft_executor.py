"""Runs the draft model on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from genq_engine.core.speculation.draft_model import DraftInput, Prediction
from genq_engine.executor.hardware import use_device
from genq_engine.executor.model_runner import ModelRunner
from genq_engine.executor.rows_ahead import row_ahead
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Span
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.row_settings import RowSettings
from genq_protocol import JobFailed

# A draft model knows its best tokens better than its tail. At a lower temperature it leaves them only when the seeded
# number is high, and so it matches the job's draw more often.
_TEMPERATURE_SCALE = 0.5
_ANY_TOKEN = 0


class DraftModelExecutor(ModelRunner):
    """A `DraftExecutor`. It draws with the job's settings and seeded numbers, so that the two agree more often.

    The two models may pad their vocabularies to different sizes.
    """

    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int, vocab_size: int, target_size: int) -> None:
        super().__init__(decoder, kernels, blocks, min(vocab_size, target_size))
        self._target_size = target_size

    def compute(self, inputs: list[DraftInput]) -> None:
        self._forward(inputs, logit_rows=0)

    @torch.inference_mode()
    def predict(self, inputs: list[DraftInput]) -> list[Prediction | None]:
        logits = self._forward(inputs, logit_rows=1)
        rows = [_sampler_row(each) for each in inputs]
        predictions = self.draw(logits, [row or Row(RowSettings(top_k=1)) for row in rows])
        return [prediction if row else None for row, prediction in zip(rows, predictions, strict=True)]

    def draw(self, logits: Tensor, rows: list[Row]) -> list[Prediction | None]:
        if self.vocab_size < self._target_size:  # A job's masks and edits cover the target's whole vocabulary.
            logits = functional.pad(logits, (0, self._target_size - self.vocab_size), value=-math.inf)
        probabilities = logits.softmax(dim=1, dtype=torch.float32)  # The sampler may overwrite the logits.
        drawn = self.sampler.draw(logits, rows)
        confidences = probabilities.gather(1, drawn[:, :1].long())
        return [
            None if math.isnan(probability + confidence) else Prediction(int(token_id), confidence)
            for token_id, probability, confidence in torch.cat([drawn, confidences], dim=1).tolist()
        ]

    def _forward(self, inputs: list[DraftInput], logit_rows: int) -> Tensor:
        use_device(self.kernels.device)
        spans = [Span(self._within_vocabulary(each.token_ids), each.start, each.blocks, logit_rows) for each in inputs]
        return self.run(self.batch_of(spans))

    def _within_vocabulary(self, token_ids: list[int]) -> list[int]:
        return [token_id if token_id < self.vocab_size else _ANY_TOKEN for token_id in token_ids]


def _sampler_row(draft_input: DraftInput) -> Row | None:
    """A grammar applies only to the first guess, and penalties do not count guesses. None if no token is allowed."""
    job, ahead = draft_input.job, draft_input.ahead
    try:
        row = row_ahead(job, job.chain.next_row(), ahead) if ahead else job.next_row()
    except JobFailed:
        return None
    return row._replace(settings=row.settings._replace(temperature=_TEMPERATURE_SCALE * row.settings.temperature))
