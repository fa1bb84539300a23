"""A draft model changes how many steps a job takes, and nothing else."""

import itertools
import random
import shutil

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from genq_engine import Engine, EngineSettings, Progress
from genq_engine.core.speculation.costs import PassCost
from genq_engine.core.speculation.prompt_lookup import Drafter, Match
from genq_engine.executor import hardware
from genq_protocol import ModelError, Sampling
from genq_worker import embedded
from tests.features.test_images import chat, noise
from tests.features.test_together import FEW, SETTINGS, assert_same
from tests.support.commands import genq
from tests.support.engines import (
    DRAFT_COST,
    PATIENCE,
    add,
    audit,
    before_forward,
    count_passes,
    drain,
    generate,
    greedy,
    load,
    load_drafting,
    note_passes,
    poisoned,
    random_ids,
    script,
    user,
)
from tests.support.models import VOCAB_SIZE, Truth, byte_tokenizer, save_tiny
from tests.support.vision import save_tiny_vision

TOO_SLOW = PassCost([1], [100.0])


@pytest.fixture(scope="module")
def plain(tiny):
    return load(tiny)


@pytest.fixture(scope="module")
def similar(tiny, tmp_path_factory):
    """A model that agrees with `tiny` more often than not."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("similar"), dirs_exist_ok=True)
    weights, generator = load_file(f"{tiny}/model.safetensors"), torch.Generator().manual_seed(0)
    blurred = {name: each + 0.01 * torch.randn(each.shape, generator=generator) for name, each in weights.items()}
    save_file(blurred, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("unrelated"), "gpt2", seed=1, num_hidden_layers=1)


@pytest.fixture
def _no_lookup(monkeypatch):
    monkeypatch.setattr(Drafter, "look_up", lambda *_: Match(0, []))


def note_draft_passes(engine, hook=lambda inputs: None):
    """A list that gains the number of tokens in each of the draft model's passes."""
    executor, passes = engine.speculator.draft_model.executor, []

    def noted(method):
        def run(inputs):
            passes.append(sum(len(each.token_ids) for each in inputs))
            hook(inputs)
            return method(inputs)

        return run

    executor.compute, executor.predict = noted(executor.compute), noted(executor.predict)
    return passes


def set_draft_cost(engine, cost):
    draft_model = engine.speculator.draft_model
    draft_model.costs = draft_model.costs._replace(draft=cost)


def with_vocabulary(model, folder, size):
    resized = AutoModelForCausalLM.from_pretrained(model)
    torch.manual_seed(0)
    resized.resize_token_embeddings(size, mean_resizing=False)
    resized.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("overlap", [False, True])
def test_greedy_output_is_transformers_in_fewer_steps(tiny, similar, overlap):
    engine, prompt = load_drafting(tiny, similar, overlap=overlap), random_ids(40)
    passes = count_passes(engine)
    Truth(tiny).assert_greedy(prompt, generate(engine, prompt, greedy(100)).token_ids)
    assert len(passes) < 50
    assert 50 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


@pytest.mark.parametrize(("at_once", "kv_cache_tokens", "overlap"), [(1, 4096, False), (3, 224, False), (3, 224, True)])
def test_every_sampler_gives_the_same_tokens_and_scores(tiny, similar, plain, at_once, kv_cache_tokens, overlap):
    engine = load_drafting(tiny, similar, max_jobs=at_once, kv_cache_tokens=kv_cache_tokens, overlap=overlap)
    draft_passes, prompt = note_draft_passes(engine), random_ids(40)
    common = {"logit_bias": dict.fromkeys(FEW, 5), "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    samplings = [Sampling(seed=n, **common | fields) for n, fields in enumerate([*SETTINGS, {"min_tokens": 20}])]
    for n, sampling in enumerate(samplings):
        add(engine, str(n), prompt, sampling)
    outcomes = drain(engine)
    for n, sampling in enumerate(samplings):
        assert_same(outcomes[str(n)], generate(plain, prompt, sampling))
    assert draft_passes and 50 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
    assert bool(engine.scheduler.preemptions) == (at_once > 1)


@pytest.mark.usefixtures("_no_lookup")
@pytest.mark.parametrize(("seed", "overlap"), [(0, False), (1, False), (2, True)])
def test_a_model_that_drafts_for_itself_is_never_wrong_whatever_happens_to_the_cache(
    tiny, plain, monkeypatch, seed, overlap
):
    """One stale or unwritten key would make a guess wrong, and so would a draw with another random number."""
    monkeypatch.setattr("genq_engine.executor.draft_executor._TEMPERATURE_SCALE", 1)
    engine = load_drafting(tiny, tiny, kv_cache_tokens=224, chunk_size=16, max_jobs=3, overlap=overlap)
    for cache in engine.speculator.draft_model.executor.caches:
        for part in cache:
            part.fill_(torch.nan)
    rng, waiting, expected, jobs, checked = random.Random(seed), [], {}, [], []
    for n in range(24):
        prompt = random_ids(70, seed=n % 2)[: rng.choice([1, 16, 33, 70])]
        sampling = Sampling(seed=n % 3, max_tokens=rng.choice([3, 40, 70]), top_k=20, top_p=0.9, ignore_eos=True)
        written = generate(plain, prompt, sampling).token_ids
        expected[str(n)] = prompt + written
        waiting.append((str(n), prompt, sampling, Progress(written[: rng.choice([0, 0, len(written) // 2])])))

    def check_drafts(plan):
        for entry in plan.entries:
            assert entry.draft == expected[entry.job.id][entry.computed :][: len(entry.draft)]
            checked.extend(entry.draft)

    def cancel_sometimes(inputs):
        if rng.random() < 0.01:
            engine.cancel(rng.choice(inputs).job.id)

    before_forward(engine, check_drafts)
    note_draft_passes(engine, cancel_sometimes)
    while waiting or engine.busy:
        if waiting and rng.random() < 0.15:
            jobs.append(add(engine, *waiting.pop(), priority=rng.choice(["high", "normal", "low"])))
        if rng.random() < 0.15:
            set_draft_cost(engine, rng.choice([DRAFT_COST, DRAFT_COST, TOO_SLOW]))
        engine.step()
        audit(engine)
    for job in jobs:
        assert job.sequence.token_ids == expected[job.id][: len(job.sequence.token_ids)]
    assert len(checked) > 200 and engine.scheduler.preemptions
    assert not engine.speculator.draft_model._given_up, "it read a slot that was never written"


@pytest.mark.usefixtures("_no_lookup")
def test_each_draft_is_what_transformers_writes_with_the_draft_model_even_after_a_wrong_one(tiny, similar):
    engine, truth = load_drafting(tiny, similar), Truth(similar)
    steps = note_passes(engine, lambda plan: (list(plan.entries[0].job.sequence.token_ids), plan.entries[0].draft))
    costs = itertools.cycle([DRAFT_COST, TOO_SLOW])  # In a pause, nothing overwrites the keys of a wrong guess.
    before_forward(engine, lambda _plan: set_draft_cost(engine, next(costs)))
    generate(engine, random_ids(10), greedy(100))
    for text, draft in steps:
        if draft:
            truth.assert_greedy(text, draft)
    assert engine.stats().drafted_tokens > engine.stats().accepted_tokens + 20


@pytest.mark.usefixtures("_no_lookup")
def test_the_draft_model_computes_a_shared_prefix_once_and_a_chunk_at_a_time(tiny):
    engine, prefix = load_drafting(tiny, tiny, chunk_size=64), random_ids(192)
    passes = note_draft_passes(engine)
    for n in range(2):
        add(engine, str(n), [*prefix, n], greedy(40))
    drain(engine)
    assert max(passes) == 64 and 192 < sum(passes) < 192 + 2 * 41
    passes.clear()
    generate(engine, [*prefix, 2], greedy(40))
    assert 0 < sum(passes) <= 41


@pytest.mark.usefixtures("_no_lookup")
def test_it_backs_off_from_a_draft_model_that_is_wrong_and_returns_when_it_is_right(tiny):
    engine = load_drafting(tiny, tiny)
    set_draft_cost(engine, PassCost([1, 16], [0.1, 0.2]))
    model, passes = engine.executor, note_draft_passes(engine)
    generate(script(engine, random_ids(400)), [0], greedy(400))
    assert 0 < len(passes) < 0.25 * 400
    engine.executor = model
    steps = count_passes(engine)
    generate(engine, [0], greedy(400))
    assert len(steps) < 100


@pytest.mark.usefixtures("_no_lookup")
@pytest.mark.parametrize(("jobs", "prompt_tokens", "max_tokens"), [(16, 1, 20), (64, 1, 20), (1, 2000, 16)])
def test_it_does_not_run_for_a_full_batch_or_a_short_answer_to_a_long_prompt(tiny, jobs, prompt_tokens, max_tokens):
    engine = load_drafting(tiny, tiny)
    passes = note_draft_passes(engine)
    for n in range(jobs):
        add(engine, str(n), random_ids(prompt_tokens, n), greedy(max_tokens))
    drain(engine)
    assert not passes


@pytest.mark.usefixtures("_no_lookup")
def test_after_a_long_prompt_it_catches_up_once_the_answer_has_proved_long(tiny):
    engine, written = load_drafting(tiny, tiny), []
    note_draft_passes(engine, lambda inputs: written.append(inputs[0].job.completion_tokens))
    generate(engine, random_ids(3000), greedy(300))
    assert 32 < written[0] < 100 and engine.stats().accepted_tokens > 150


@pytest.mark.usefixtures("_no_lookup")
@pytest.mark.parametrize("bound_by_memory_up_to", [4, 12])
def test_drafts_are_as_long_as_the_machine_verifies_cheaply(tiny, bound_by_memory_up_to):
    engine = load_drafting(tiny, tiny)
    draft_model = engine.speculator.draft_model
    draft_model.costs = draft_model.costs._replace(target=PassCost([1, bound_by_memory_up_to], [1.0, 1.0]))
    passes = count_passes(engine)
    generate(engine, [0], greedy(300))
    assert set(passes[-10:-1]) == {bound_by_memory_up_to}


def test_prompt_lookup_takes_over_for_a_job_that_copies_its_prompt(tiny):
    text = random_ids(300, below=128)
    engine = script(load_drafting(tiny, tiny, chunk_size=512), text)
    passes, draft_passes = count_passes(engine), note_draft_passes(engine)
    assert generate(engine, text, greedy(300)).token_ids == text
    assert len(passes) < 300 / 5 and len(draft_passes) < 20


@pytest.mark.usefixtures("_no_lookup")
def test_a_draft_model_with_a_shorter_context_drafts_up_to_its_end(tiny, tmp_path, plain):
    short = save_tiny(tmp_path, num_key_value_heads=2, max_position_embeddings=50)
    engine, ends = load_drafting(tiny, short), []
    note_draft_passes(engine, lambda inputs: ends.extend(each.start + len(each.token_ids) for each in inputs))
    assert_same(generate(engine, "Once", greedy(100)), generate(plain, "Once", greedy(100)))
    assert max(ends) == 50 and engine.info.size.context == 8192


def test_a_draft_model_of_another_family_changes_nothing(tiny, unrelated, plain):
    engine, sampling = load_drafting(tiny, unrelated), Sampling(seed=0, max_tokens=50, logprobs=0)
    passes = note_draft_passes(engine)
    assert_same(generate(engine, "Once", sampling), generate(plain, "Once", sampling))
    assert passes and engine.info == plain.info


@pytest.mark.usefixtures("_no_lookup")
@pytest.mark.parametrize(("target_size", "draft_size"), [(320, 288), (VOCAB_SIZE, 320)])
def test_embedding_tables_may_be_padded_to_different_sizes(tiny, tmp_path, target_size, draft_size):
    target = with_vocabulary(tiny, tmp_path / "target", target_size)
    engine = load_drafting(target, with_vocabulary(tiny, tmp_path / "draft", draft_size))
    last = target_size - 1
    sampling = Sampling(seed=0, max_tokens=60, top_k=3, logit_bias={last: 2, 0: False}, ignore_eos=True)
    prompt = [last, *random_ids(30)]
    assert_same(generate(engine, prompt, sampling), generate(load(target), prompt, sampling))
    assert engine.stats().accepted_tokens > 0


@pytest.mark.usefixtures("_no_lookup")
def test_a_nan_in_the_draft_model_stops_only_that_jobs_drafts(tiny, tmp_path, plain):
    engine, clean = load_drafting(tiny, poisoned(tiny, tmp_path)), random_ids(64, below=255)
    sampling = greedy(30, logit_bias={255: False})
    assert_same(generate(engine, [*clean, 255], sampling), generate(plain, [*clean, 255], sampling))
    assert engine.stats().drafted_tokens == 0
    assert_same(generate(engine, [*clean, 1], sampling), generate(plain, [*clean, 1], sampling))
    assert engine.stats().accepted_tokens == engine.stats().drafted_tokens > 20


@pytest.mark.usefixtures("_no_lookup")
@pytest.mark.parametrize("after_passes", [1, 3])
def test_a_job_cancelled_while_it_is_drafted_for_is_left_out_of_the_step(tiny, plain, after_passes):
    engine, drafted_for = load_drafting(tiny, tiny), []

    def cancel(inputs):
        drafted_for.append({each.job.id for each in inputs})
        if len(drafted_for) == after_passes:
            assert engine.cancel("cancelled")

    note_draft_passes(engine, cancel)
    add(engine, "cancelled", random_ids(20), greedy(50))
    add(engine, "other", random_ids(21), greedy(50))
    outcomes = drain(engine)
    assert (outcomes["cancelled"].ending, len(outcomes["cancelled"].token_ids)) == ("cancelled", 1)
    assert_same(outcomes["other"], generate(plain, random_ids(21), greedy(50)))
    assert set().union(*drafted_for[after_passes:]) == {"other"}


@pytest.mark.usefixtures("_no_lookup")
def test_a_vision_model_has_drafts_for_its_jobs_that_have_no_image(tiny, tmp_path):
    model = save_tiny_vision(tmp_path)
    engine, plain = load_drafting(model, model), load(model)
    for messages, has_drafts in [(chat(noise(0), "?"), False), (chat("Hello"), True)]:
        assert_same(generate(engine, messages, greedy(20)), generate(plain, messages, greedy(20)))
        assert bool(engine.stats().accepted_tokens) == has_drafts
    assert load_drafting(model, tiny).speculator.draft_model  # That one lacks only added tokens.


def test_both_caches_share_the_memory(tiny, unrelated, monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda _: 8 * 2**20)
    engine = load_drafting(tiny, unrelated, kv_cache_tokens=None)
    caches = engine.executor.caches + engine.speculator.draft_model.executor.caches
    assert 0.9 * 2 * 2**20 < sum(part.nbytes for cache in caches for part in cache) <= 2 * 2**20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": 98, "b": 97}, "token 97 is 'b' in this one and 'a' in the main one"),
        ({"<s>": 256, "</s>": 257, "<other>": 258}, "token 258 is '<other>' in this one and '<eot>' in the main one"),
        ({"<s>": 256, "</s>": 257, "<eot>": 258, "ab": 259}, "token 259 is 'ab' in this one and missing in the main"),
    ],
)
def test_a_draft_model_with_other_tokens_is_refused(tiny, tmp_path, change, message):
    usual = byte_tokenizer().backend_tokenizer
    other = Tokenizer(models.BPE(usual.get_vocab(with_added_tokens=False) | change, []))
    other.pre_tokenizer, other.decoder = usual.pre_tokenizer, usual.decoder
    draft = save_tiny(tmp_path, tokenizer=PreTrainedTokenizerFast(tokenizer_object=other), vocab_size=288)
    with pytest.raises(ModelError, match=f"^Cannot load the model {draft}: .*{message}.*--draft-model"):
        load_drafting(tiny, draft)


def test_a_missing_draft_model_and_one_without_speculation_are_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match=f"^Cannot load the model {tmp_path}: it has no config.json"):
        load_drafting(tiny, str(tmp_path))
    with pytest.raises(ValidationError, match="a draft model needs speculation"):
        EngineSettings(model=tiny, draft_model=tiny, speculation=False)
    status, _, error = genq("run", "Hi", "--model", tiny, "--draft-model", tiny, "--no-speculation")
    assert status == 2 and "a draft model needs speculation" in error


def test_the_setting_reaches_the_engine_from_a_flag_a_variable_and_a_keyword(
    tiny, similar, plain, tmp_path, monkeypatch
):
    engines, real = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda settings: engines.append(real(settings)) or engines[-1])
    expected = generate(plain, user("Hi"), greedy(6)).text
    with embedded(tiny, draft_model=similar) as client:
        assert client.submit(messages=user("Hi"), sampling=greedy(6)).result(PATIENCE).text == expected
    assert genq("run", "Hi", "--model", tiny, "--max-tokens=6", "--draft-model", similar).status == 0
    monkeypatch.setenv("GENQ_DRAFT_MODEL", similar)
    (tmp_path / "in").write_text('{"prompt": "Hi", "sampling": {"max_tokens": 2}}\n')
    assert genq("batch", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--model", tiny).status == 0
    assert [bool(engine.speculator.draft_model) for engine in engines] == [True] * 3
