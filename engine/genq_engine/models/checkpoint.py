"""Loads a model through transformers: safetensors only, and no code from the checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from genq_engine.executor.hardware import check_weights_fit
from genq_engine.frontend.chat.template import ChatTemplate
from genq_engine.frontend.replies.formats import ReplyFormat, find_format
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.models import guards
from genq_engine.models.contents import find_config, find_weights, load_config
from genq_engine.models.files import ModelFiles
from genq_engine.models.fingerprint import fingerprint, spoils_samples
from genq_engine.models.general import ATTENTION_NAME
from genq_engine.models.tokenizer import load_tokenizer
from genq_engine.sampling.generation_config import GenerationRules, read_generation_config
from genq_engine.settings import EngineSettings
from genq_engine.vision.encoder import ImageEncoder
from genq_engine.vision.families import FAMILIES
from genq_protocol import Sampling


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
    generation_rules: GenerationRules
    revision: str | None  # The hub commit; None for a folder.
    fingerprint: str  # Equal where one worker may continue another's text.


def load_checkpoint(settings: EngineSettings, device: torch.device) -> tuple[Checkpoint, Any]:
    files = ModelFiles.locate(settings.model, settings.revision)
    config_file = find_config(files)
    config = load_config(files)
    vision_family = FAMILIES.get(config.model_type)
    guards.check_purpose(config)
    guards.check_config(config.text_config if vision_family else config)
    max_context = guards.context_limit(config, settings.max_context)
    weight_files = find_weights(files, config)
    tokenizer, tokenizer_identity = load_tokenizer(files, config.get_text_config().vocab_size)

    dtype = getattr(torch, settings.dtype) if settings.dtype else _default_dtype(config, device)
    sampled_dtype = torch.bfloat16 if spoils_samples(dtype, weight_files) else dtype
    model = _load_model(files, sampled_dtype, has_vision=bool(vision_family))
    check_weights_fit(model, device)
    model_fingerprint = fingerprint(config_file, tokenizer_identity, model)
    if sampled_dtype != dtype:
        del model  # So that the weights are never held twice.
        model = _load_model(files, dtype, has_vision=bool(vision_family))
    tower = vision_family(model, tokenizer, files.name, files.options) if vision_family else None
    model = tower.language_model if tower else model

    generation = model.generation_config.to_dict()
    if config_file.with_name("generation_config.json").exists():  # Loading the model passes over a broken one.
        generation = GenerationConfig.from_pretrained(config_file.parent).to_dict()
    vocab_size = min(len(part.weight) for part in (model.get_input_embeddings(), model.get_output_embeddings()))
    sampling_defaults, generation_rules = read_generation_config(generation, vocab_size)
    ends = {*generation_rules.eos_token_id, tokenizer.eos_token_id} - {None}
    eos_ids = frozenset(token_id for token_id in ends if 0 <= token_id < vocab_size)
    vocabulary = Vocabulary(tokenizer, vocab_size, eos_ids)
    template = ChatTemplate(tokenizer, takes_parts=tower is not None)
    end_texts = list(filter(None, map(vocabulary.text, eos_ids)))
    checkpoint = Checkpoint(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        template=template,
        reply_format=find_format(tokenizer, template, end_texts, config.model_type),
        images=ImageEncoder(tower) if tower else None,
        max_context=max_context,
        eos_ids=eos_ids,
        sampling_defaults=sampling_defaults,
        generation_rules=generation_rules,
        revision=files.revision,
        fingerprint=model_fingerprint,
    )
    # The weights are still only mapped from their files, so each goes from there to the device.
    return checkpoint, model.requires_grad_(False).to(device)


def _load_model(files: ModelFiles, dtype: torch.dtype, has_vision: bool) -> Any:
    loaded: Any = (AutoModelForImageTextToText if has_vision else AutoModelForCausalLM).from_pretrained(
        files.name,
        dtype=dtype,
        attn_implementation={"text_config": ATTENTION_NAME} if has_vision else ATTENTION_NAME,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        **files.options,
    )
    model, report = loaded
    guards.check_weights(model, report)
    return model


def _default_dtype(config: Any, device: torch.device) -> torch.dtype:
    """The checkpoint's own, except that a CPU has no fast float16 and a GPU no fast float32."""
    if device.type == "cpu":
        return torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
