"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families: nine kernel calls a layer."""

from typing import Any

import torch
from torch import Tensor

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.reference import Linear

_FAMILIES = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(config: Any) -> bool:
    return config.model_type in _FAMILIES and config.hidden_act == "silu"


class _Block:
    def __init__(self, source: Any, kernels: Kernels) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm = _norm(source.input_layernorm)
        self.qkv = _merged(kernels, attention.q_proj, attention.k_proj, attention.v_proj)
        has_qk_norm = hasattr(attention, "q_norm")
        self.qk_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if has_qk_norm else None
        self.attention_out = _merged(kernels, attention.o_proj)
        self.mlp_norm = _norm(source.post_attention_layernorm)
        self.gate_up = _merged(kernels, mlp.gate_proj, mlp.up_proj)
        self.down = _merged(kernels, mlp.down_proj)


class FusedDecoder:
    """Takes the weights out of a transformers model, a layer at a time so that they are never held twice."""

    calls_only_kernels = True  # In a step whose every token yields logits.

    def __init__(self, model: Any, layers: list[AttentionLayer], kernels: Kernels, max_context: int) -> None:
        body = model.model
        self.layers = layers
        self._kernels = kernels
        self._embeddings: Tensor = body.embed_tokens.weight
        self._rope = _rope_table(body.rotary_emb, max_context, kernels.device)
        self._blocks = [_Block(body.layers.pop(0), kernels) for _ in layers]
        self._final_norm = _norm(body.norm)
        self._head = _merged(kernels, model.lm_head)

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        kernels = self._kernels
        x, residual = kernels.embed(self._embeddings, batch)  # [tokens, hidden]
        for block, layer, cache in zip(self._blocks, self.layers, caches, strict=True):
            x = block.qkv(kernels.add_norm(x, residual, block.attention_norm))
            query = kernels.rotate_and_store(x, self._rope, block.qk_norms, layer, cache, batch)
            x = kernels.attend(query, layer, cache, batch).flatten(1)
            if block is self._blocks[-1]:  # The cache is written, so only rows that yield logits go on.
                x, residual = kernels.logit_rows(x, batch), kernels.logit_rows(residual, batch)
            x = kernels.add_norm(block.attention_out(x), residual, block.mlp_norm)
            x = block.down(kernels.gate(block.gate_up(x)))
        return self._head(kernels.add_norm(x, residual, self._final_norm))


def _norm(source: Any) -> Norm:
    return Norm(source.weight.to(torch.float32, copy=True), source.variance_epsilon)


def _merged(kernels: Kernels, *parts: Any) -> Linear:
    """Projections of one input, as a single matrix product."""
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    return kernels.linear(weight, None if parts[0].bias is None else torch.cat([p.bias for p in parts]))


def _rope_table(rotary: Any, max_context: int, device: torch.device) -> Tensor:
    """[position, head_dim]: the cosines, then the sines. The model's own module applies any scaling."""
    cos, sin = rotary(
        torch.empty(0, dtype=torch.float32, device=device), torch.arange(max_context, device=device)[None]
    )
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
