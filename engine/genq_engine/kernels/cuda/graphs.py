"""Replays small steps from CUDA graphs, which launch a whole forward pass in one call.

A graph is chosen by the step's number of tokens alone, so drafts and short prompts use the same graphs as decoding.
Every graph is recorded while the engine loads.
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
from genq_engine.kernels.cuda.padding import PaddedBatch, bucket_sizes, new_tables
from genq_engine.kernels.reference import Forward, Kernels


class Graphs:
    def __init__(self, forward: Forward, padded: list[PaddedBatch], recorder: Recorder) -> None:
        """`padded` has a batch for each size that gets a graph, smallest first."""
        self._forward = forward
        self._padded = padded
        self._sizes = [len(each.batch.token_ids) for each in padded]
        self._logits = torch.empty_like(forward(padded[-1].batch))
        # The largest graph is recorded first, so that the others fit in the memory that it used.
        self._replays = [recorder.record(partial(self._run, each.batch)) for each in reversed(padded)]
        self._replays.reverse()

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
    """Return `forward` with graphs for its small steps, or unchanged with a warning if graphs cannot serve it.

    Call this before any job holds a block, because it writes to block 0.
    """
    sizes = bucket_sizes(limits.replayed_tokens)
    table_width = -(-limits.context // kernels.block_size)
    tables = new_tables(sizes[-1], table_width, kernels.device)
    padded = []
    # Every size is checked, because a mixture of experts may use another algorithm for more tokens.
    for size in sizes:
        candidate = PaddedBatch(size, tables)
        if recorder.waits_for_card(partial(forward, candidate.batch)):
            break
        padded.append(candidate)
    if len(padded) < 2:
        return _without_graphs(forward, "its forward pass reads values back from the card")

    graphs = Graphs(forward, padded, recorder)
    # Two tokens fill a bucket exactly, so most products are rounded in the same way with and without a graph.
    # Only the second token needs logits, so the comparison fails if the graph returns the wrong row.
    test_batch = Batch.pack([Span([1, 2], 0, [0], 1)], kernels.block_size, kernels.device)
    if not is_close(graphs(test_batch), forward(test_batch)):
        return _without_graphs(forward, "replaying its forward pass gave other logits")
    return graphs


def _without_graphs(forward: Forward, reason: str) -> Forward:
    warnings.warn(f"This model runs without CUDA graphs, and so decodes more slowly: {reason}.", stacklevel=1)
    return forward
