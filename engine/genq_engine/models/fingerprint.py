"""A hash that is equal for two workers exactly when one may continue the other's text."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from genq_engine.models.weight_files import open_weights

_SAMPLES_PER_TENSOR = 256


def fingerprint(config_file: Path, tokenizer_identity: bytes, model: Any) -> str:
    """Training changes every value of a tensor that it touches, so a sample of each tensor tells models apart.

    The samples are rounded to bfloat16, so a model has one fingerprint whether it was loaded in float32 or bfloat16.
    """
    digest = hashlib.sha256(config_file.read_bytes())
    digest.update(tokenizer_identity)
    for weight in model.parameters():
        odd_stride = (weight.numel() // _SAMPLES_PER_TENSOR) | 1
        sample = weight.detach().flatten()[::odd_stride]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:32]


def would_change_fingerprint(dtype: torch.dtype, weight_files: list[Path]) -> bool:
    """Rounding to float16 and then to bfloat16 can give another value than rounding to bfloat16 at once."""
    if dtype != torch.float16:
        return False
    with open_weights(weight_files, memory_mapped=True) as weights:
        return any(weight.get_dtype() in ("BF16", "F32", "F64") for weight in weights.values())
