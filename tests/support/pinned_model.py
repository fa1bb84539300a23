"""A tiny model whose fingerprint is the same on every machine, so that stored jobs can name it.

Changing anything here changes the fingerprint, and the half-written jobs in tests/data/format_1 could not go on.
"""

import json
import random
import string

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.models import byte_tokenizer

_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}assistant:"
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
}


def save_pinned(folder):
    shapes = {name: weight.shape for name, weight in LlamaForCausalLM(LlamaConfig(**_CONFIG)).named_parameters()}
    weights = {name: _seeded_weight(name, shape) for name, shape in shapes.items()}
    # Only letters get large logits, so the stored text is easy to read.
    is_letter = torch.tensor([chr(token) in string.ascii_lowercase for token in range(_CONFIG["vocab_size"])])
    weights["lm_head.weight"] *= 2 * is_letter[:, None]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    # `save_pretrained` would put transformers' version in the config, whose bytes are part of the fingerprint.
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    byte_tokenizer(_TEMPLATE).save_pretrained(folder)
    return str(folder)


def _seeded_weight(name, shape):
    """torch's random numbers depend on the CPU. Python promises that `random()` gives the same ones everywhere."""
    generator = random.Random(name)
    values = [(int(generator.random() * 64) - 32) / 64 for _ in range(shape.numel())]
    weight = torch.tensor(values).reshape(shape)
    return weight + 1 if "norm" in name else weight
