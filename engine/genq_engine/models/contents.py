"""Finds a checkpoint's config and weights. If it holds something else, the error says what, and what to use instead."""

import json
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from genq_engine.models.files import ModelFiles
from genq_protocol import ModelError

MERGE_THE_ADAPTER = (
    "Merge the adapter into its base model with PEFT's merge_and_unload(), and save the result in a new folder."
)
_USE_THE_ORIGINAL = "Use the checkpoint in transformers' format that it was made from."
_CONVERT = "Convert them to safetensors, or use a revision that has them."
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS_AT_ONCE = 8
_OTHER_FORMATS = {
    "model_index.json": "it is a diffusers pipeline, not a language model.",
    "*.gguf": f"its weights are GGUF files, which genq cannot read. {_USE_THE_ORIGINAL}",
    "consolidated*": f"its weights are in Meta's or Mistral's own format. {_USE_THE_ORIGINAL}",
    "pytorch_model*.bin": f"its weights are pickles, which can run code when they are loaded. {_CONVERT}",
    "*.onnx": f"its weights are ONNX files, which genq cannot read. {_USE_THE_ORIGINAL}",
}


def find_config(files: ModelFiles) -> Path:
    """Refuses a checkpoint whose other files show that the model in its config is not the one that is meant."""
    _check_no_adapter(files)
    _check_not_for_embeddings(files)
    if config_file := files.find("config.json"):
        return config_file
    names = files.names()
    other_format = _other_format([name for name in names if "/" not in name])
    if not other_format and (nested := [name for name in names if name.endswith("/config.json")]):
        raise ModelError(f"it has no config.json, but its subfolder {Path(nested[0]).parent} does. Use that folder.")
    raise ModelError(other_format or _other_format(names) or "it has no config.json, so it is not a checkpoint.")


def load_config(files: ModelFiles) -> Any:
    """For a type of model that it does not know, transformers advises options that genq does not have."""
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


def find_weights(files: ModelFiles, config: Any) -> list[Path]:
    """Downloads them if need be."""
    named = getattr(config, "transformers_weights", None)
    candidates = [named] if named else [_WEIGHTS, _INDEX]
    # The second search raises the hub's error, in case that is why the first found nothing.
    found = (path for search in (files.find, files.fetch) for name in candidates if (path := search(name)))
    if not (first := next(found, None)):
        raise ModelError(_other_format(files.names()) or f"it has no {candidates[0]}, and genq reads only safetensors.")
    paths = _find_shards(files, first) if first.suffix == ".json" else [first]
    for path in paths:
        _check_readable(path)
    return paths


def _find_shards(files: ModelFiles, index: Path) -> list[Path]:
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
        paths = list(downloads.map(files.fetch, names))
    if None in paths:
        raise ModelError(f"it lacks {names[paths.index(None)]}, which its index lists. Download it again.")
    return [path for path in paths if path]


def _check_readable(path: Path) -> None:
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise ModelError(
            f"its {path.name} is cut short, damaged, or only a Git LFS pointer ({error}). Download it again."
        ) from None


def _check_no_adapter(files: ModelFiles) -> None:
    """transformers would serve any base weights that are beside the adapter, and say nothing."""
    has_adapter_weights = files.is_folder and any(Path(files.name).glob("adapter_model.*"))
    if has_adapter_weights or files.find("adapter_config.json"):
        raise ModelError(f"it holds a PEFT adapter, which genq cannot apply. {MERGE_THE_ADAPTER}")


def _check_not_for_embeddings(files: ModelFiles) -> None:
    """Some embedding models have a language model's config and weights, but were trained out of writing text."""
    modules = files.find("modules.json")
    if modules and "Pooling" in modules.read_text():
        raise ModelError("it is an embedding model, which gives vectors and not text. Use a model that generates text.")


def _other_format(names: list[str]) -> str | None:
    matching = (why for pattern, why in _OTHER_FORMATS.items() if any(fnmatch(name, pattern) for name in names))
    return next(matching, None)
