"""The CPU's kernels for the sampler."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from genq_engine.kernels.chain.edits import Edit, JoinedEdits
from genq_engine.kernels.chain.saturation import REMOVED
from genq_engine.kernels.chain.settings import BatchSettings, FilterSettings
from genq_engine.kernels.chain.shortlists import Candidates
from genq_engine.kernels.cpu import edits
from genq_engine.kernels.cpu import logits as by_row
from genq_engine.kernels.reference import Kernels


class CpuSamplingKernels(Kernels):
    def sample(self, logits: Tensor, settings: Sequence[FilterSettings]) -> Tensor:
        return by_row.sample(logits, settings)

    def run_filters(self, logits: Tensor, settings: Sequence[FilterSettings]) -> Iterator[Candidates]:
        kept = torch.full(logits.shape, REMOVED, dtype=torch.float32)
        by_row.sample(logits, settings, kept)
        yield Candidates(list(range(len(settings))), BatchSettings(settings, self.device), kept, None)

    def log_probabilities(self, logits: Tensor, token_ids: Tensor, top_count: int) -> Tensor:
        return by_row.log_probabilities(logits, token_ids, top_count)

    def remove_disallowed(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        edits.remove_disallowed(logits, rows, allowed.contiguous())

    def apply_edits(self, logits: Tensor, stages: Sequence[Mapping[int, Edit]]) -> None:
        edits.apply_edits(logits, JoinedEdits.of(stages))
