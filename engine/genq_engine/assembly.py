"""Loads a model, and builds an engine's parts to suit it and the machine."""

from typing import NamedTuple

import torch

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.scheduler import Scheduler
from genq_engine.core.speculation.costs import Costs
from genq_engine.core.speculation.draft_model import DraftModel
from genq_engine.core.speculation.speculator import Speculator
from genq_engine.executor.draft_loading import LoadedDraft, load_draft
from genq_engine.executor.hardware import (
    StepSizes,
    break_even_context,
    choose_device,
    count_blocks,
    default_threads,
    size_steps,
    use_device,
)
from genq_engine.executor.model_executor import ModelExecutor
from genq_engine.executor.profiling import working_memory
from genq_engine.executor.timing import measure_pass_cost
from genq_engine.frontend.loading.failures import explained
from genq_engine.kernels import choose_kernels
from genq_engine.kernels.batch import StepLimits
from genq_engine.models.checkpoint import Checkpoint, load_checkpoint
from genq_engine.models.decoder import build_decoder
from genq_engine.settings import EngineSettings


class Parts(NamedTuple):
    checkpoint: Checkpoint
    scheduler: Scheduler[Job]
    executor: ModelExecutor
    speculator: Speculator
    overlaps: bool


def assemble(settings: EngineSettings) -> Parts:
    device = choose_device(settings.device)
    use_device(device)
    threads = settings.threads or default_threads()
    torch.set_num_threads(threads)
    with explained(settings.model, settings.revision):
        checkpoint, model = load_checkpoint(settings, device)
        kernels = choose_kernels(device, model.dtype)
        kernels.use_threads(threads)  # Starting numba resets OpenMP's thread count to all the cores.
    sizes = size_steps(settings, device, checkpoint.vocabulary.size)
    limits = StepLimits(checkpoint.max_context, sizes.replayed_tokens)
    draft = None
    if settings.draft_model:
        draft = load_draft(settings.draft_model, checkpoint, choose_kernels(device, model.dtype), limits)

    with explained(settings.model, settings.revision):
        parameters = model.num_parameters(exclude_embeddings=True)
        decoder = build_decoder(model, kernels, checkpoint.max_context)
        if checkpoint.images:
            checkpoint.images.tower.use_kernels(kernels)
        kernels.prepare(decoder.layers, limits)

        step_memory = working_memory(decoder, kernels, checkpoint, sizes, draft)
        cached_layers = decoder.layers + draft.decoder.layers if draft else decoder.layers
        blocks = count_blocks(settings, cached_layers, kernels, checkpoint.max_context, step_memory)

        pool = BlockPool(blocks, kernels.block_size)
        break_even = break_even_context(parameters, decoder.layers)
        scheduler = Scheduler[Job](pool, sizes.max_jobs, sizes.chunk_size, sizes.max_scored, break_even)
        executor = ModelExecutor(decoder, kernels, pool.size, checkpoint.vocabulary, sizes.max_draws)
        draft_model = _draft_model(draft, executor, pool, sizes) if draft else None
        return Parts(checkpoint, scheduler, executor, Speculator(pool, sizes.draft_budget, draft_model), sizes.overlaps)


def _draft_model(draft: LoadedDraft, target: ModelExecutor, pool: BlockPool, sizes: StepSizes) -> DraftModel:
    executor = draft.new_executor(pool.size)
    costs = Costs(
        target=measure_pass_cost(target, sizes.draft_budget),
        draft=measure_pass_cost(executor, sizes.draft_budget),
        draft_break_even=draft.break_even,
    )
    return DraftModel(executor, costs, pool, draft.max_context, sizes.chunk_size)
