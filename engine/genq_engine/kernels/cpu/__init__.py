"""The CPU's kernels, which numba and LLVM compile for this machine."""

import numba
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.cpu import attention, elementwise
from genq_engine.kernels.cpu import cache as paged
from genq_engine.kernels.cpu.inner_loop import Layout
from genq_engine.kernels.cpu.linear import PackedLinear
from genq_engine.kernels.cpu.replay import Replayer
from genq_engine.kernels.cpu.sampling import CpuSamplingKernels
from genq_engine.kernels.cpu.targets import HOST, Target
from genq_engine.kernels.reference import Embedding, Forward, Linear, Model


class CpuKernels(CpuSamplingKernels):
    """The kernels take raw addresses, so this class makes every tensor contiguous first."""

    def __init__(self, dtype: torch.dtype, target: Target = HOST.target) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.block_size = target.block_size
        self._target = target
        self._cache_layout = Layout(target, dtype, target.block_size)

    def use_threads(self, threads: int) -> None:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        super().use_threads(threads)

    def new_cache(self, layer: AttentionLayer, blocks: int) -> LayerCache:
        return paged.new_cache(layer, blocks, self._cache_layout)

    def bind(self, decoder: Model, caches: list[LayerCache]) -> Forward:
        forward = super().bind(decoder, caches)
        # transformers' own layers cannot be recorded.
        return Replayer(forward) if getattr(decoder, "calls_only_kernels", False) else forward

    def linear(self, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        return PackedLinear(weight, bias, self._target)

    def embedding(self, weight: Tensor, tied_head: Linear | None = None) -> Embedding:
        # A tied head has its own packed copy of the weight. Reading from that one lets the original be freed.
        packed = tied_head if isinstance(tied_head, PackedLinear) else self.linear(weight, None)
        return packed.weight_rows

    def new_residual(self, x: Tensor) -> Tensor:
        return elementwise.zeros_like(x)

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return elementwise.copy_rows(x.contiguous(), x.shape[1], x.dtype, batch.logit_rows)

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
        return paged.rotate_and_store(qkv.contiguous(), layer.heads, layer, rope, qk_norms, cache, batch)

    def store(self, key: Tensor, value: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> None:
        key_value = torch.cat([key, value], dim=1).contiguous()
        paged.rotate_and_store(key_value, 0, layer, rope=None, qk_norms=None, cache=cache, batch=batch)

    def attend(self, query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
        return attention.attend(query.contiguous(), layer, cache, self._cache_layout, batch)
