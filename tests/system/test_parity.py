"""In float32, greedy tokens through Redis are those of transformers' `generate`."""

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.engines import greedy, load, random_ids
from tests.support.fleet import eventually
from tests.support.models import DISTILGPT2, FAMILIES, SMOL, Truth, save_tiny

pytestmark = pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    '''Return the nth Fibonacci number, counting from zero, without recursion, and raise "
    "ValueError for a negative n.'''\n    if n < 0:\n",
    "In 1969, after eight years of work by some four hundred thousand people, two astronauts climbed down a "
    "ladder and became the first human beings to walk on the Moon. The journey",
]
NEW_TOKENS = 40


def check_every_way(client, fleet, model, prompts):
    truth = Truth(model)

    def check(jobs):
        results = [job.result() for job in jobs]
        for prompt, result in zip(prompts, results, strict=True):
            assert len(result.token_ids) == NEW_TOKENS
            truth.assert_greedy(prompt, result.token_ids)
        return [result.usage.cached_tokens for result in results]

    def submit(prompt, **fields):
        return client.submit(prompt, sampling=greedy(NEW_TOKENS), **fields)

    def alone(prompt):
        job = submit(prompt)
        job.result()
        return job

    with fleet.start(load(model, chunk_size=4)) as worker:
        block = worker.engine.scheduler.pool.block_size
        assert check([alone(prompt) for prompt in prompts]) == [0, 0, 0]
        assert check([submit(prompt) for prompt in prompts]) == [(len(p) - 1) // block * block for p in prompts]

    with fleet.start(load(model, chunk_size=16)):
        check([submit(prompt) for prompt in prompts])

    # The pool has room to start all three together, and not to finish them.
    cache_tokens = (sum(-(-len(prompt) // block) for prompt in prompts) + len(prompts) - 1) * block
    with fleet.start(load(model, chunk_size=256, kv_cache_tokens=cache_tokens), gated=True) as worker:
        jobs = [submit(prompt) for prompt in prompts]
        eventually(lambda: len(worker.engine.scheduler.jobs) == len(prompts))
        worker.gate.open()
        check(jobs)
        assert worker.engine.scheduler.preemptions


@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_weights(client, fleet, model):
    check_every_way(client, fleet, model, PreTrainedTokenizerFast.from_pretrained(model)(TEXTS).input_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_of_each_family(client, fleet, tmp_path, family):
    model_type, config = FAMILIES[family]
    check_every_way(client, fleet, save_tiny(tmp_path, model_type, **config), [random_ids(n) for n in (5, 33, 40)])


def test_a_chat_is_templated_answered_and_decoded_as_transformers_does(client, fleet):
    tokenizer, messages = PreTrainedTokenizerFast.from_pretrained(SMOL), [{"role": "user", "content": "What is 2 + 2?"}]
    fleet.start(load(SMOL))
    first = client.submit(messages=messages, sampling={"temperature": 0}).result()
    Truth(SMOL).assert_greedy(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids, first.token_ids
    )
    assert (first.finish_reason, first.token_ids[-1]) == ("stop", tokenizer.eos_token_id)
    assert first.text == tokenizer.decode(first.token_ids, skip_special_tokens=True)
    messages += [first.message, {"role": "user", "content": "And 3 + 3?"}]
    assert client.submit(messages=messages, sampling=greedy(1)).result().usage.cached_tokens >= 32
