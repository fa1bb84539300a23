"""The production sampler against results recorded from llama.cpp."""

import json
from itertools import groupby
from pathlib import Path

import pytest

from tests.support.sampling import assert_same_logits, before_the_draw, make_chain

LINES = (Path(__file__).parents[1] / "data/sampler_cases.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES if line.strip()]


def chain_of(case, share_in_prompt=1.0):
    history = case["history"]
    cut = round(len(history) * share_in_prompt) if case["params"].get("penalize_prompt", True) else len(history)
    return make_chain(case["params"], len(case["logits"]), history[:cut], history[cut:])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sampler_cases_singly_whether_the_history_was_prompt_or_output(case):
    for share_in_prompt in (1, 0.5, 0):
        (got,) = before_the_draw([case["logits"]], [chain_of(case, share_in_prompt)])
        assert_same_logits(got, case["expected"])


@pytest.mark.parametrize(("kernels", "shortlist"), [("cpu", 128), ("reference", 128), ("reference", 2)])
def test_sampler_cases_as_one_mixed_batch(kernels, shortlist, monkeypatch):
    """With a shortlist of 2, the reference takes the same paths on these small vocabularies as on a real one."""
    monkeypatch.setattr("genq_engine.kernels.chain.shortlists._SHORTLIST", shortlist)
    monkeypatch.setattr("genq_engine.kernels.chain.shortlists._WIDENING", 2)
    for _, same_size in groupby(sorted(CASES, key=vocab_size), key=vocab_size):
        cases = list(same_size)
        rows = before_the_draw([case["logits"] for case in cases], list(map(chain_of, cases)), kernels)
        for case, got in zip(cases, rows, strict=True):
            assert_same_logits(got, case["expected"], case["name"])


def vocab_size(case):
    return len(case["logits"])
