"""Log-probabilities, against transformers'."""

import pytest

from genq_engine import Progress
from genq_engine.executor import hardware
from genq_protocol import JobFailed, Sampling
from tests.support.engines import add, drain, generate, greedy, load, note_passes, poisoned, random_ids
from tests.support.models import VOCAB_SIZE, Truth, save_tiny


def assert_scores(entries, token_ids, truth, first, top):
    """`entries` are for `token_ids[first:]`."""
    expected = truth.logits(token_ids).log_softmax(dim=1)
    assert [entry.id for entry in entries] == token_ids[first:]
    for position, entry in enumerate(entries, first):
        if position == 0:
            assert (entry.logprob, entry.top) == (None, [])
            continue
        row = expected[position - 1]
        assert entry.logprob == pytest.approx(row[entry.id].item(), abs=1e-4)
        assert [rival.logprob for rival in entry.top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-4)
        assert all(rival.logprob == pytest.approx(row[rival.id].item(), abs=1e-4) for rival in entry.top)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_they_are_the_raw_distributions_whatever_the_sampler_does_cold_and_warm(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type)
    engine, truth, prompt = load(model, chunk_size=32), Truth(model), random_ids(97)
    settings = [
        {"logprobs": 0, "prompt_logprobs": 3},
        {"logprobs": 20, "prompt_logprobs": 0, "guidance_scale": 3, "negative_prompt": random_ids(40)},
        {"logprobs": 2, "prompt_logprobs": 1, "temperature": 3, "regex": "[a-z]{30}", "repeat_penalty": 2},
    ]
    for _ in ("cold", "warm"):
        add(engine, "unscored", prompt, greedy(12))
        for n, fields in enumerate(settings):
            add(engine, str(n), prompt, Sampling(max_tokens=12, **fields))
        outcomes = drain(engine)
        assert outcomes["unscored"].logprobs == outcomes["unscored"].prompt_logprobs == []
        for n, fields in enumerate(settings):
            outcome = outcomes[str(n)]
            assert_scores(outcome.prompt_logprobs, prompt, truth, 0, fields["prompt_logprobs"])
            assert_scores(outcome.logprobs, prompt + outcome.token_ids, truth, len(prompt), fields["logprobs"])


@pytest.mark.parametrize("length", [1, 2, 512])
def test_max_tokens_0_only_scores_even_a_full_context_and_does_so_in_slices(tmp_path, monkeypatch, length):
    monkeypatch.setattr(hardware, "_SCORED_LOGITS", 50 * VOCAB_SIZE)
    model, prompt = save_tiny(tmp_path), random_ids(length)
    engine = load(model, chunk_size=1024)
    rows = note_passes(engine, lambda plan: plan.logit_rows)
    outcome = generate(engine, prompt, Sampling(max_tokens=0, prompt_logprobs=2))
    assert (outcome.token_ids, outcome.ending) == ([], "length") and max(rows) <= 50
    assert_scores(outcome.prompt_logprobs, prompt, Truth(model), 0, 2)


@pytest.mark.parametrize("already", [1, 2, 33, 34, 79, 80])
def test_scoring_resumes_from_the_entries_already_given(tiny, already):
    engine, prompt = load(tiny, chunk_size=16), random_ids(80)
    generate(engine, prompt, greedy(1))
    add(engine, "job", prompt, Sampling(max_tokens=0, prompt_logprobs=1), Progress(prompt_logprobs=already))
    assert_scores(drain(engine)["job"].prompt_logprobs, prompt, Truth(tiny), already, 1)


def test_entries_have_their_tokens_text(tiny):
    outcome = generate(load(tiny), "aé", Sampling(max_tokens=0, prompt_logprobs=0))
    assert [entry.text for entry in outcome.prompt_logprobs] == ["<s>", "a", "�", "�"]


def test_a_nan_in_the_prompt_fails_the_job_and_is_never_a_score(tiny, tmp_path):
    engine = load(poisoned(tiny, tmp_path))
    outcome = generate(engine, [1, 2, 255, 3], Sampling(max_tokens=0, prompt_logprobs=0))
    assert (outcome.ending.code, outcome.prompt_logprobs) == ("non_finite_logits", [])


def test_the_bytes_of_a_character_that_spans_tokens_are_kept(tiny):
    scored = generate(load(tiny), "a€", Sampling(max_tokens=0, prompt_logprobs=0)).prompt_logprobs[-4:]
    assert [entry.raw_bytes for entry in scored] == [None, [0xE2], [0x82], [0xAC]]
    assert b"".join(entry.piece for entry in scored).decode() == "a€"


def test_a_job_that_scored_its_prompt_in_fewer_tokens_writes_on_and_scores_no_more(tiny):
    engine, prompt = load(tiny), random_ids(30)
    expected = generate(engine, prompt, greedy(6)).token_ids
    add(engine, "job", prompt, greedy(6, prompt_logprobs=0), Progress(expected[:2], prompt_logprobs=25))
    outcome = drain(engine)["job"]
    assert (outcome.token_ids, outcome.prompt_logprobs) == (expected[2:], [])


def test_a_prompt_that_was_half_scored_in_other_tokens_fails_and_is_not_misaligned(tiny):
    engine, scoring = load(tiny), greedy(1, prompt_logprobs=0)
    add(engine, "same", random_ids(30), scoring, Progress(prompt_logprobs=9, prompt_tokens=30))
    with pytest.raises(JobFailed, match="other tokens"):
        add(engine, "other", random_ids(30), scoring, Progress(prompt_logprobs=9, prompt_tokens=31))
