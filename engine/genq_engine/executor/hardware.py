"""Fits the engine to the machine: the device, the threads and the size of the KV cache."""

import math
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer
from genq_engine.settings import EngineSettings
from genq_protocol import ModelError

CGROUP = Path("/sys/fs/cgroup")
# Under cgroup v2 and v1: the file with a container's memory limit, the file with its use, and the entry in that file.
_MEMORY_FILES = [
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
]
# Under cgroup v2 and v1: the files with a container's CPU quota and the quota's period.
_CPU_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]
# How the messages of device errors begin. The first covers cuBLAS too.
_DEVICE_ERRORS = ("CUDA error", "CUDA driver error", "Triton Error [CUDA]")


class _Defaults(NamedTuple):
    max_jobs: int
    chunk_size: int
    draft_budget: int  # A step with up to this many tokens costs little more than a step with one.
    measured_draft_budget: int  # With a draft model, measured costs set the length of drafts, within this.
    memory_share: float  # The share of free memory that goes to the KV cache.
    overlaps: bool


# A worker shares the host's memory with other programs, but has a GPU's memory to itself.
_CPU = _Defaults(
    max_jobs=64, chunk_size=256, draft_budget=18, measured_draft_budget=64, memory_share=0.25, overlaps=False
)
_ACCELERATOR = _Defaults(
    max_jobs=256, chunk_size=2048, draft_budget=128, measured_draft_budget=128, memory_share=0.9, overlaps=True
)
_LEAST_BREAK_EVEN = 2048  # A model that breaks even sooner is so small that its steps are quick anyway.
_SCORED_LOGITS = 2**26  # The most logits that one step computes for `prompt_logprobs`.
_MOST_REPLAYED = 512  # A step with more tokens takes longer to run than to launch, so a graph would gain nothing.


class StepSizes(NamedTuple):
    max_jobs: int
    chunk_size: int  # The most prompt tokens in a step.
    max_scored: int  # The most of those that get log-probabilities.
    draft_budget: int  # Drafts fill a step up to this many tokens.
    replayed_tokens: int  # The largest step that gets a CUDA graph.
    overlaps: bool  # Whether a step may be launched before the last one's tokens are known.

    @property
    def max_draws(self) -> int:
        """The most tokens in one call of the sampler: one for each job, and one for each drafted token."""
        return max(self.max_jobs, self.draft_budget)


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(
            f"There is no device {name!r} here. Choose cpu, or cuda or cuda:N with a GPU and torch's CUDA build. "
            f"({str(error).splitlines()[0][:80]})"
        ) from error
    # The probe's device has the GPU's number, so it means the same GPU on every thread.
    return probe.device if device.type == "cuda" else device


def use_device(device: torch.device) -> None:
    """Triton launches on the calling thread's current GPU, wherever the tensors are. A new thread starts on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def is_device_error(error: BaseException) -> bool:
    """Whether the GPU failed or ran out of memory. The process cannot go on, and perhaps no job is at fault."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and str(error).startswith(_DEVICE_ERRORS)


def default_threads() -> int:
    """One for each core, within a container's CPU quota. With more, the kernel would keep pausing them all."""
    threads = torch.get_num_threads()
    for files in _CPU_FILES:
        if (CGROUP / files[0]).exists():
            quota, period = " ".join((CGROUP / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                threads = min(threads, max(1, int(quota) // int(period)))
    return threads


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for limit_file, stat_file, used in _MEMORY_FILES:
        if not (CGROUP / limit_file).exists():
            continue
        limit = (CGROUP / limit_file).read_text().strip()
        if limit != "max":
            stats = dict(line.split() for line in (CGROUP / stat_file).read_text().splitlines())
            free = min(free, int(limit) - int(stats[used]))
    return free


def in_gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def check_weights_fit(model: torch.nn.Module, device: torch.device) -> None:
    if device.type != "cuda":
        return
    needed = sum(part.nbytes for part in model.parameters())
    if needed > free_memory(device):
        free, total = map(in_gib, torch.cuda.mem_get_info(device))
        raise ModelError(f"its weights need {in_gib(needed)}, and {device} has {free} free of {total}.")


def size_steps(settings: EngineSettings, device: torch.device, vocab_size: int) -> StepSizes:
    defaults = _defaults_for(device)
    max_jobs = settings.max_jobs or defaults.max_jobs
    chunk_size = settings.chunk_size or defaults.chunk_size
    draft_budget = defaults.measured_draft_budget if settings.draft_model else defaults.draft_budget
    return StepSizes(
        max_jobs=max_jobs,
        chunk_size=1 << (chunk_size - 1).bit_length(),  # Rounded up to a power of two.
        max_scored=max(1, _SCORED_LOGITS // vocab_size),
        draft_budget=draft_budget if settings.speculation else 0,
        replayed_tokens=min(max_jobs + defaults.draft_budget, _MOST_REPLAYED) if settings.cuda_graphs else 0,
        overlaps=defaults.overlaps if settings.overlap is None else settings.overlap,
    )


def break_even_context(parameters: int, layers: list[AttentionLayer]) -> int:
    """The context length at which a token's attention costs as much as its matrix products."""
    per_context_token = sum(2 * layer.heads * layer.head_dim for layer in layers if not layer.window)
    return max(_LEAST_BREAK_EVEN, parameters // max(per_context_token, 1))


def count_blocks(
    settings: EngineSettings, layers: list[AttentionLayer], kernels: Kernels, max_context: int, working_memory: int
) -> int:
    """The size of the KV cache, which must leave `working_memory` bytes free."""
    defaults = _defaults_for(kernels.device)
    block_bytes = sum(part.nbytes for layer in layers for part in kernels.new_cache(layer, 1))
    free = free_memory(kernels.device)
    if settings.kv_cache_tokens:
        blocks = math.ceil(settings.kv_cache_tokens / kernels.block_size)
    else:
        jobs = max(settings.max_jobs or 0, defaults.max_jobs)
        most_useful = jobs * math.ceil(max_context / kernels.block_size)
        affordable = int((free - working_memory) * defaults.memory_share) // block_bytes
        blocks = max(1, min(affordable, most_useful))
    if blocks * block_bytes + working_memory > free:
        for_steps = f", a step up to {in_gib(working_memory)} more" if working_memory else ""
        raise ModelError(
            f"a KV cache of {blocks * kernels.block_size} tokens needs {in_gib(blocks * block_bytes)}{for_steps}, "
            f"and {in_gib(free)} is free."
        )
    return blocks


def _defaults_for(device: torch.device) -> _Defaults:
    return _ACCELERATOR if device.type == "cuda" else _CPU
