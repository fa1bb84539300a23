"""Each field of generation_config.json that changes the output, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    EpsilonLogitsWarper,
    EtaLogitsWarper,
    GenerationConfig,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from genq_engine.interface import Progress
from genq_engine.sampling.generation_config import UNSUPPORTED, GenerationRules
from genq_protocol import ModelError, Sampling
from tests.support.engines import add, drain, generate, load, random_ids, script
from tests.support.models import BOS, EOS, VOCAB_SIZE
from tests.support.sampling import assert_same_logits, before_the_draw, make_chain

PROMPT = [BOS, *random_ids(12)]
LENGTH = 40
GREEDY = Sampling(temperature=0, max_tokens=LENGTH)


@pytest.fixture
def configured(tiny, tmp_path):
    def save(**fields):
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | fields))
        return str(tmp_path)

    return save


def by_transformers(model, prompt=PROMPT, **options):
    ids, stock = torch.tensor([prompt]), AutoModelForCausalLM.from_pretrained(model)
    output = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=LENGTH, **options)
    return output[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def usual(tiny):
    """What the model writes when nothing is set."""
    return by_transformers(tiny)


# Each takes the usual output, and returns fields that must change it.
LOOPING = {"sequence_bias": [[[PROMPT[1]], 9.0], [[PROMPT[2]], 9.0], [[PROMPT[3]], 9.0]]}
CASES = {
    "suppress_tokens": lambda usual: {"suppress_tokens": [*usual[::3], VOCAB_SIZE + 5]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual},
    "bad words": lambda usual: {"bad_words_ids": [usual[5:8], [usual[20]], [usual[1], 7]]},
    "a bad word that begins in the prompt": lambda usual: {"bad_words_ids": [[*PROMPT[-2:], usual[0]]]},
    "EOS as a bad word": lambda usual: {"bad_words_ids": [[usual[4]]], "eos_token_id": usual[4]},
    "sequence_bias": lambda usual: {"sequence_bias": [[[usual[2], 9], 30.0], [[9, 9], 1.0], [[usual[0]], 0.5]]},
    "a bias before a penalty": lambda _: LOOPING | {"repetition_penalty": 1.5},
    "no token twice": lambda _: LOOPING | {"no_repeat_ngram_size": 1},
    "no_repeat_ngram_size": lambda _: LOOPING | {"no_repeat_ngram_size": 3},
    "encoder_no_repeat_ngram_size": lambda _: LOOPING | {"encoder_no_repeat_ngram_size": 2},
    "encoder_repetition_penalty": lambda _: {"encoder_repetition_penalty": 2.5},
    "min_length": lambda _: {"sequence_bias": [[[EOS], 50.0]], "min_length": len(PROMPT) + 6},
    "min_new_tokens": lambda _: {"sequence_bias": [[[EOS], 50.0]], "min_length": 30, "min_new_tokens": 5},
    "forced_eos_token_id": lambda _: {"forced_eos_token_id": EOS, "min_new_tokens": LENGTH},
    "guidance_scale": lambda _: {"guidance_scale": 2.0},
}


@pytest.mark.parametrize("case", CASES)
def test_greedy_output_is_transformers_with_drafts_and_across_a_resume(configured, usual, case):
    model = configured(**CASES[case](usual))
    expected, engine = by_transformers(model), load(model, speculation=True)
    assert expected != usual
    first = add(engine, "whole", PROMPT, GREEDY)
    for done in (1, len(expected) // 2, len(expected) - 1):
        add(engine, done, PROMPT, first.sampling, Progress(expected[:done]))
    # One job's drafts are all right, and the other's are what the model would write without the rules.
    for name, text in [("well drafted", PROMPT + expected), ("ill drafted", PROMPT + usual)]:
        add(engine, name, PROMPT, GREEDY).drafter.propose = lambda ids, most, text=text: text[len(ids) :][:most]
    for job_id, outcome in drain(engine).items():
        assert outcome.token_ids == expected[job_id if isinstance(job_id, int) else 0 :], job_id


def test_a_forced_eos_is_reported_as_the_length_limit(configured):
    outcome = generate(load(configured(forced_eos_token_id=EOS)), PROMPT, GREEDY)
    assert (outcome.token_ids[-1], outcome.ending) == (EOS, "length")


def test_a_forced_first_token_follows_a_prompt_of_one_token_only(configured):
    free = by_transformers(configured(forced_bos_token_id=65), [BOS])
    model = configured(forced_bos_token_id=65, begin_suppress_tokens=free[:2])
    engine = load(model)
    for prompt in ([BOS], PROMPT):
        assert generate(engine, prompt, GREEDY).token_ids == by_transformers(model, prompt)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("cutoffs", [(0.003, 0), (0, 0.004), (0.002, 0.03), (0.99, 0)])
def test_the_epsilon_and_eta_cutoffs_are_transformers(kernels, cutoffs):
    logits = 2 * torch.randn(1, 2000, generator=torch.Generator().manual_seed(0))
    epsilon, eta = cutoffs
    last = [warper(cutoff) for warper, cutoff in [(EpsilonLogitsWarper, epsilon), (EtaLogitsWarper, eta)] if cutoff]
    rules = {"epsilon_cutoff": epsilon, "eta_cutoff": eta}
    for params, first in [
        ({"temperature": 0.7}, TemperatureLogitsWarper(0.7)),
        ({"top_k": 100}, TopKLogitsWarper(100)),
        ({"top_p": 0.9, "min_keep": 2}, TopPLogitsWarper(0.9)),
    ]:
        expected = logits
        for warper in (first, *last):
            expected = warper(None, expected)
        (got,) = before_the_draw(logits.tolist(), [make_chain(params, 2000, generation=rules)], kernels)
        assert_same_logits(got, [None if logit == -torch.inf else logit for logit in expected[0].tolist()])


def test_stop_strings_are_the_default_for_stop(configured):
    engine = script(load(configured(stop_strings=["END", "\n\n"])), "one END two. three")
    assert generate(engine, PROMPT, GREEDY).text == "one "
    assert generate(engine, PROMPT, Sampling(stop=".")).text == "one END two"
    assert generate(engine, PROMPT, Sampling(regex="one END two")).text == "one END two"


def test_a_job_replaces_the_models_guidance_and_minimum_length(configured, usual):
    engine = load(configured(guidance_scale=2.0, min_new_tokens=9))
    assert generate(engine, PROMPT, GREEDY.model_copy(update={"guidance_scale": 1})).token_ids == usual
    assert len(generate(script(engine, []), PROMPT, Sampling(guidance_scale=1, min_tokens=2)).token_ids) == 3


def test_the_rules_hold_within_a_grammar_wherever_it_leaves_a_choice(configured):
    engine = load(configured(suppress_tokens=list(b"abc"), no_repeat_ngram_size=1))
    text = generate(engine, [BOS], Sampling(regex="[a-h]{7}", seed=1, logit_bias={ord("a"): 50})).text
    assert sorted(text[:5]) == list("defgh")
    assert len(text) == 7
    assert set(text) == set("defgh")


def test_what_a_job_demands_outranks_the_rules(configured):
    engine = load(configured(suppress_tokens=list(b"a"), min_new_tokens=9, forced_eos_token_id=EOS))
    assert generate(engine, PROMPT, Sampling(regex="banana", max_tokens=6)).text == "banana"
    assert generate(engine, PROMPT, Sampling(allowed_token_ids=list(b"a"), max_tokens=2)).text == "aa"


def test_an_older_checkpoint_has_its_rules_in_config_json(configured, usual):
    model = Path(configured())
    (model / "generation_config.json").unlink()
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"suppress_tokens": usual}))
    assert not set(generate(load(str(model)), PROMPT, GREEDY).token_ids) & set(usual)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("force_words_ids", [[5]]),
        ("penalty_alpha", 0.6),
        ("dola_layers", "high"),
        ("top_h", 0.4),
        ("exponential_decay_length_penalty", [5, 1.1]),
        ("token_healing", True),
        ("watermarking_config", {"bias": 2.0}),
        ("bad_words_ids", [[VOCAB_SIZE]]),
        ("sequence_bias", [[[], 1.0]]),
        ("forced_eos_token_id", VOCAB_SIZE),
        ("suppress_tokens", "abc"),
    ],
)
def test_a_field_that_cannot_be_applied_is_refused_by_name(configured, name, value):
    with pytest.raises(ModelError, match=name):
        load(configured(**{name: value}))


def test_fields_at_the_values_that_turn_them_off_change_nothing(configured, usual):
    engine = load(configured(**GenerationConfig._get_default_generation_params(), token_healing=False, penalty_alpha=0))
    assert not engine.checkpoint.generation_rules.affect_logits
    assert generate(engine, PROMPT, GREEDY).token_ids == usual


def test_every_field_that_transformers_has_is_accounted_for():
    defaults = "do_sample temperature top_k top_p min_p typical_p repetition_penalty guidance_scale stop_strings"
    left_to_the_job = "max_length max_new_tokens max_time num_return_sequences remove_invalid_values"
    only_with_beams = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"
    same_output = """
        renormalize_logits pad_token_id bos_token_id decoder_start_token_id transformers_version use_cache cache_config
        cache_implementation max_cache_len compile_config disable_compile continuous_batching_config prefill_chunk_size
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate use_mtp is_assistant
        num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
        speculation_type
    """
    listed = f"{defaults} {left_to_the_job} {only_with_beams} {same_output}".split()
    public = {name for name in GenerationConfig().to_dict() if not name.startswith("_")}
    assert public <= {*listed, *UNSUPPORTED, *GenerationRules.model_fields}
