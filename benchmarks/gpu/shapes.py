"""Checkpoints that need no download: a real model's shapes, with seeded random weights."""

from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    layers: int
    heads: int
    is_tied: bool
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151_936

    def config(self, layers: int | None = None) -> Qwen3Config:
        return Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=layers or self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            tie_word_embeddings=self.is_tied,
            max_position_embeddings=40_960,
            eos_token_id=0,
        )

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """Each layer's weights as the engine merges them: outputs and inputs."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "out": (self.hidden, self.heads * self.head_dim),
            "gate and up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    def save(self, folder: Path, device: torch.device) -> str:
        torch.manual_seed(0)
        with device:
            AutoModelForCausalLM.from_config(self.config(), dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer = Tokenizer(models.BPE({"</s>": 0} | {f"Ġw{n}": n for n in range(1, self.vocabulary)}, []))
        tokenizer.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
        return str(folder)


SHAPES = {
    "Qwen3-8B": Shape(hidden=4096, intermediate=12288, layers=36, heads=32, is_tied=False),
    "Qwen3-0.6B": Shape(hidden=1024, intermediate=3072, layers=28, heads=16, is_tied=True),
}
TINY = Shape(hidden=32, intermediate=48, layers=1, heads=2, is_tied=True, kv_heads=1, head_dim=16, vocabulary=30_000)
