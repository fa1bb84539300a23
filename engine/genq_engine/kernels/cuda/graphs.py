"""Replays small steps from CUDA graphs, which launch a whole forward pass in one call.

Graphs go by a step's number of tokens, whatever their spans, so drafts and short prompts use them as decoding does.
All are recorded while the engine loads, and none while it serves.
"""

import warnings
from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from genq_engine.kernels.batch import Batch, Span, StepLimits
from genq_engine.kernels.cuda.attention import is_narrow
from genq_engine.kernels.cuda.capture import Recorder
from genq_engine.kernels.cuda.check import is_close
from genq_engine.kernels.cuda.padding import PaddedBatch, bucket_sizes
from genq_engine.kernels.reference import Forward, Kernels


class Graphs:
    def __init__(self, forward: Forward, kernels: Kernels, limits: StepLimits, recorder: Recorder) -> None:
        self._forward = forward
        self._sizes = bucket_sizes(limits.replayed_tokens)
        # A job may hold blocks for drafts, but none past the context.
        width = -(-limits.context // kernels.block_size)
        tables = torch.zeros(self._sizes[-1], width, dtype=torch.int64, device=kernels.device)
        self._padded = [PaddedBatch(size, tables) for size in self._sizes]
        self._logits = torch.empty_like(forward(self._padded[-1].batch))
        # Largest first, so that the rest fit in the memory that it used.
        self._replays = [recorder.record(partial(self._run, each.batch)) for each in reversed(self._padded)][::-1]

    def __call__(self, batch: Batch) -> Tensor:
        bucket = bisect_left(self._sizes, len(batch.token_ids))
        if bucket == len(self._sizes) or batch.embedded or not is_narrow(batch):
            return self._forward(batch)
        self._padded[bucket].fill(batch)
        self._replays[bucket]()
        return self._logits[: len(batch.logit_rows)]

    def agree_with_forward(self, batch: Batch) -> bool:
        """A model whose Python code acts on its input's values would replay what it did for the padding."""
        replayed = self(batch).clone()
        padded = self._padded[bisect_left(self._sizes, len(batch.token_ids))].batch
        return is_close(replayed, self._forward(padded)[: len(replayed)])

    def _run(self, padded: Batch) -> None:
        self._logits[: len(padded.token_ids)].copy_(self._forward(padded))


@torch.inference_mode()
def with_graphs(forward: Forward, kernels: Kernels, limits: StepLimits, recorder: Recorder) -> Forward:
    """Call it before any job holds a block: its trial writes to the first."""
    length = min(3, limits.context, limits.replayed_tokens)
    trial = Batch.pack([Span(list(range(1, length + 1)), 0, [0], length)], kernels.block_size, kernels.device)
    forward(trial)  # Compiling and loading kernels may wait for the card.
    if recorder.waits_for_card(lambda: forward(trial)):
        reason = "its forward pass reads values back from the card"
    elif (graphs := Graphs(forward, kernels, limits, recorder)).agree_with_forward(trial):
        return graphs
    else:
        reason = "replaying its forward pass gave other logits"
    warnings.warn(f"This model runs without CUDA graphs, and so decodes more slowly: {reason}.", stacklevel=1)
    return forward
