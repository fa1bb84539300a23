"""The CPU's kernels: numba throughout, and oneDNN for matrix products where it has bfloat16 instructions."""

import numba
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.cpu import attention, elementwise, onednn
from genq_engine.kernels.cpu import cache as paged
from genq_engine.kernels.cpu.linear import PackedLinear
from genq_engine.kernels.cpu.replay import Replayer
from genq_engine.kernels.cpu.sampling import CpuSamplingKernels
from genq_engine.kernels.cpu.simd import LANES
from genq_engine.kernels.reference import Forward, Linear, Model


class CpuKernels(CpuSamplingKernels):
    """The kernels take raw addresses, so this class makes every tensor contiguous first."""

    block_size = LANES

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._use_onednn = dtype == torch.bfloat16 and onednn.has_bfloat16_instructions()
        self.activation_dtype = dtype if self._use_onednn else torch.float32

    def use_threads(self, threads: int) -> None:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        super().use_threads(threads)

    def new_cache(self, layer: AttentionLayer, blocks: int) -> LayerCache:
        return paged.new_cache(layer, blocks, self.dtype)

    def bind(self, decoder: Model, caches: list[LayerCache]) -> Forward:
        forward = super().bind(decoder, caches)
        # Neither oneDNN nor transformers' own layers can be recorded.
        can_record = getattr(decoder, "calls_only_kernels", False) and not self._use_onednn
        return Replayer(forward) if can_record else forward

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return onednn.OneDnnLinear(weight, bias) if self._use_onednn else PackedLinear(weight, bias)

    def embed(self, table: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = elementwise.embed(table.contiguous(), batch.token_ids, self.activation_dtype)
        return batch.embed(x), residual

    def logit_rows(self, x: Tensor, batch: Batch) -> Tensor:
        # A replayed step keeps every row, and must not index, because torch's indexing cannot be recorded.
        return x if len(batch.logit_rows) == len(x) else super().logit_rows(x, batch)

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
        return paged.rotate_and_store(qkv.contiguous(), layer.heads, rope, qk_norms, cache, batch)

    def store(self, key: Tensor, value: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> None:
        key_value = torch.cat([key, value], dim=1).contiguous()
        paged.rotate_and_store(key_value, heads=0, rope=None, qk_norms=None, cache=cache, batch=batch)

    def attend(self, query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
        return attention.attend(query.contiguous(), layer, cache, batch)
