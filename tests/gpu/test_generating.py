"""Whole jobs through the GPU's kernels, its padded steps and its overlap."""

from functools import partial

import pytest
import torch

from benchmarks.gpu.shapes import SHAPES
from genq_engine.kernels.batch import Batch, Span
from genq_engine.sampling.sampler import Sampler
from genq_protocol import Sampling
from tests.gpu.backends import RealCard
from tests.gpu.test_compiling import USUAL
from tests.sampling.test_sampler_cases import CASES, chain_of
from tests.support.engines import add, count_passes, drain, generate, greedy, load_drafting, random_ids
from tests.support.models import FAMILIES, Truth, rope, save_tiny
from tests.support.sampling import assert_same_logits

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
MODELS = {
    "qwen3": SMALL | {"num_hidden_layers": 2},
    "gemma2": SMALL | {"sliding_window": 4, "layer_types": ["sliding_attention"], "attn_logit_softcapping": 0.5},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("small"), "qwen3", **SMALL)


def is_replayed(engine):
    return type(engine.executor.bound_decoder).__name__ == "Graphs"


def load_small(gpu, model, **settings):
    """With few buckets, since the interpreter is slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("genq_engine.executor.hardware._MOST_REPLAYED", 8)
        return gpu.load(model, **settings)


def assert_writes_as_transformers(engine, model, prompt_lengths, tokens):
    prompts = [random_ids(length) for length in prompt_lengths]
    for n, prompt in enumerate(prompts):
        add(engine, str(n), prompt, greedy(tokens))
    outcomes, truth = drain(engine), Truth(model)
    for n, prompt in enumerate(prompts):
        assert len(outcomes[str(n)].token_ids) == tokens
        truth.assert_greedy(prompt, outcomes[str(n)].token_ids)


@pytest.mark.parametrize("family", MODELS)
def test_jobs_write_transformers_tokens_on_both_model_paths(gpu, tmp_path, family):
    model = save_tiny(tmp_path, family, **MODELS[family])
    engine = load_small(gpu, model, chunk_size=4)
    assert is_replayed(engine)
    assert_writes_as_transformers(engine, model, [1, 5], 3)


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt2", "gpt_oss"])
def test_long_jobs_write_transformers_tokens_with_graphs_on_and_off(tmp_path, family, graphs):
    model = save_tiny(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    engine = RealCard().load(model, chunk_size=256, cuda_graphs=graphs, speculation=True)
    assert_writes_as_transformers(engine, model, [1, 300, 17, 33, 150], 40)


def test_a_cancelled_jobs_blocks_are_reused_and_drafts_are_replayed(gpu, small):
    engine, prompt = load_small(gpu, small, speculation=True), [*random_ids(13), 7, 7, 7, 7]
    add(engine, "cancelled", prompt, greedy(50))
    engine.step()
    engine.step()
    assert engine.cancel("cancelled")
    job = add(engine, "next", prompt, greedy(5))
    job.drafter.propose = lambda _, most: [1, 2][:most]
    passes = count_passes(engine)
    Truth(small).assert_greedy(prompt, drain(engine)["next"].token_ids)
    assert job.cached_tokens == 16 and 3 in passes


def test_a_draft_model_is_checked_and_replayed_and_overlap_gives_way_to_it(gpu, small, monkeypatch):
    from genq_engine.kernels.cuda import CudaKernels

    checked, prepare = [], CudaKernels.prepare

    def note_check(kernels, layers, limits):
        checked.append(len(layers))
        prepare(kernels, layers, limits)

    monkeypatch.setattr(CudaKernels, "prepare", note_check)
    engine = load_drafting(small, small, load=partial(load_small, gpu))
    assert type(engine.speculator.draft_model.executor.bound_decoder).__name__ == "Graphs"
    assert checked == [1, 1]
    passes = count_passes(engine)
    assert_writes_as_transformers(engine, small, [7], 6)
    assert len(passes) <= 3 and engine.stats().accepted_tokens == engine.stats().drafted_tokens


@torch.inference_mode()
def test_a_padded_step_gives_the_same_logits_and_writes_the_same_slots(gpu, small):
    executor = load_small(gpu, small, kv_cache_tokens=96).executor
    steps = [
        [Span([5] * 4, 30, [4, 2, 5], 1), Span([6], 0, [1], 0), Span([7, 8, 9], 3, [0], 3)],  # It fills its bucket.
        [Span([1], 6, [0], 1), Span([2, 3, 4, 5], 15, [1, 3], 4)],  # Over what that left in the buffers.
        [Span([3], 7, [0], 1)] + [Span([4], 0, [block], 1) for block in (2, 4)],
        [Span([9] * 3, 8, [0], 0)],
    ]
    for part in executor.caches[0]:
        part.normal_()
    copies = [type(cache)(*(part.clone() for part in cache)) for cache in executor.caches]
    for spans in steps:
        batch = Batch.pack(spans, executor.kernels.block_size, executor.kernels.device)
        torch.testing.assert_close(executor.bound_decoder(batch), executor.decoder(batch, copies), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(executor.caches, copies, atol=1e-4, rtol=1e-4)


def test_a_model_that_reads_values_back_runs_without_graphs(gpu, tmp_path):
    model = save_tiny(tmp_path, "llama", hidden_act="gelu", **SMALL, **rope("dynamic", factor=2.0))
    with pytest.warns(UserWarning, match="without CUDA graphs.*reads values back"):
        engine = load_small(gpu, model)
    Truth(model).assert_greedy([1, 2], generate(engine, [1, 2], greedy(2)).token_ids)


def test_graphs_that_replay_wrongly_are_not_used(gpu, small, monkeypatch):
    monkeypatch.setattr("genq_engine.kernels.cuda.padding.PaddedBatch.fill", lambda *_: None)
    with pytest.warns(UserWarning, match="without CUDA graphs.*other logits"):
        assert not is_replayed(load_small(gpu, small))


def test_top_p_without_ranking_keeps_what_llama_cpp_keeps(gpu):
    sampler = Sampler(gpu.kernels(torch.float32))
    cases = [case for case in CASES if case["params"].get("top_p", 1) < 1 and not case["params"].get("top_k")]
    unranked = 0
    for case in cases:
        *_, left = sampler.run_chain(torch.tensor([case["logits"]], device=gpu.device), [chain_of(case).next_row()])
        if left.token_ids is None:
            unranked += 1
            assert_same_logits([None if x == -torch.inf else x for x in left.logits[0].tolist()], case["expected"])
    assert unranked > 3


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [True, False])
def test_the_usual_jobs_never_make_the_host_wait_but_for_their_tokens(tmp_path, graphs):
    model = SHAPES["Qwen3-0.6B"]._replace(layers=2).save(tmp_path, RealCard.device)
    sizes = {"max_jobs": None, "kv_cache_tokens": None, "max_context": 1024}
    engine = RealCard().load(model, dtype="bfloat16", cuda_graphs=graphs, **sizes)
    assert is_replayed(engine) == graphs
    for n, settings in enumerate([*USUAL, {"logprobs": 2}, {"min_tokens": 5}, {"guidance_scale": 2}] * 4):
        add(engine, str(n), random_ids(100 + 7 * n), Sampling(max_tokens=20, ignore_eos=True, **settings))
    torch.cuda.set_sync_debug_mode("error")  # It does not count waiting for an event.
    try:
        outcomes = drain(engine)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {(outcome.ending, len(outcome.token_ids)) for outcome in outcomes.values()} == {("length", 20)}
