"""Loads a model through transformers: safetensors only, and no code from the checkpoint."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from genq_engine.chat.formats import ReplyFormat, find_format
from genq_engine.chat.template import ChatTemplate
from genq_engine.hardware import check_weights_fit
from genq_engine.models import guards
from genq_engine.models.files import ModelFiles
from genq_engine.models.general import ATTENTION_NAME
from genq_engine.models.tokenizer import load_tokenizer
from genq_engine.sampling.defaults import model_defaults
from genq_engine.settings import EngineSettings
from genq_engine.text.vocabulary import Vocabulary
from genq_engine.vision.encoder import ImageEncoder
from genq_engine.vision.families import FAMILIES
from genq_protocol import ModelError, Sampling

_SAMPLES_PER_TENSOR = 256


@dataclass(frozen=True)
class Checkpoint:
    """All that is known of a model besides its language model's weights."""

    tokenizer: Any
    vocabulary: Vocabulary
    template: ChatTemplate
    reply_format: ReplyFormat
    images: ImageEncoder | None
    max_context: int
    eos_ids: frozenset[int]
    sampling_defaults: Sampling
    revision: str | None  # The hub commit; None for a folder.
    fingerprint: str  # Equal where one worker may continue another's text.


def load_checkpoint(settings: EngineSettings, device: torch.device) -> tuple[Checkpoint, Any]:
    files = ModelFiles.locate(settings.model, settings.revision)
    if not (config_file := files.find("config.json")):
        raise ModelError("it has no config.json.")
    source = files.options

    config = AutoConfig.from_pretrained(settings.model, **source)
    vision_family = FAMILIES.get(config.model_type)
    guards.check_config(config.text_config if vision_family else config)
    max_context = guards.context_limit(config, settings.max_context)
    tokenizer, tokenizer_identity = load_tokenizer(files, config.get_text_config().vocab_size)
    tokenizer.model_type = config.model_type
    loaded: Any = (AutoModelForImageTextToText if vision_family else AutoModelForCausalLM).from_pretrained(
        settings.model,
        dtype=getattr(torch, settings.dtype) if settings.dtype else _default_dtype(config, device),
        attn_implementation={"text_config": ATTENTION_NAME} if vision_family else ATTENTION_NAME,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        **source,
    )
    model, report = loaded
    guards.check_weights(model, report)
    check_weights_fit(model, device)
    fingerprint = _fingerprint(config_file, tokenizer_identity, model)
    tower = vision_family(model, tokenizer, settings.model, source) if vision_family else None
    model = tower.language_model if tower else model

    generation = model.generation_config.to_dict()
    if config_file.with_name("generation_config.json").exists():  # The call above passes over a broken one.
        generation = GenerationConfig.from_pretrained(config_file.parent).to_dict()
    vocab_size = min(len(part.weight) for part in (model.get_input_embeddings(), model.get_output_embeddings()))
    ends = _ids(generation.get("eos_token_id")) | _ids(tokenizer.eos_token_id)
    eos_ids = frozenset(token_id for token_id in ends if 0 <= token_id < vocab_size)
    vocabulary = Vocabulary(tokenizer, vocab_size, eos_ids)
    template = ChatTemplate(tokenizer, takes_parts=tower is not None)
    checkpoint = Checkpoint(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        template=template,
        reply_format=find_format(tokenizer, template, list(filter(None, map(vocabulary.text, eos_ids)))),
        images=ImageEncoder(tower) if tower else None,
        max_context=max_context,
        eos_ids=eos_ids,
        sampling_defaults=model_defaults(generation),
        revision=files.revision,
        fingerprint=fingerprint,
    )
    # The weights are still only mapped from their files, so each goes from there to the device.
    return checkpoint, model.requires_grad_(False).to(device)


def _default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The checkpoint's own, except that a CPU has no fast float16 and a GPU no fast float32."""
    if device.type == "cpu":
        return torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _ids(one_or_many: int | list[int] | None) -> frozenset[int]:
    return frozenset([one_or_many] if isinstance(one_or_many, int) else one_or_many or ())


def _fingerprint(config_file: Path, tokenizer_identity: bytes, model: Any) -> str:
    """Training moves every value of a tensor it touches, so a sample of each tells weights apart."""
    digest = hashlib.sha256(config_file.read_bytes())
    digest.update(tokenizer_identity)
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLES_PER_TENSOR | 1]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:32]
