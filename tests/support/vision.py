"""A tiny Idefics3 checkpoint with seeded random weights, and images to show it."""

import io
import random

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Idefics3Config, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from genq_protocol import image_part
from tests.support.engines import user
from tests.support.models import EOS, byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}"
    "{% endfor %}<eot>{% endfor %}assistant:"
)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed, size=(60, 40)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def chat(*parts):
    return user([{"type": "text", "text": p} if isinstance(p, str) else image_part(saved(p)) for p in parts])


def save_tiny_vision(folder, language_model="llama", **vision_sizes):
    tokenizer = byte_tokenizer(None)
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(pixels, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": language_model, "vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": EOS}
    config = Idefics3Config(
        text_config=sizes | text | {"initializer_range": 0.2, "max_position_embeddings": 1024},
        vision_config=sizes | {"image_size": 32, "patch_size": 4, "initializer_range": 0.2} | vision_sizes,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.model.vision_model.parameters():
            if weight.dim() == 1:  # Norms start at one and biases at zero, which would hide a missing one.
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
