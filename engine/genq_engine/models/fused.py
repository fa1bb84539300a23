"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families: nine kernel calls a layer."""

from typing import Any

import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.reference import Linear

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}
_ROPE_POSITIONS_AT_ONCE = 8192  # The model's module needs several times the memory of what it returns.


def can_fuse(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class _LayerWeights:
    def __init__(self, source: Any, kernels: Kernels) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm = _norm(source.input_layernorm)
        self.qkv = merged_linear(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        has_qk_norm = hasattr(attention, "q_norm")
        self.qk_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if has_qk_norm else None
        self.attention_out = merged_linear(kernels, attention.o_proj)
        self.mlp_norm = _norm(source.post_attention_layernorm)
        self.gate_up = merged_linear(kernels, mlp.gate_proj, mlp.up_proj)
        self.down = merged_linear(kernels, mlp.down_proj)


class FusedDecoder:
    """Takes the weights out of a transformers model one layer at a time, so that memory never holds two models."""

    calls_only_kernels = True  # This lets the CPU replay its steps.

    def __init__(self, model: Any, layers: list[AttentionLayer], kernels: Kernels, max_context: int) -> None:
        body = model.model
        self.layers = layers
        self._kernels = kernels
        self._rope = _rope_table(body.rotary_emb, max_context, kernels.device)
        self._weights = [_LayerWeights(body.layers.pop(0), kernels) for _ in layers]
        self._final_norm = _norm(body.norm)
        self._head = merged_linear(kernels, model.lm_head)
        is_tied = model.lm_head.weight is body.embed_tokens.weight
        self._embedding = kernels.embedding(body.embed_tokens.weight, self._head if is_tied else None)
        del model.lm_head, body.embed_tokens

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        kernels = self._kernels
        x = batch.embed(self._embedding(batch.token_ids))  # [tokens, hidden]
        residual = kernels.new_residual(x)
        for weights, layer, cache in zip(self._weights, self.layers, caches, strict=True):
            x = weights.qkv(kernels.add_norm(x, residual, weights.attention_norm))
            query = kernels.rotate_and_store(x, self._rope, weights.qk_norms, layer, cache, batch)
            x = kernels.attend(query, layer, cache, batch).flatten(1)
            if weights is self._weights[-1]:
                # All keys and values are cached now, so only the rows that need logits have to go further.
                x, residual = kernels.logit_rows(x, batch), kernels.logit_rows(residual, batch)
            x = kernels.add_norm(weights.attention_out(x), residual, weights.mlp_norm)
            x = weights.down(kernels.gate(weights.gate_up(x)))
        return self._head(kernels.add_norm(x, residual, self._final_norm))


def _norm(source: Any) -> Norm:
    return Norm(source.weight.to(torch.float32, copy=True), source.variance_epsilon)


def merged_linear(kernels: Kernels, *parts: Any) -> Linear:
    """Merge projections that take the same input into a single matrix product."""
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    return kernels.linear(weight, bias)


def _rope_table(rotary: Any, max_context: int, device: torch.device) -> Tensor:
    """[position, head_dim]: the cosines, then the sines. The model's own module applies any scaling."""
    like = torch.empty(0, dtype=torch.float32, device=device)  # The module reads only its dtype and device.
    parts = []
    for positions in torch.arange(max_context, device=device).split(_ROPE_POSITIONS_AT_ONCE):
        cos, sin = rotary(like, positions[None])
        half = cos.shape[-1] // 2
        parts.append(torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1))
    return torch.cat(parts)
