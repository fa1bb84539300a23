"""What the recorded cases lack: large vocabularies, ties and cut-offs, mirostat, long histories and spellings."""

import math
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast

from genq_engine.frontend.text.vocabulary import Vocabulary
from genq_engine.sampling.breakers import breakers_for
from genq_protocol import Request, Sampling
from tests.sampling.plain import plain_chain, plain_dry
from tests.sampling.random_settings import random_params
from tests.support.engines import generate, greedy, load, random_ids
from tests.support.models import SMOL, Truth, save_tiny
from tests.support.sampling import SAMPLERS, assert_same_logits, before_the_draw, make_chain


def live_tokens(kernels, logits, **params):
    (row,) = before_the_draw([logits], [make_chain(params, len(logits))], kernels)
    return [token for token, logit in enumerate(row) if logit is not None]


@pytest.mark.parametrize("kernels", SAMPLERS)
def test_random_settings_in_one_batch_equal_the_plain_chain(kernels):
    rng, size, jobs = random.Random(0), 600, []
    for n in range(400):
        params = random_params(rng, n)
        spread = rng.choice([0.5, 2, 5])
        logits = torch.tensor([rng.gauss(0, spread) for _ in range(size)]).tolist()
        jobs.append((logits, params, rng.choices(range(4), k=30), rng.choices(range(4), k=10)))
    chains = [make_chain(params, size, prompt, written) for _, params, prompt, written in jobs]
    for job, got in zip(jobs, before_the_draw([job[0] for job in jobs], chains, kernels), strict=True):
        assert_same_logits(got, list(map(plain_chain(*job).get, range(size))), job[1])


@pytest.mark.parametrize("seed", range(60))
def test_dry_updated_token_by_token_equals_dry_computed_from_scratch(seed):
    rng = random.Random(seed)
    params = {
        "dry_multiplier": 0.5,
        "dry_base": rng.choice([1, 1.1, 1.75]),
        "dry_allowed_length": rng.randrange(4),
        "dry_penalty_last_n": rng.choice([-1, 1, 4, 15]),
        "dry_breaker_tokens": [rng.choices(range(4), k=rng.randint(1, 4)) for _ in range(rng.randrange(3))],
    }
    history = rng.choices(range(4), [8, 8, 2, 1], k=rng.randint(1, 25))
    chain = make_chain(params, 4, history)
    for _ in range(50):
        edit = chain.next_row().edits[-1]
        assert (dict(zip(*edit[:2], strict=True)) if edit else {}) == pytest.approx(plain_dry(history, params.get))
        history.append(rng.choice([history[-3:][0]] * 4 + [rng.randrange(4)]))
        chain.push(history[-1])


@pytest.mark.parametrize(
    "more", [{}, {"temperature": 0.01}, {"top_n_sigma": 3, "typical_p": 0.99, "dynatemp_range": 1}]
)
@pytest.mark.parametrize("kernels", SAMPLERS)
def test_thousands_of_one_token_saturate_and_do_not_overflow(more, kernels):
    chain = make_chain({"dry_multiplier": 1e10} | more, 3, [1] * 4000, [1] * 4000)
    (row,) = before_the_draw([[0.0, 50.0, 0.0]], [chain], kernels)
    assert row == [0, None if "typical_p" in more else pytest.approx(-3.4e38), 0]


@pytest.mark.parametrize("kernels", SAMPLERS)
def test_huge_settings_leave_every_logit_finite(kernels):
    params = {"logit_bias": [(0, 1e308), (0, 1e308)], "repeat_penalty": 1e-300, "frequency_penalty": -1e308}
    chain = make_chain(params | {"temperature": 1e-20}, 3, [0, 0, 1, 2, 2])
    (row,) = before_the_draw([[1.0, -1.0, 0.0]], [chain], kernels)
    assert row == pytest.approx([3.4e38] * 3)


@pytest.mark.parametrize("kernels", SAMPLERS)
def test_cut_offs_and_ties(kernels):
    live = partial(live_tokens, kernels)
    even = [0.0] * 4
    assert live(even, top_p=0.5) == [0, 1]  # Top-p stops on reaching the mass.
    assert live(even, typical_p=0.5) == [0, 1, 2]  # Typical-p must exceed the mass.
    assert live(even, min_p=1) == [0, 1, 2, 3]
    assert live(even, top_n_sigma=0.1) == [0, 1, 2, 3]
    assert live([1.0, -1.0], top_n_sigma=2) == [0, 1]
    assert live(even, xtc_probability=1, xtc_threshold=0.25) == [3]
    assert live(even, xtc_probability=1, xtc_threshold=0.25, top_k=3) == [2]
    assert live(even, temperature=0, xtc_probability=1, xtc_threshold=0.25, min_keep=2) == [0]
    assert live([0.0] * 200, top_p=0.5) == list(range(100))
    assert live(even, mirostat=2, mirostat_tau=1) == [0, 1, 2, 3]
    assert live([1e20] * 4, mirostat=2, mirostat_tau=0.5) == [0]
    assert live([1e20] * 4, xtc_probability=1, xtc_threshold=0.3) == [0, 1, 2, 3]
    assert live([0.0] * 2000, top_k=1000) == list(range(1000))
    assert live([-0.0, 0.0] * 1000, top_k=600) == list(range(600))


@pytest.mark.parametrize("kernels", SAMPLERS)
def test_a_removed_token_does_not_count_in_later_stages(kernels):
    logits, params = [2.0, 1.0, 0.0], {"dynatemp_range": 0.9, "typical_p": 0.99, "top_n_sigma": 5}
    (alone,) = before_the_draw([logits], [make_chain(params, 3)], kernels)
    (with_banned,) = before_the_draw([[*logits, 9.0]], [make_chain(params | {"logit_bias": {3: False}}, 4)], kernels)
    assert_same_logits(with_banned, [*alone, None])


def test_breaker_strings_become_the_tokens_that_hold_or_begin_them():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), frozenset([2]))
    texts = tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))])

    def ids(text):
        return tokenizer.encode(text, split_special_tokens=True)

    newline = breakers_for(("\n",), vocabulary)
    assert newline.is_whole.tolist() == ["\n" in text for text in texts] and newline.longest == 1
    assert breakers_for(("im_end",), vocabulary).is_whole.nonzero()[0].tolist() == [2]

    name = breakers_for(("Zorblax:",), vocabulary)
    assert not name.is_whole.any()
    for head, rest in [("Z", "orblax:"), (" Z", "orblax:")]:
        assert name.last_in([5, *ids(head), *ids(rest), 5], 0) == range(1, 2 + len(ids(rest)))
    assert name.last_in(ids("Zorblax;"), 0) is None
    assert breakers_for(("x<|im_end|>",), vocabulary).last_in([*ids("x"), 2], 0) is None
    assert breakers_for(("x" + "1" * 100,), vocabulary).longest == 21
    assert breakers_for(("🦩",), vocabulary).last_in(ids("🦩"), 0) == range(len(ids("🦩")))


def test_the_spellings_that_users_bring():
    sampling = Sampling(logit_bias={"5": 1, 6: False, 7: 0, 8: -math.inf}, stop="x", dry_sequence_breakers=[])
    assert repr(sampling.logit_bias) == "[(5, 1.0), (6, False), (7, 0.0), (8, False)]"
    assert repr(Sampling.model_validate_json(sampling.model_dump_json()).logit_bias) == repr(sampling.logit_bias)
    assert sampling.stop == ["x"]
    assert Sampling(stop=None, presence_penalty=None, logprobs=False) == Sampling()
    assert Sampling(logprobs=True).logprobs == 0
    assert Sampling(logit_bias={1: np.False_}).logit_bias[0][1] is False
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": {"type": "null"}}}
    assert Sampling(json_schema=wrapped).json_schema == {"type": "null"}


@pytest.mark.parametrize("change", [{"top_p": 5}, {"temp": 0}])
def test_a_copy_is_checked_when_it_is_used(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Request(prompt="a", sampling=Sampling().model_copy(update=change))


def test_breakers_that_thousands_of_tokens_begin_stay_small():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMOL)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), frozenset([2]))
    breakers = breakers_for(tuple(f"s{n:020}" for n in range(16)), vocabulary)
    assert len(pickle.dumps(breakers)) < 2**20


def test_repetition_penalty_from_the_job_or_the_model_equals_transformers(tmp_path):
    model = save_tiny(tmp_path, generation={"repetition_penalty": 1.5})
    engine, prompt = load(model), random_ids(100)
    written = generate(engine, prompt, greedy(60)).token_ids
    Truth(model).assert_greedy(prompt, written)
    assert written != generate(engine, prompt, greedy(60, repeat_penalty=1.5)).token_ids

    def used(**asked):
        sampling = engine.prepare("job", Request(prompt=[1], sampling=Sampling(**asked))).sampling
        assert engine.prepare("job", Request(prompt=[1], sampling=sampling.model_dump())).sampling == sampling
        return sampling.repeat_penalty, sampling.repeat_last_n

    assert used() == (1.5, -1)
    assert used(repetition_penalty=1.1) == (1.1, -1)
    assert used(repetition_penalty=1.1, repeat_last_n=8) == (1.1, 8)
    assert used(repeat_penalty=1) == (1, 64)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"logit_bias": {1: True}}, "finite number"),
        ({"logit_bias": {1: math.nan}}, "finite number"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"negative_prompt": [-1], "guidance_scale": 2}, "negative_prompt"),
        ({"negative_prompt": "x"}, "guidance_scale"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "one setting"),
        ({"repeat_last_n": -2}, "repeat_last_n"),
        ({"dry_base": 0.9}, "dry_base"),
        ({"dry_sequence_breakers": [""]}, "dry_sequence_breakers"),
        ({"xtc_threshold": 1.1}, "xtc_threshold"),
        ({"n_predict": 3}, "use max_tokens"),
        ({"mirostat": 3}, "mirostat"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"logprobs": 21}, "logprobs"),
        ({"regex": "a", "json_schema": {}}, "only one"),
        ({"json_schema": {"const": math.inf}}, "json_schema"),
        ({"json_schema": {"const": "\ud800"}}, "json_schema"),
        ({"json_schema": {"const": b"x"}}, "json_schema"),
    ],
)
def test_a_wrong_value_is_refused_by_name(fields, named):
    with pytest.raises(ValueError, match=named):
        Sampling(**fields)
