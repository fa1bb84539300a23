"""All that the front end knows of a model. None of it comes from the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin

from genq_engine.frontend.chat.template import ChatTemplate
from genq_engine.frontend.loading.config import find_config, load_config, load_generation_config, takes_images
from genq_engine.frontend.loading.failures import explained
from genq_engine.frontend.loading.files import ModelFiles
from genq_engine.frontend.loading.tokenizer import load_tokenizer
from genq_engine.frontend.replies.formats import ReplyFormat, find_format
from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.sampling.generation_config import GenerationRules, read_generation_config
from genq_protocol import Sampling


@dataclass(frozen=True)
class ModelMetadata:
    tokenizer: Any
    vocabulary: Vocabulary
    template: ChatTemplate
    reply_format: ReplyFormat
    eos_ids: frozenset[int]
    image_placeholder_id: int | None  # The token that the template writes for an image. None if it takes no images.
    sampling_defaults: Sampling
    generation_rules: GenerationRules
    revision: str | None  # The model's commit on the hub. None for a folder.

    def stop_ids(self, sampling: Sampling) -> frozenset[int]:
        """The tokens that end a job with these settings."""
        eos_ids = () if sampling.ignore_eos else self.eos_ids
        return frozenset([*eos_ids, *sampling.stop_token_ids])


def load_metadata(model: str, revision: str | None = None) -> ModelMetadata:
    """`model` is a folder or a name on the hub. No weights are downloaded or read. Raises `ModelError`."""
    with explained(model, revision):
        files = ModelFiles.locate(model, revision)
        config_file = find_config(files)
        config = load_config(files)
        vocab_size = config.get_text_config().vocab_size
        tokenizer = load_tokenizer(files, vocab_size).tokenizer
        return build_metadata(files, config_file, config, tokenizer, vocab_size)


def build_metadata(files: ModelFiles, config_file: Path, config: Any, tokenizer: Any, vocab_size: int) -> ModelMetadata:
    """For a caller that has already loaded the config and the tokenizer."""
    has_vision = takes_images(config)
    if has_vision:  # A vision model keeps its chat template with its processor.
        processor_settings, _ = ProcessorMixin.get_processor_dict(files.name, **files.options)
        tokenizer.chat_template = processor_settings.get("chat_template") or tokenizer.chat_template
    template = ChatTemplate(tokenizer, takes_parts=has_vision)

    generation_config = load_generation_config(files, config_file)
    sampling_defaults, generation_rules = read_generation_config(generation_config, vocab_size)
    named_eos_ids = {*generation_rules.eos_token_id, tokenizer.eos_token_id} - {None}
    eos_ids = frozenset(token_id for token_id in named_eos_ids if 0 <= token_id < vocab_size)
    vocabulary = Vocabulary(tokenizer, vocab_size, eos_ids)
    end_texts = [text for text in map(vocabulary.text, eos_ids) if text]
    return ModelMetadata(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        template=template,
        reply_format=find_format(tokenizer, template, end_texts, config.model_type),
        eos_ids=eos_ids,
        image_placeholder_id=config.image_token_id if has_vision else None,
        sampling_defaults=sampling_defaults,
        generation_rules=generation_rules,
        revision=files.revision,
    )
