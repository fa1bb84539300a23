"""Reads a checkpoint's config. If the folder holds something else, the error says what, and what to use instead."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig

from genq_engine.frontend.loading.files import ModelFiles
from genq_protocol import ModelError

MERGE_THE_ADAPTER = (
    "Merge the adapter into its base model with PEFT's merge_and_unload(), and save the result in a new folder."
)
_USE_THE_ORIGINAL = "Use the checkpoint in transformers' format that it was made from."
_CONVERT = "Convert them to safetensors, or use a revision that has them."
VISION_MODEL_TYPES = {"idefics3"}  # Each has a tower in vision/families.py.
_OTHER_FORMATS = {
    "model_index.json": "it is a diffusers pipeline, not a language model.",
    "*.gguf": f"its weights are GGUF files, which genq cannot read. {_USE_THE_ORIGINAL}",
    "consolidated*": f"its weights are in Meta's or Mistral's own format. {_USE_THE_ORIGINAL}",
    "pytorch_model*.bin": f"its weights are pickles, which can run code when they are loaded. {_CONVERT}",
    "*.onnx": f"its weights are ONNX files, which genq cannot read. {_USE_THE_ORIGINAL}",
}


def find_config(files: ModelFiles) -> Path:
    """Returns the path of config.json. Refuses adapters and embedding models, whose config looks like any other."""
    _check_no_adapter(files)
    _check_not_for_embeddings(files)
    if config_file := files.find("config.json"):
        return config_file
    names = files.names()
    if other_format := explain_other_format([name for name in names if "/" not in name]):
        raise ModelError(other_format)
    if nested := [name for name in names if name.endswith("/config.json")]:
        raise ModelError(f"it has no config.json, but its subfolder {Path(nested[0]).parent} does. Use that folder.")
    raise ModelError(explain_other_format(names) or "it has no config.json, so it is not a checkpoint.")


def load_config(files: ModelFiles) -> Any:
    """transformers' error for an unknown model type suggests options that genq lacks, so it is replaced."""
    try:
        return AutoConfig.from_pretrained(files.name, **files.options)
    except ValueError:
        fields, _ = PreTrainedConfig.get_config_dict(files.name, revision=files.revision)
        model_type = fields.get("model_type")
        if model_type in CONFIG_MAPPING:
            raise
    if "auto_map" in fields:
        raise ModelError("it needs custom code, which genq never runs. Use a version that needs none.")
    if not model_type:
        raise ModelError(f"its config.json names no model_type. {_USE_THE_ORIGINAL}")
    raise ModelError(f"transformers {transformers.__version__} has no model type {model_type}. A later version may.")


def takes_images(config: Any) -> bool:
    return config.model_type in VISION_MODEL_TYPES


def load_generation_config(files: ModelFiles, config_file: Path) -> dict[str, Any]:
    """Older checkpoints have no generation_config.json, and keep its fields in config.json."""
    if generation_file := files.find("generation_config.json"):
        return GenerationConfig.from_pretrained(generation_file.parent).to_dict()
    return GenerationConfig.from_model_config(json.loads(config_file.read_bytes())).to_dict()


def _check_no_adapter(files: ModelFiles) -> None:
    """Without this check, transformers would silently load the base weights and leave out the adapter."""
    has_adapter_weights = files.is_folder and any(Path(files.name).glob("adapter_model.*"))
    if has_adapter_weights or files.find("adapter_config.json"):
        raise ModelError(f"it holds a PEFT adapter, which genq cannot apply. {MERGE_THE_ADAPTER}")


def _check_not_for_embeddings(files: ModelFiles) -> None:
    """Some embedding models have a language model's config and weights, but can no longer write text."""
    modules = files.find("modules.json")
    if modules and "Pooling" in modules.read_text():
        raise ModelError("it is an embedding model, which gives vectors and not text. Use a model that generates text.")


def explain_other_format(names: list[str]) -> str | None:
    """If these file names show a format that genq cannot read, say which, and what to do."""
    matching = (why for pattern, why in _OTHER_FORMATS.items() if any(fnmatch(name, pattern) for name in names))
    return next(matching, None)
