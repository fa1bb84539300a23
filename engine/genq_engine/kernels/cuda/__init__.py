"""An NVIDIA card's kernels: Triton, with cuBLAS for matrix products, and CUDA graphs for small steps."""

import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm, StepLimits
from genq_engine.kernels.cuda import attention, elementwise, top_k
from genq_engine.kernels.cuda import cache as paged
from genq_engine.kernels.cuda import logits as passes
from genq_engine.kernels.cuda.capture import Recorder
from genq_engine.kernels.cuda.card import Card
from genq_engine.kernels.cuda.check import check_kernels
from genq_engine.kernels.cuda.graphs import with_graphs
from genq_engine.kernels.reference import Forward, Kernels, Model


class CudaKernels(Kernels):
    """The kernels take raw addresses, so this class makes every tensor contiguous. No method waits for the GPU."""

    logits_at_once = 2**24  # Ranking takes tens of bytes for each logit, and the KV cache loses that memory.
    finds_nucleus_unranked = True

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card) -> None:
        super().__init__(device, dtype)
        self._card = card
        self._limits: StepLimits | None = None

    def prepare(self, layers: list[AttentionLayer], limits: StepLimits) -> None:
        check_kernels(self, layers)
        self._limits = limits

    def bind(self, decoder: Model, caches: list[LayerCache]) -> Forward:
        forward = super().bind(decoder, caches)
        if self._limits and self._limits.replayed_tokens:
            return with_graphs(forward, self, self._limits, Recorder(self.device))
        return forward

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        return elementwise.add_norm(x.contiguous(), residual, norm)

    def gate(self, gate_up: Tensor) -> Tensor:
        return elementwise.gate(gate_up.contiguous())

    def rotate_and_store(
        self,
        qkv: Tensor,
        rope: Tensor,
        qk_norms: tuple[Norm, Norm] | None,
        layer: AttentionLayer,
        cache: LayerCache,
        batch: Batch,
    ) -> Tensor:
        return paged.rotate_and_store(qkv.contiguous(), rope, qk_norms, layer, cache, batch)

    def store(self, key: Tensor, value: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> None:
        paged.store(torch.cat([key, value], dim=1).to(self.dtype).contiguous(), layer, cache, batch)

    def attend(self, query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
        out = attention.attend(query.to(self.dtype).contiguous(), layer, cache, batch, self.block_size, self._card)
        return out.to(query.dtype)

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k * top_k.GROUP > logits.shape[1]:
            return super().top_k(logits, k)
        return top_k.top_k(_with_contiguous_rows(logits), k)

    def keep_nucleus(self, logits: Tensor, top_p: Tensor) -> None:
        if logits.dtype != torch.float32 or logits.stride(1) != 1:
            raise ValueError("The logits must be rows of float32.")
        passes.keep_nucleus(logits, top_p)

    def draw(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        return passes.draw(logits.float().contiguous(), draws)


def _with_contiguous_rows(logits: Tensor) -> Tensor:
    """Gaps between rows are allowed, so logits that were sliced from a wider output layer need no copy."""
    return logits if logits.stride(1) == 1 else logits.contiguous()
