"""Classifier-free guidance, against transformers'."""

import pytest
import torch

from genq_protocol import JobFailed, Request, Sampling
from tests.support.engines import (
    Wrapper,
    add,
    drain,
    generate,
    greedy,
    load,
    note_passes,
    poisoned,
    prompts_of,
    random_ids,
    user,
)
from tests.support.models import BOS, END_OF_TURN, Truth, save_tiny

PROMPT = random_ids(70)


def guided_by_transformers(model, negative, scale, **options):
    ids, negative = torch.tensor([PROMPT]), negative and torch.tensor([negative])
    options |= {"max_new_tokens": 25, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    output = Truth(model).model.generate(ids, guidance_scale=scale, negative_prompt_ids=negative, **options)
    return output[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_greedy_output_equals_transformers_in_one_batch_with_unguided_jobs(tmp_path, model_type):
    model = save_tiny(tmp_path, model_type)
    engine = load(model, chunk_size=32)
    # (the negative prompt as it is given, as ids, the scale)
    jobs = [
        (random_ids(5), random_ids(5), 3),
        (random_ids(150), random_ids(150), 0.5),
        ([*PROMPT[:64], 1], [*PROMPT[:64], 1], -1),
        ("no", [BOS, *b"no"], 0),
        (user("no"), [BOS, *b"user: no", END_OF_TURN, *b"assistant:"], 1.5),
        (None, None, 2),
        ("no", None, 1),
    ]
    for n, (negative, _, scale) in enumerate(jobs):
        add(engine, str(n), PROMPT, greedy(25, negative_prompt=negative, guidance_scale=scale))
    outcomes = drain(engine)
    for n, (_, negative, scale) in enumerate(jobs):
        assert outcomes[str(n)].token_ids == guided_by_transformers(model, negative, scale)


def test_it_comes_before_a_long_list_of_allowed_tokens(tmp_path):
    model, allowed = save_tiny(tmp_path, vocab_size=70_000), list(range(6_000, 70_000))
    outcome = generate(load(model), PROMPT, greedy(25, guidance_scale=2, allowed_token_ids=allowed))
    assert outcome.token_ids == guided_by_transformers(model, None, 2, suppress_tokens=list(range(6_000)))


def test_both_sequences_go_through_one_pass_unpadded_and_are_freed_together(tiny):
    engine = load(tiny)
    passes = note_passes(engine, lambda plan: engine.executor.pack(plan).span_starts.diff().tolist())
    add(engine, "guided", PROMPT, greedy(9, negative_prompt=[1, 2, 3], guidance_scale=2))
    add(engine, "plain", [4] * 9, greedy(2))
    engine.step()
    engine.step()
    assert passes == [[70, 3, 9], [1, 1, 1]]
    engine.cancel("guided")
    assert engine.scheduler.pool.free == engine.scheduler.pool.size


def test_a_guided_job_counts_twice_against_the_pool(tiny):
    engine = load(tiny, kv_cache_tokens=128)
    sampling = Sampling(negative_prompt=random_ids(60, 1), guidance_scale=2, ignore_eos=True)
    outcome = generate(engine, random_ids(50), sampling)
    assert (len(outcome.token_ids), outcome.ending) == (4, "length")
    with pytest.raises(JobFailed, match=r"70 tokens, its negative prompt 60.*KV cache holds 128"):
        engine.prepare("job", Request(prompt=PROMPT, sampling=sampling))


def test_an_empty_negative_prompt_is_just_bos(tiny):
    request = Request(prompt=PROMPT, sampling=Sampling(guidance_scale=2, negative_prompt=""))
    assert prompts_of(load(tiny), request)[1] == [BOS]


def test_it_is_worked_out_in_float32_and_a_nan_removes_its_token(tiny):
    engine, logits = load(tiny), torch.zeros(2, 259, dtype=torch.bfloat16)
    # In bfloat16 the first two would both come to 256.
    logits[:, :3] = torch.tensor([[256, 256, torch.inf], [253, 252, torch.inf]])
    Wrapper(engine, forward=lambda _plan: logits.clone())
    assert generate(engine, [1], greedy(1, guidance_scale=1.1)).token_ids == [1]


def test_a_nan_in_the_negative_prompt_fails_its_job_alone(tiny, tmp_path):
    engine, clean = load(poisoned(tiny, tmp_path)), random_ids(70, below=255)
    add(engine, "bad", [1], greedy(3, guidance_scale=2, negative_prompt=[*clean[:66], 255]))
    add(engine, "sibling", [1], sampling := greedy(3, guidance_scale=2, negative_prompt=clean))
    outcomes = drain(engine)
    assert outcomes["bad"].ending.code == "non_finite_logits"
    assert outcomes["sibling"].token_ids == generate(load(tiny), [1], sampling).token_ids
