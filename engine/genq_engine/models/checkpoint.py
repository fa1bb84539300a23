"""Loads a model through transformers: safetensors only, and no code from the checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from genq_engine.executor.hardware import check_weights_fit
from genq_engine.frontend.loading.config import find_config, load_config, takes_images
from genq_engine.frontend.loading.files import ModelFiles
from genq_engine.frontend.loading.tokenizer import load_tokenizer
from genq_engine.frontend.metadata import ModelMetadata, build_metadata
from genq_engine.models import guards
from genq_engine.models.fingerprint import fingerprint, would_change_fingerprint
from genq_engine.models.general import ATTENTION_NAME
from genq_engine.models.memory import returning_memory_with_weights
from genq_engine.models.weight_files import find_weights, open_weights
from genq_engine.settings import EngineSettings
from genq_engine.vision.encoder import ImageEncoder
from genq_engine.vision.families import FAMILIES


@dataclass(frozen=True)
class Checkpoint(ModelMetadata):
    """A model's metadata, and what the built-in engine adds to it when it loads the weights."""

    images: ImageEncoder | None
    max_context: int
    fingerprint: str  # Equal for two workers if one may continue the other's text.


def load_checkpoint(settings: EngineSettings, device: torch.device) -> tuple[Checkpoint, Any]:
    """Returns the checkpoint, and its language model on `device`."""
    files = ModelFiles.locate(settings.model, settings.revision)
    config_file = find_config(files)
    config = load_config(files)
    vision_family = FAMILIES[config.model_type] if takes_images(config) else None
    guards.check_purpose(config)
    guards.check_config(config.text_config if vision_family else config)
    max_context = guards.context_limit(config, settings.max_context)
    weight_files = find_weights(files, config)
    tokenizer, tokenizer_identity = load_tokenizer(files, config.get_text_config().vocab_size)

    dtype = getattr(torch, settings.dtype) if settings.dtype else _default_dtype(config, device)
    fingerprint_dtype = torch.bfloat16 if would_change_fingerprint(dtype, weight_files) else dtype
    model = _load_model(config, weight_files, fingerprint_dtype, device)
    check_weights_fit(model, device)
    model_fingerprint = fingerprint(config_file, tokenizer_identity, model)
    if fingerprint_dtype != dtype:
        del model  # So that the weights are never held twice.
        model = _load_model(config, weight_files, dtype, device)
    tower = vision_family(model, tokenizer, files.name, files.options) if vision_family else None
    model = tower.language_model if tower else model

    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    vocab_size = min(len(embedding.weight) for embedding in embeddings)
    metadata = build_metadata(files, config_file, config, tokenizer, vocab_size)
    images = ImageEncoder(tower) if tower else None
    checkpoint = Checkpoint(**vars(metadata), images=images, max_context=max_context, fingerprint=model_fingerprint)
    return checkpoint, model.requires_grad_(False).to(device)


def _load_model(config: Any, weight_files: list[Path], dtype: torch.dtype, device: torch.device) -> Any:
    """The model is on the host. For a GPU, its weights stay memory-mapped, and go straight from their files to it."""
    has_vision = takes_images(config)
    model_classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if has_vision else MODEL_FOR_CAUSAL_LM_MAPPING
    model_class: Any = model_classes[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):  # The text half of a multimodal model.
        config = config.get_text_config()
    with open_weights(weight_files, memory_mapped=device.type != "cpu") as weights, returning_memory_with_weights():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            attn_implementation={"text_config": ATTENTION_NAME} if has_vision else ATTENTION_NAME,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # `check_weights` refuses them, with a clearer error.
        )
    guards.check_weights(model, report)
    return model


def _default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The checkpoint's dtype, unless the device is slow at it: a CPU at float16, or a GPU at float32."""
    if device.type == "cpu":
        return torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
