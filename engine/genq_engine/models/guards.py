"""Refuses, at load, the models that would otherwise give wrong logits and no error."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from genq_protocol import ModelError

_LAYER_TYPES = {"full_attention", "sliding_attention"}


def check_config(config: Any) -> None:
    text = config.get_text_config()
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(f"{config.model_type} is not a decoder-only language model.")
    if getattr(config, "quantization_config", None):
        raise ModelError("its weights are quantised. Use a float32, bfloat16 or float16 checkpoint.")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ModelError(f"it has {', '.join(sorted(others))} layers. Only full and sliding attention work.")
    if getattr(text, "attention_chunk_size", None):
        raise ModelError("it uses chunked attention. Only full and sliding attention work.")
    if getattr(text, "attn_temperature_tuning", None):
        raise ModelError("it scales attention by a token's place in the batch.")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError("its attention is not causal.")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class.is_backend_compatible():
        raise ModelError(f"transformers' {model_class.__name__} cannot run over another attention function.")


def check_weights(model: Any, report: dict[str, Any]) -> None:
    if misshapen := report["mismatched_keys"]:
        raise ModelError(f"its weight {min(misshapen)[0]} has another shape than its config says.")
    if missing := report["missing_keys"]:
        raise ModelError(f"its checkpoint lacks {len(missing)} of the weights, such as {min(missing)}.")
    if any(isinstance(m, torch.nn.Conv1d) for m in model.get_decoder().modules()):
        raise ModelError("it has recurrent or convolution layers, whose state would cross between jobs.")


def context_limit(config: Any, asked: int | None) -> int:
    """Past its static range, a rope that adapts to length would let one job change its neighbours'."""
    text = config.get_text_config()
    limit: int | None = getattr(text, "max_position_embeddings", None)
    if limit is None:
        if asked is None:
            raise ModelError("its config gives no context length. Set --max-context.")
        return asked
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in [rope, *rope.values()]:  # One rope, or one for each type of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            limit = min(limit, parameters["original_max_position_embeddings"])
    if asked and asked > limit:
        raise ModelError(f"--max-context is {asked}, and the model allows at most {limit}.")
    return asked or limit
