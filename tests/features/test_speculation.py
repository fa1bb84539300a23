"""Speculation by prompt lookup changes how many steps a job takes, and nothing else."""

import random

import pytest

from genq_engine.core.speculation.prompt_lookup import Drafter
from genq_protocol import Sampling
from tests.features.test_together import FEW, SETTINGS, assert_same
from tests.support.engines import add, count_passes, drain, generate, greedy, load, random_ids, script


@pytest.mark.parametrize(("at_once", "kv_cache_tokens"), [(1, 4096), (3, 288)])
def test_every_sampler_gives_the_same_tokens_and_scores_with_it_on(tiny, at_once, kv_cache_tokens):
    plain, guessing = load(tiny), load(tiny, speculation=True, max_jobs=at_once, kv_cache_tokens=kv_cache_tokens)
    prompt, passes = random.Random(0).choices(FEW, k=40), count_passes(guessing)
    # With three likely tokens, some guesses are right and many are wrong.
    common = {"logit_bias": dict.fromkeys(FEW, 9), "max_tokens": 90, "ignore_eos": True, "logprobs": 1}
    samplings = [Sampling(seed=n, **common | fields) for n, fields in enumerate(SETTINGS)]
    for n, sampling in enumerate(samplings):
        add(guessing, str(n), prompt, sampling)
    outcomes = drain(guessing)
    for n, sampling in enumerate(samplings):
        assert_same(outcomes[str(n)], generate(plain, prompt, sampling))
    written = sum(len(outcome.token_ids) for outcome in outcomes.values())
    assert len(passes) < 0.9 * written < sum(passes)


@pytest.mark.parametrize(
    ("fields", "is_one_call"),
    [
        ({}, True),
        ({"logit_bias": {1: 2, 2: False}, "logprobs": 2}, True),
        ({"min_tokens": 6}, False),  # The allowed tokens change in the middle of a draft.
        ({"xtc_probability": 0.5, "xtc_threshold": 0.02}, False),
        ({"repeat_penalty": 1.5}, False),
    ],
)
def test_a_draft_is_verified_in_one_sampler_call_unless_the_jobs_state_is_in_the_way(tiny, fields, is_one_call):
    prompt, sampling = random_ids(20), Sampling(seed=1, max_tokens=17, **fields)
    expected, engine, calls = generate(load(tiny), prompt, sampling), load(tiny, speculation=True), []
    draw = engine.executor.sampler.draw
    engine.executor.sampler.draw = lambda logits, rows: calls.append(len(rows)) or draw(logits, rows)
    passes = count_passes(engine)
    add(engine, "job", prompt, sampling).drafter.propose = lambda *_: expected.token_ids[1:-1]
    assert_same(drain(engine)["job"], expected)
    assert passes == [20, 16] and (calls == [1, 16]) == is_one_call
    assert engine.stats().drafted_tokens == engine.stats().accepted_tokens == 15


def test_a_rejected_draft_is_not_left_in_the_prefix_cache(tiny):
    engine, prompt = load(tiny, speculation=True), random.Random(0).choices(FEW, k=40)
    longer = prompt + generate(engine, prompt, Sampling(allowed_token_ids=FEW, max_tokens=90, seed=1)).token_ids
    job = add(engine, "next", longer, sampling := greedy(5, logprobs=0))
    assert_same(drain(engine)["next"], generate(load(tiny), longer, sampling))
    assert job.cached_tokens == 128


def test_an_edited_copy_of_the_prompt_takes_few_steps(tiny):
    text = random_ids(300, below=128)
    edited = [*text[:100], 1, 2, *text[103:200], *text[210:]]
    engine = script(load(tiny, speculation=True, chunk_size=512), edited)
    passes = count_passes(engine)
    assert generate(engine, text, Sampling()).token_ids[:-1] == edited
    assert len(passes) < len(edited) / 6


@pytest.mark.parametrize(
    ("sampling", "text", "ending"),
    [({"max_tokens": 17}, "abcdefghijklmnopq", "length"), ({"stop": "q"}, "abcdefghijklmnop", "stop")],
)
def test_a_job_ends_in_the_middle_of_a_draft(tiny, sampling, text, ending):
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    outcome = generate(script(load(tiny, speculation=True), alphabet), alphabet, Sampling(**sampling))
    assert (outcome.text, outcome.ending, len(outcome.token_ids)) == (text, ending, 17)


def test_it_backs_off_where_it_is_always_wrong_and_drafts_nothing_for_a_full_step(tiny):
    misleading = [token for n in range(200) for token in (1, 2, 3 + n)]
    engine = script(load(tiny, speculation=True), misleading)
    passes = count_passes(engine)
    generate(engine, [0], Sampling())
    assert 0 < sum(tokens > 1 for tokens in passes) < 0.05 * len(passes)

    passes = count_passes(script(engine, "a" * 50))
    for n in range(30):
        add(engine, str(n), "aaaa", Sampling())
    drain(engine)
    assert set(passes[1:]) == {30}


def test_a_match_is_of_whole_tokens():
    assert Drafter().propose([256, 512, 0, 9, 1, 2], 5) == []  # Its bytes hold those of [1, 2], one byte along.
    assert Drafter().propose([1, 2, 7, 256, 512, 0, 1, 2], 2) == [7, 256]
