"""Runs a model on a few tokens to learn what attention it needs, and refuses a model that the kernels cannot run."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from genq_engine.kernels.batch import AttentionLayer
from genq_engine.models.general import ATTENTION_NAME, attention, forward, skip_attention
from genq_protocol import ModelError

# The tensor arguments of an attention function that the kernels support, or that cannot change its result.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}

# transformers tells the mask function each layer's window. The probe's mask function returns that window in place of
# a mask, so the window reaches the attention function as `attention_mask`.
_PROBE_NAME = "genq_probe"
AttentionInterface.register(_PROBE_NAME, attention)
AttentionMaskInterface.register(_PROBE_NAME, lambda *_, local_size=None, **__: local_size)


@torch.inference_mode()
def probe_layers(model: Any) -> list[AttentionLayer]:
    layers: list[AttentionLayer] = []

    def observe(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layers.append(_describe(module, query, key, value, options))
        return query.contiguous()

    positions = torch.arange(2, device=model.device)
    model.config._attn_implementation = _PROBE_NAME
    logits = forward(model, positions, positions, positions[1:], observe)
    model.config._attn_implementation = ATTENTION_NAME
    expected = model.config.get_text_config().num_hidden_layers
    if len(layers) != expected:
        raise ModelError(f"its {expected} layers call attention {len(layers)} times.")
    if len(logits) != 1:
        raise ModelError("its class cannot compute logits for chosen tokens only.")
    return layers


@torch.inference_mode()
def check_tokens_are_independent(model: Any) -> None:
    """Refuse a model whose tokens affect each other outside attention, because a batch packs many jobs into one row.

    With attention turned off, each token must get the same logits when the tokens and their positions are reversed.
    """

    def logits(token_ids: Tensor, positions: Tensor | None) -> Tensor:
        return forward(model, token_ids, positions, order, skip_attention).float()

    order = torch.arange(8, device=model.device)
    forwards = logits(order + 10, None)  # The model numbers the positions itself.
    backwards = logits(order.flip(0) + 10, order.flip(0)).flip(0)
    if (forwards - backwards).norm() > 0.02 * forwards.norm():
        raise ModelError("it numbers positions in its own way, or mixes tokens outside attention.")


def _describe(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> AttentionLayer:
    tensor_names = {name for name, given in options.items() if torch.is_tensor(given)}
    if unknown := sorted(tensor_names - _KNOWN_TENSORS):
        raise ModelError(f"its attention needs {', '.join(unknown)}.")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise ModelError("its attention is not causal.")
    tokens, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    if not key.shape == value.shape == (tokens, kv_heads, head_dim) or heads % kv_heads:
        raise ModelError("the shapes of its queries, keys and values do not fit together.")
    return AttentionLayer(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=options.get("scaling") or head_dim**-0.5,
        window=options["attention_mask"] or 0,
        softcap=options.get("softcap") or 0.0,
        sinks=None if options.get("s_aux") is None else options["s_aux"].float(),
    )
