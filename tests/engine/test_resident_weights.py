"""An engine on a CPU holds its weights once, and needs nothing of their files once it has loaded."""

import gc
import sys
from pathlib import Path

import pytest
import torch

from genq_engine.models.memory import return_freed_memory
from tests.support.engines import generate, greedy, load
from tests.support.models import FAMILIES, save_tiny
from tests.support.vision import chat, noise, save_tiny_vision

# About 25 million weights, in so many layers that the temporary copies of one layer are small beside them.
LARGE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 32}
FAMILY_NAMES = ["llama", "olmo2", "gpt2", "mixtral", "idefics3"]


def save(folder, family, **sizes):
    if family == "idefics3":
        return save_tiny_vision(folder, **sizes)
    model_type, config = FAMILIES[family]
    return save_tiny(folder, model_type, **config | sizes)


def process_memory(field):
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def growth_from_loading(model, dtype, cache_tokens=32):
    """The resident bytes that an engine adds to this process once it has loaded, and at the peak of loading."""
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = process_memory("VmRSS")
    engine = load(model, dtype=dtype, kv_cache_tokens=cache_tokens)
    growth = process_memory("VmRSS") - before, process_memory("VmHWM") - before
    del engine
    return growth


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("family", FAMILY_NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # The files are in float32.
def test_the_weights_are_resident_once(tmp_path, family, dtype):
    load(save(tmp_path / "tiny", family), dtype=dtype)  # This pays for the imports and the compiled kernels.
    model = save(tmp_path / "large", family, **LARGE | ({"intermediate_size": 192} if family == "mixtral" else {}))
    weights = Path(model, "model.safetensors").stat().st_size * getattr(torch, dtype).itemsize // 4
    at_rest, at_peak = growth_from_loading(model, dtype)
    assert 0.8 * weights < at_rest < 1.25 * weights
    assert at_peak < 1.35 * weights


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_tied_embeddings_are_resident_once(tmp_path, family):
    load(save(tmp_path / "tiny", family))
    at_rest = {}
    for tied in (True, False):
        model = save(tmp_path / str(tied), family, hidden_size=512, vocab_size=30_000, tie_word_embeddings=tied)
        at_rest[tied], _ = growth_from_loading(model, "float32")
    table_bytes = 512 * 30_000 * 4
    assert at_rest[False] - at_rest[True] > 0.6 * table_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_an_empty_kv_cache_takes_little_memory(tmp_path):
    """Warming up writes one block, which must not touch a huge page for each head."""
    model = save(tmp_path, "llama", hidden_size=256, num_attention_heads=16, num_key_value_heads=16)
    load(model)
    at_rest, _ = growth_from_loading(model, "float32", cache_tokens=2**16)  # 4 MiB for each head's keys.
    assert at_rest < 48 * 2**20


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_overwriting_the_checkpoint_does_not_change_a_loaded_engine(tmp_path, family):
    model = save(tmp_path, family)
    prompt = chat(noise(0)) if family == "idefics3" else "Once upon a time"
    expected = generate(load(model), prompt, greedy(10, logprobs=1)).logprobs
    engine = load(model)
    with Path(model, "model.safetensors").open("r+b") as file:
        file.write(bytes(Path(file.name).stat().st_size))
    assert generate(engine, prompt, greedy(10, logprobs=1)).logprobs == expected
