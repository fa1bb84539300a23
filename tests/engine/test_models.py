"""Logits against transformers', and the models that must be refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import Batch, Span
from genq_engine.models.decoder import build_decoder
from genq_engine.models.fused import FusedDecoder
from genq_protocol import ModelError
from tests.support.engines import load, random_ids, threads_restored
from tests.support.models import DISTILGPT2, FAMILIES, RARER_FAMILIES, SMOL, Truth, rope, save_tiny

ALL_FAMILIES = FAMILIES | RARER_FAMILIES
PROSE = (
    "The harbour was quiet that morning. Fishermen mended their nets on the quay, gulls circled above the "
    "market, and a ferry crept out past the lighthouse towards the islands, where 42 people still live."
)


@torch.inference_mode()
def our_logits(engine, prompts, chunk):
    """Every position's logits, from packed and chunked passes over interleaved blocks."""
    executor, logits = engine.executor, [[] for _ in prompts]
    tables = [list(range(index, 40, len(prompts)))[::-1] for index in range(len(prompts))]
    for start in range(0, max(map(len, prompts)), chunk):
        pieces = {n: prompt[start : start + chunk] for n, prompt in enumerate(prompts) if len(prompt) > start}
        spans = [Span(piece, start, tables[n], len(piece)) for n, piece in pieces.items()]
        batch = Batch.pack(spans, executor.kernels.block_size, executor.kernels.device)
        rows = executor.decoder(batch, executor.caches)
        for n, part in zip(pieces, rows.split([span.logits for span in spans]), strict=True):
            logits[n].append(part.float().cpu())
    return [torch.cat(parts) for parts in logits]


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_float32_logits_match_transformers(tmp_path, monkeypatch, family, kernels):
    if kernels == "reference":
        monkeypatch.setattr("genq_engine.assembly.choose_kernels", Kernels)
    model_type, config = ALL_FAMILIES[family]
    model, prompts = save_tiny(tmp_path, model_type, **config), [random_ids(75), random_ids(38)]
    engine, truth = load(model), Truth(model)
    fusable = model_type in ("llama", "mistral", "qwen2", "qwen3") and family != "llama-gelu"
    assert isinstance(engine.executor.decoder, FusedDecoder) == fusable
    for prompt, logits in zip(prompts, our_logits(engine, prompts, chunk=37), strict=True):
        torch.testing.assert_close(logits, truth.logits(prompt), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ALL_FAMILIES)
@threads_restored()
def test_a_tokens_logits_are_the_same_in_any_batch_and_on_any_threads(tmp_path, family):
    """float32 rounds no difference away. This width leaves a tail after torch's vectors."""
    model_type, config = ALL_FAMILIES[family]
    model = save_tiny(tmp_path, model_type, **config, intermediate_size=1000)
    prompts = [random_ids(40), random_ids(131)]
    (alone,) = our_logits(load(model, threads=1), prompts[:1], chunk=3)
    assert torch.equal(our_logits(load(model, threads=3), prompts, chunk=131)[0], alone)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_weights_of_experts_are_not_held_twice(tmp_path, monkeypatch, family):
    stacked = []

    def note_experts(model, *arguments):
        stacked.extend(StorageWeakRef(weight.untyped_storage()) for weight in model.parameters() if weight.dim() == 3)
        return build_decoder(model, *arguments)

    monkeypatch.setattr("genq_engine.assembly.build_decoder", note_experts)
    model_type, config = FAMILIES[family]
    engine = load(save_tiny(tmp_path, model_type, **config), dtype="bfloat16")
    assert len(stacked) == 2 * len(engine.executor.decoder.layers)
    assert all(storage.expired() for storage in stacked)


@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(model):
    engine = load(model, dtype="bfloat16")
    prompts = [engine.checkpoint.tokenizer(PROSE).input_ids[start:] for start in range(0, 24, 4)]
    exact, theirs = (
        torch.cat(list(map(Truth(model, dtype).logits, prompts))) for dtype in (torch.float32, torch.bfloat16)
    )
    ours = torch.cat(our_logits(engine, prompts, chunk=16))
    # The general path does the same roundings as transformers, so its error differs only by chance.
    margin = 1 if isinstance(engine.executor.decoder, FusedDecoder) else 1.15
    assert (ours - exact).square().mean().sqrt() <= margin * (theirs - exact).square().mean().sqrt()


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("qwen3_5_text", {"num_key_value_heads": 2, "head_dim": 16}, "linear_attention layers"),
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("llama4_text", {"num_key_value_heads": 2, "intermediate_size_mlp": 8, "num_local_experts": 2}, "chunked"),
        ("bloom", {}, "another attention function"),
        ("mamba", {}, "Cannot load"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, "numbers positions in its own way"),
        ("llama", {"num_key_value_heads": 3}, "do not fit together"),
        ("bert", {}, "not causal"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(tmp_path, model_type, config, cause):
    with pytest.raises(ModelError, match=cause):
        load(save_tiny(tmp_path, model_type, **config))


def test_a_layer_that_skips_our_attention_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.LlamaAttention.forward",
        lambda _self, hidden_states, **_: (hidden_states, None),
    )
    with pytest.raises(ModelError, match="2 layers call attention 0 times"):
        load(save_tiny(tmp_path))


def test_longrope_is_capped_at_its_static_range(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 64}
    model = save_tiny(tmp_path, "phi3", original_max_position_embeddings=64, **rope("longrope", **factors))
    engine, prompt = load(model), random_ids(64)
    assert min(engine.info.size) == 64
    torch.testing.assert_close(our_logits(engine, [prompt], 20)[0], Truth(model).logits(prompt), atol=2e-4, rtol=1e-4)
    with pytest.raises(ModelError, match="at most 64"):
        load(model, max_context=65)


def test_a_rope_whose_scale_follows_the_length_is_capped_too(tmp_path):
    scales = rope("yarn", factor=8.0, short_mscale=1.0, long_mscale=1.2, original_max_position_embeddings=64)
    model = save_tiny(tmp_path, "phimoe", **RARER_FAMILIES["phimoe"][1], **scales)
    assert min(load(model).info.size) == 64


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ModelError, match=r"lacks 1 of the weights.*up_proj"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"intermediate_size": 99}, "down_proj.weight has another shape"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size.*wide"),
        ("generation_config.json", {"do_sample": True, "top_p": 1.5}, "top_p"),
        ("generation_config.json", None, "generation_config.json.*not a valid JSON"),
    ],
)
def test_a_broken_file_is_refused_in_one_line_with_its_cause(tmp_path, file, change, cause):
    path = Path(save_tiny(tmp_path), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | change) if change else "{")
    with pytest.raises(ModelError, match=cause) as refusal:
        load(str(tmp_path))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_the_programs_default_dtype_changes_nothing(tmp_path, family, default):
    model, prompts = save_tiny(tmp_path, family), [random_ids(20)]
    expected = our_logits(load(model), prompts, 8)
    torch.set_default_dtype(default)
    try:
        assert torch.equal(our_logits(load(model), prompts, 8)[0], expected[0])
    finally:
        torch.set_default_dtype(torch.float32)


def test_pickled_weights_are_refused(tmp_path):
    save_tiny(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="safetensors"):
        load(str(tmp_path))


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    with pytest.raises(ModelError, match="custom code"):
        load(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_the_fingerprint_follows_the_weights_and_not_the_folder_or_dtype(tmp_path):
    def fingerprint(name, seed, dtype="float32"):
        return load(save_tiny(tmp_path / name, seed=seed), dtype=dtype).checkpoint.fingerprint

    assert fingerprint("a", 1) == fingerprint("b", 1, "bfloat16") != fingerprint("c", 2)
