"""The CPU's kernels for the sampler."""

from torch import Tensor

from genq_engine.kernels.batch import Summary
from genq_engine.kernels.cpu import logits as passes
from genq_engine.kernels.cpu import top_k
from genq_engine.kernels.reference import Kernels


class CpuSamplingKernels(Kernels):
    logits_at_once = 2**20  # Larger copies overflow the CPU's cache, and their pages are freed after each use.

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return top_k.top_k(logits.contiguous(), k)

    def remove_disallowed(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        passes.remove_disallowed(logits, rows, allowed.contiguous())

    def summarise(self, logits: Tensor) -> Summary:
        return passes.summarise(logits.float().contiguous())

    def draw(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        return passes.draw(logits.float().contiguous(), draws.float().contiguous())
