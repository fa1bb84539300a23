"""Times a model's forward passes while the engine loads, so that drafts can be sized to suit the machine."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import accumulate

import torch

from genq_engine.core.speculation.costs import PassCost
from genq_engine.executor.model_runner import ModelRunner
from genq_engine.kernels.batch import Span
from genq_engine.sampling.chain import Row
from genq_engine.sampling.row_settings import RowSettings

Clock = Callable[[], float]

_ROUNDS = 3  # Each size keeps its best time. A size's first pass may also compile and record.
_BOUND_BY_ARITHMETIC = 2.5  # Once a pass takes this many times as long as the quickest, its round ends.
_USUAL_ROW = Row(RowSettings(top_k=40, top_p=0.95, temperature=0.8))


def measure_pass_cost(runner: ModelRunner, most_tokens: int, clock: Clock = time.perf_counter) -> PassCost:
    """Call this before any job holds a block, because it writes to block 0."""
    best: dict[int, float] = {}
    for _ in range(_ROUNDS):
        sizes = []
        for tokens in _sizes(most_tokens):
            sizes.append(tokens)
            best[tokens] = min(best.get(tokens, math.inf), _time_pass(runner, tokens, clock))
            if best[tokens] > _BOUND_BY_ARITHMETIC * min(best.values()):
                break
    # A pass cannot take longer than a larger one. If it did, something else was using the machine.
    from_largest = list(accumulate((best[tokens] for tokens in reversed(sizes)), min))
    return PassCost(sizes, from_largest[::-1])


def _sizes(most_tokens: int) -> Iterator[int]:
    """1, 2, 4, 6, 8, 12, 16, 24 and so on."""
    yield from (1, 2)
    size = 4
    while size < most_tokens:
        yield from (size, size * 3 // 2)
        size *= 2
    yield size


@torch.inference_mode()
def _time_pass(runner: ModelRunner, tokens: int, clock: Clock) -> float:
    began = clock()
    # The tokens differ, so that a mixture of experts reads as many experts as it would for a real text.
    spans = [Span([index * runner.vocab_size // tokens], start=0, blocks=[0], logits=1) for index in range(tokens)]
    logits = runner.run(runner.batch_of(spans))
    runner.sampler.sample(logits, [_USUAL_ROW] * tokens)  # This waits for the device.
    return clock() - began
