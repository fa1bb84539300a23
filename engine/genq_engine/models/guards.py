"""Refuses, at load, the models that would otherwise give wrong logits and no error."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from genq_engine.frontend.loading.config import MERGE_THE_ADAPTER
from genq_protocol import ModelError

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_USE_A_GENERATOR = "Use a decoder-only model that generates text."
# What a checkpoint is, by words in the name of the class that saved it.
_OTHER_HEADS = {
    "Classification": "a classifier, reranker or reward model",
    "Reward": "a reward model",
    "QuestionAnswering": "an extractive question-answering model",
    "MultipleChoice": "a multiple-choice model",
}


def check_purpose(config: Any) -> None:
    """With tied embeddings, a classifier would load as a language model with no weight missing."""
    for saved_by in config.architectures or ():
        for word, kind in _OTHER_HEADS.items():
            if word in saved_by:
                raise ModelError(f"it is {kind} ({saved_by}), which gives scores and not text. {_USE_A_GENERATOR}")
    if config.is_encoder_decoder:
        raise ModelError(f"it is an encoder-decoder model ({config.model_type}). {_USE_A_GENERATOR}")
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise ModelError(
            f"it is an encoder-only model ({config.model_type}), for embeddings or for filling in masks, "
            f"and its attention is not causal. {_USE_A_GENERATOR}"
        )


def check_config(config: Any) -> None:
    text = config.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if text is not config:
            raise ModelError(f"it is a multimodal model ({config.model_type}) of a family that genq cannot run.")
        raise ModelError(f"{config.model_type} is not a decoder-only language model. {_USE_A_GENERATOR}")
    if getattr(config, "quantization_config", None):
        raise ModelError("its weights are quantised. Use a float32, bfloat16 or float16 checkpoint.")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise ModelError(f"it has {', '.join(sorted(others))} layers. Only full and sliding attention work.")
    if getattr(text, "attention_chunk_size", None):
        raise ModelError("it uses chunked attention. Only full and sliding attention work.")
    if getattr(text, "attn_temperature_tuning", None):
        raise ModelError("it scales attention by a token's place in the batch.")
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError(f"its attention is not causal, as in an embedding model. {_USE_A_GENERATOR}")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if not model_class.is_backend_compatible():
        raise ModelError(f"transformers' {model_class.__name__} cannot run over another attention function.")


def check_weights(model: Any, report: dict[str, Any]) -> None:
    if misshapen := report["mismatched_keys"]:
        raise ModelError(f"its weight {min(misshapen)[0]} has another shape than its config says.")
    if any(".lora_" in name for name in report["unexpected_keys"]):
        raise ModelError(f"its weights include a LoRA adapter, which genq cannot apply. {MERGE_THE_ADAPTER}")
    head = model.get_output_embeddings()
    if report["missing_keys"] and all(_owner(model, name) is head for name in report["missing_keys"]):
        raise ModelError(
            "it has no language-model head, so it is an embedding model, a scoring model or a bare backbone. "
            + _USE_A_GENERATOR
        )
    if missing := report["missing_keys"]:
        raise ModelError(f"its checkpoint lacks {len(missing)} of the weights, such as {min(missing)}.")
    if any(isinstance(m, torch.nn.Conv1d) for m in model.get_decoder().modules()):
        raise ModelError("it has recurrent or convolution layers, whose state would cross between jobs.")


def _owner(model: Any, weight_name: str) -> Any:
    return model.get_submodule(weight_name.rpartition(".")[0])


def context_limit(config: Any, asked: int | None) -> int:
    """The longest context to serve.

    A RoPE that adapts to the batch's length is kept within its fixed range. Beyond that range, one long job would
    change the positional encoding of the other jobs in its batch.
    """
    text = config.get_text_config()
    limit: int | None = getattr(text, "max_position_embeddings", None)
    if limit is None:
        if asked is None:
            raise ModelError("its config gives no context length. Set --max-context.")
        return asked
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in [rope, *rope.values()]:  # One rope, or one for each type of layer.
        if isinstance(parameters, dict) and _switches_with_length(parameters):
            limit = min(limit, parameters["original_max_position_embeddings"])
    if asked and asked > limit:
        raise ModelError(f"--max-context is {asked}, and the model allows at most {limit}.")
    return asked or limit


def _switches_with_length(rope: dict[str, Any]) -> bool:
    """LongRoPE has other frequencies for long texts. Phi-MoE has another scale, with any RoPE but the default."""
    kind = rope.get("rope_type")
    return kind == "longrope" or (kind != "default" and "long_mscale" in rope)
