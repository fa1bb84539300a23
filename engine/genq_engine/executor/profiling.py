"""Finds how much of a GPU's memory the worst step takes, so that the KV cache can have the rest."""

import gc
import math
from collections.abc import Callable

import torch
from PIL import Image

from genq_engine.core.speculation.draft_model import SHORT_LAG
from genq_engine.executor.draft_executor import DraftModelExecutor
from genq_engine.executor.draft_loading import LoadedDraft
from genq_engine.executor.hardware import StepSizes, free_memory, in_gib
from genq_engine.executor.model_executor import ModelExecutor
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Span
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.models.decoder import Decoder
from genq_engine.sampling.chain import Row
from genq_engine.sampling.restrictions import bits_of
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.sampler import guide
from genq_engine.sampling.scoring import Scorer
from genq_engine.vision.tower import Tower
from genq_protocol import ModelError

_LARGE_IMAGE = (4096, 4096)


def working_memory(
    decoder: Decoder, kernels: Kernels, checkpoint: Checkpoint, sizes: StepSizes, draft: LoadedDraft | None = None
) -> int:
    """The bytes for the worst step and its drafting, plus those for a large image, which may be encoded meanwhile."""
    device, images = kernels.device, checkpoint.images
    if device.type != "cuda":  # On a CPU, the KV cache leaves most of the memory free anyway.
        return 0
    free = free_memory(device)
    try:
        for_steps = _taken_by(lambda: run_worst_step(decoder, kernels, checkpoint, sizes), device)
        if draft:
            for_steps += _taken_by(lambda: run_worst_drafting(draft, sizes), device)
        return for_steps + (_taken_by(lambda: encode_large_image(images.tower), device) if images else 0)
    except torch.OutOfMemoryError as error:
        raise ModelError(
            f"its weights leave {in_gib(free)} of {device} free, which is too little for a step of {sizes.max_jobs} "
            f"jobs and {sizes.chunk_size} prompt tokens. Lower --max-jobs or --chunk-size."
        ) from error


@torch.inference_mode()
def run_worst_step(decoder: Decoder, kernels: Kernels, checkpoint: Checkpoint, sizes: StepSizes) -> ModelExecutor:
    """Run a full chunk of scored prompts, beside a full batch of guided jobs with log-probabilities and every filter.

    The KV cache is a single block, which every token shares. The executor is returned to keep its graphs in memory.
    """
    vocabulary = checkpoint.vocabulary
    jobs = sizes.max_draws
    scored = min(sizes.max_scored, sizes.chunk_size)
    executor = ModelExecutor(decoder, kernels, 1, vocabulary, jobs)

    decoding = [Span([0], start=0, blocks=[0], logits=1)] * 2 * jobs  # A guided job has two sequences.
    prompts = _prompt_spans(sizes.chunk_size, scored, checkpoint.max_context, kernels.block_size)
    logits = executor.run(executor.batch_of(decoding + prompts))

    scorer = Scorer(kernels, vocabulary)
    token_ids = logits.new_zeros(len(logits), dtype=torch.int64)
    scorer.measure(logits[-scored:], token_ids[:scored], 1)

    raw = logits[:jobs].clone()
    own = logits[:jobs].float()
    negative = logits[jobs : 2 * jobs].float()
    executor.sampler.draw(guide(own.clone(), negative, [2.0] * jobs), [_costliest_row(vocabulary.size)] * jobs)
    scorer.measure(raw, token_ids[:jobs], 1)
    return executor


@torch.inference_mode()
def run_worst_drafting(draft: LoadedDraft, sizes: StepSizes) -> DraftModelExecutor:
    """Catch up on a full chunk, and guess for as many jobs as a step with drafts can have."""
    executor = draft.new_executor(blocks=1)
    jobs = min(sizes.max_jobs, sizes.draft_budget)
    tokens = max(sizes.chunk_size, jobs * (SHORT_LAG + 1))
    logits = executor.run(executor.batch_of(_prompt_spans(tokens, jobs, draft.max_context, draft.kernels.block_size)))
    executor.draw(logits, [_costliest_row(draft.target_vocab_size)] * jobs)
    return executor


def _costliest_row(vocab_size: int) -> Row:
    every_filter = RowSettings(
        top_n_sigma=9, top_k=vocab_size - 1, typical_p=0.5, top_p=0.5, xtc_threshold=0.1, dynatemp_range=1
    )
    return Row(every_filter, ~bits_of([0], vocab_size))


def _prompt_spans(tokens: int, scored: int, context: int, block_size: int) -> list[Span]:
    """Spans that each end at the end of the context. They have `tokens` tokens in all, and `scored` rows of logits."""
    blocks = [0] * math.ceil(context / block_size)
    spans = []
    for first in range(0, tokens, context):
        length = min(context, tokens - first)
        logit_rows = min(length, max(scored - first, 0))
        spans.append(Span([0] * length, context - length, blocks, logit_rows))
    return spans


@torch.inference_mode()
def encode_large_image(tower: Tower) -> list[torch.Tensor]:
    return list(tower.encode(tower.lay_out(Image.new("RGB", _LARGE_IMAGE))))


def _taken_by(work: Callable[[], object], device: torch.device) -> int:
    """torch keeps the memory that it frees, so the drop in free memory is the peak. It counts other libraries too."""
    before = free_memory(device)
    held = work()
    torch.cuda.synchronize(device)
    taken = before - torch.cuda.mem_get_info(device)[0]
    del held
    gc.collect()
    return max(taken, 0)
