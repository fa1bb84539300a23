"""Finds how much of a card's memory the worst step takes, so that the KV cache can have the rest."""

import gc
from collections.abc import Callable

import torch
from PIL import Image

from genq_engine.executor.hardware import Sizes, free_memory, in_gib
from genq_engine.executor.runner import Runner
from genq_engine.executor.turn import Work
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.sampler import Sampler, guide
from genq_engine.sampling.scoring import Scorer
from genq_engine.vision.tower import Tower
from genq_protocol import ModelError

_LARGE_IMAGE = (4096, 4096)


def working_memory(decoder: Decoder, kernels: Kernels, checkpoint: Checkpoint, sizes: Sizes) -> int:
    """In bytes. An image may be encoded during a step, so the two add up."""
    device, images = kernels.device, checkpoint.images
    if device.type != "cuda":  # A host's cache takes only a small share of its memory.
        return 0
    free = free_memory(device)
    try:
        for_steps = _taken_by(lambda: run_worst_step(decoder, kernels, checkpoint, sizes), device)
        return for_steps + (_taken_by(lambda: encode_large_image(images.tower), device) if images else 0)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"its weights leave {in_gib(free)} of {device} free, which is too little for a step of {sizes.max_jobs} "
            f"jobs and {sizes.chunk_size} prompt tokens. Lower --max-jobs or --chunk-size."
        ) from error


@torch.inference_mode()
def run_worst_step(decoder: Decoder, kernels: Kernels, checkpoint: Checkpoint, sizes: Sizes) -> Runner:
    """A full chunk of scored prompts, beside a full batch of guided jobs with log-probabilities and every filter.

    The cache is a single block, which every token shares. The runner is returned since it holds the graphs.
    """
    vocabulary, context, jobs = checkpoint.vocabulary, checkpoint.max_context, sizes.max_jobs
    runner, table = Runner(decoder, kernels, 1, vocabulary, jobs), [0] * -(-context // kernels.block_size)
    spans, scored = [Span([0], 0, [0], 1)] * 2 * jobs, min(sizes.max_scored, sizes.chunk_size)
    for first in range(0, sizes.chunk_size, context):
        length = min(context, sizes.chunk_size - first)
        spans.append(Span([0] * length, context - length, table, min(length, max(scored - first, 0))))
    logits = runner.forward(Work(Batch.pack(spans, kernels.block_size, kernels.device), []))

    scorer, token_ids = Scorer(kernels, vocabulary), logits.new_zeros(len(logits), dtype=torch.int64)
    scorer.measure(logits[-scored:], token_ids[:scored], 1)
    raw, own, negative = logits[:jobs].clone(), logits[:jobs].float(), logits[jobs : 2 * jobs].float()
    knobs = RowSettings(
        top_n_sigma=9, top_k=vocabulary.size - 1, typical_p=0.5, top_p=0.5, xtc_threshold=0.1, dynatemp_range=1
    )
    row = Row(knobs, ~bits_of([0], vocabulary.size))
    Sampler(kernels).draw(guide(own.clone(), negative, [2.0] * jobs), [row] * jobs)
    scorer.measure(raw, token_ids[:jobs], 1)
    return runner


@torch.inference_mode()
def encode_large_image(tower: Tower) -> list[torch.Tensor]:
    return list(tower.encode(tower.lay_out(Image.new("RGB", _LARGE_IMAGE))))


def _taken_by(work: Callable[[], object], device: torch.device) -> int:
    """torch keeps what it frees, so what the card lacks afterwards is the peak, with all that lies outside torch."""
    before = free_memory(device)
    held = work()
    torch.cuda.synchronize(device)
    taken = before - torch.cuda.mem_get_info(device)[0]
    del held
    gc.collect()
    return max(taken, 0)
