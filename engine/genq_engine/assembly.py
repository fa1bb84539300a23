"""Loads a model, and builds an engine's parts to suit it and the machine."""

import torch

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.scheduler import Scheduler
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
from genq_engine.frontend.loading.failures import explained
from genq_engine.kernels import choose_kernels
from genq_engine.kernels.batch import StepLimits
from genq_engine.models.checkpoint import Checkpoint, load_checkpoint
from genq_engine.models.decoder import build_decoder
from genq_engine.settings import EngineSettings


def assemble(settings: EngineSettings) -> tuple[Checkpoint, Scheduler[Job], ModelExecutor, StepSizes]:
    device = choose_device(settings.device)
    use_device(device)
    threads = settings.threads or default_threads()
    torch.set_num_threads(threads)
    with explained(settings.model, settings.revision):
        checkpoint, model = load_checkpoint(settings, device)
        kernels = choose_kernels(device, model.dtype)
        kernels.use_threads(threads)  # Starting numba resets OpenMP's thread count to all the cores.
        parameters = model.num_parameters(exclude_embeddings=True)
        decoder = build_decoder(model, kernels, checkpoint.max_context)
        if checkpoint.images:
            checkpoint.images.tower.use_kernels(kernels)

        sizes = size_steps(settings, device, checkpoint.vocabulary.size)
        kernels.prepare(decoder.layers, StepLimits(checkpoint.max_context, sizes.replayed_tokens))
        step_memory = working_memory(decoder, kernels, checkpoint, sizes)
        blocks = count_blocks(settings, decoder.layers, kernels, checkpoint.max_context, step_memory)

        pool = BlockPool(blocks, kernels.block_size)
        break_even = break_even_context(parameters, decoder.layers)
        scheduler = Scheduler[Job](pool, sizes.max_jobs, sizes.chunk_size, sizes.max_scored, break_even)
        executor = ModelExecutor(decoder, kernels, pool.size, checkpoint.vocabulary, sizes.max_jobs)
        return checkpoint, scheduler, executor, sizes
