"""Takes a step's chunks through the model and the sampler."""

from typing import NamedTuple

import torch

from genq_engine.job import Job
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.sampler import Sampler, SamplerSettings
from genq_engine.scheduling.scheduler import Chunk


class Work(NamedTuple):
    """A copy of all that a step needs, so that jobs may change while it runs."""

    batch: Batch
    settings: list[SamplerSettings]  # This and `positions` have one entry per row of logits.
    positions: list[int]


class Runner:
    def __init__(self, decoder: Decoder, kernels: Kernels, blocks: int) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.caches = [kernels.new_cache(layer, blocks) for layer in decoder.layers]
        self._sampler = Sampler(kernels.top_k)
        self._threads = torch.get_num_threads()
        self._warm_up()

    def pack(self, chunks: list[Chunk[Job]]) -> Work:
        spans = []
        for chunk in chunks:
            sequence = chunk.job.sequence
            token_ids = sequence.token_ids[sequence.computed : sequence.computed + chunk.length]
            spans.append(Span(token_ids, sequence.computed, sequence.blocks, int(chunk.samples)))
        sampling = [chunk.job for chunk in chunks if chunk.samples]
        return Work(
            Batch.pack(spans, self.kernels.block_size, self.kernels.device),
            [job.sampler_settings for job in sampling],
            [job.completion_tokens for job in sampling],
        )

    @torch.inference_mode()
    def run(self, work: Work) -> list[int]:
        self.kernels.use_threads(self._threads)
        logits = self.decoder(work.batch, self.caches)
        return self._sampler.sample(logits, work.settings, work.positions)

    def _warm_up(self) -> None:
        """Compile or load the kernels now, and not while the first job waits."""
        batch = Batch.pack([Span([0] * 8, 0, [0], 1)], self.kernels.block_size, self.kernels.device)
        self.run(Work(batch, [SamplerSettings(temperature=1, top_k=2, top_p=1, min_p=0, seed=0)], [0]))
