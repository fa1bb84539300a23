"""Replays small steps from CUDA graphs, which launch a whole forward pass in one call.

Graphs go by a step's number of tokens, whatever their spans, so drafts and short prompts use them as decoding does.
All are recorded while the engine loads, and none while it serves.
"""

import warnings
from bisect import bisect_left
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from genq_engine.kernels.batch import Batch, Span, StepLimits
from genq_engine.kernels.cuda.attention import is_narrow
from genq_engine.kernels.cuda.capture import Recorder
from genq_engine.kernels.cuda.check import is_close
from genq_engine.kernels.cuda.padding import PaddedBatch, bucket_sizes
from genq_engine.kernels.reference import Forward, Kernels


class Graphs:
    def __init__(self, forward: Forward, padded: list[PaddedBatch], recorder: Recorder) -> None:
        """`padded` is in order of size."""
        self._forward = forward
        self._padded = padded
        self._sizes = [len(each.batch.token_ids) for each in padded]
        self._logits = torch.empty_like(forward(padded[-1].batch))
        # Largest first, so that the rest fit in the memory that it used.
        self._replays = [recorder.record(partial(self._run, each.batch)) for each in reversed(padded)][::-1]

    def __call__(self, batch: Batch) -> Tensor:
        bucket = bisect_left(self._sizes, len(batch.token_ids))
        if bucket == len(self._sizes) or batch.embedded or not is_narrow(batch):
            return self._forward(batch)
        self._padded[bucket].fill(batch)
        self._replays[bucket]()
        return self._logits[: len(batch.logit_rows)]

    def _run(self, padded: Batch) -> None:
        self._logits[: len(padded.token_ids)].copy_(self._forward(padded))


@torch.inference_mode()
def with_graphs(forward: Forward, kernels: Kernels, limits: StepLimits, recorder: Recorder) -> Forward:
    """Call it before any job holds a block: its trial writes to the first."""
    sizes, width = bucket_sizes(limits.replayed_tokens), -(-limits.context // kernels.block_size)
    tables = torch.zeros(sizes[-1], width, dtype=torch.int64, device=kernels.device)
    # Each size is tried, since a mixture of experts may be computed in another way for more tokens.
    every_size = (PaddedBatch(size, tables) for size in sizes)
    padded = list(takewhile(lambda each: not recorder.waits_for_card(partial(forward, each.batch)), every_size))
    # It fills a bucket, so that most of its products are rounded in the same way with and without a graph.
    # Its first token has no logits, so that a mix-up of rows shows.
    trial = Batch.pack([Span([1, 2], 0, [0], 1)], kernels.block_size, kernels.device)
    if len(padded) < 2:
        reason = "its forward pass reads values back from the card"
    elif is_close((graphs := Graphs(forward, padded, recorder))(trial), forward(trial)):
        return graphs
    else:
        reason = "replaying its forward pass gave other logits"
    warnings.warn(f"This model runs without CUDA graphs, and so decodes more slowly: {reason}.", stacklevel=1)
    return forward
