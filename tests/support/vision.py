"""A tiny Idefics3 checkpoint with seeded random weights."""

import torch
from transformers import AutoModelForImageTextToText, Idefics3Config, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.models import EOS, byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}"
    "{% endfor %}<eot>{% endfor %}assistant:"
)


def save_tiny_vision(folder, language_model="llama"):
    tokenizer = byte_tokenizer(None)
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(pixels, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": language_model, "vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": EOS}
    config = Idefics3Config(
        text_config=sizes | text | {"initializer_range": 0.2, "max_position_embeddings": 1024},
        vision_config=sizes | {"image_size": 32, "patch_size": 4, "initializer_range": 0.2},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
