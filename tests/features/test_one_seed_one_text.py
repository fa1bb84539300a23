"""On a CPU a seed gives one text, and the same log-probabilities to the bit, however the job is run."""

import random
from functools import partial

import pytest

from genq_engine import Progress
from genq_protocol import Request, Sampling
from tests.features.test_as_served import Drafts
from tests.features.test_images import chat, noise
from tests.features.test_together import FEW, assert_same, relay
from tests.support.engines import PATIENCE, drain, load, random_ids, threads_restored
from tests.support.models import FAMILIES, save_tiny
from tests.support.vision import save_tiny_vision

DTYPES = ["float32", "bfloat16", "float16"]
# No width is a whole number of vectors, and a chunk is large enough for torch to divide it among threads.
SIZES = {"hidden_size": 88, "intermediate_size": 203, "max_position_embeddings": 1024, "sliding_window": 100}
MODELS = {
    "fused": ("qwen2", SIZES),
    "general": ("qwen2_moe", SIZES | {"moe_intermediate_size": 72, "shared_expert_intermediate_size": 203}),
}
TOKENS = 24
LONG = random_ids(300)


def request(number, prompt, **settings):
    usual = {"seed": number, "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 2}
    return Request(prompt=prompt, sampling=Sampling(**usual | settings), job_id=f"job-{number}")


REQUESTS = [
    request(0, LONG, top_p=0.9, prompt_logprobs=1),
    request(1, LONG[:290] + random_ids(230), mirostat=2, mirostat_tau=4),
    request(2, LONG[:245], top_k=20, repeat_penalty=1.3),  # Its answer crosses position 256.
    request(3, LONG[:70], guidance_scale=2, negative_prompt="Never", min_p=0.05),
    request(4, random.Random(0).choices(FEW, k=40), logit_bias=dict.fromkeys(FEW, 12)),  # It repeats, so it drafts.
    request(5, [7], mirostat=1, prompt_logprobs=0),
]


def together(engine, requests=REQUESTS):
    for each in requests:
        engine.add(engine.prepare(each.job_id, each))
    outcomes = drain(engine)
    return [outcomes[each.job_id] for each in requests]


def one_by_one(engine, requests=REQUESTS):
    """Each job has a cache scope of its own, so it reuses nothing."""
    return [together(engine, [each.model_copy(update={"cache_scope": each.job_id})])[0] for each in requests]


def assert_all_same(outcomes, expected):
    for outcome, alone in zip(outcomes, expected, strict=True):
        assert len(alone.logprobs) == TOKENS
        assert_same(outcome, alone)


@pytest.fixture(scope="module", autouse=True)
def _restore_threads():
    with threads_restored():
        yield


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    family, sizes = MODELS[request.param]
    model_type, config = FAMILIES[family]
    return save_tiny(tmp_path_factory.mktemp(family), model_type, **config | sizes)


@pytest.fixture(scope="module", params=DTYPES)
def start(request, model):
    return partial(load, model, dtype=request.param, threads=1)


@pytest.fixture(scope="module")
def alone(start):
    return one_by_one(start())


@pytest.mark.parametrize(("chunk_size", "threads"), [(8, 1), (128, 2), (1024, 3)])
def test_in_a_batch_at_any_chunk_size_and_thread_count(start, alone, chunk_size, threads):
    assert_all_same(together(start(chunk_size=chunk_size, threads=threads)), alone)


def test_from_the_prefix_cache(start, alone):
    engine = start()
    together(engine)
    again = together(engine)
    assert again[1].updates[-1].cached_tokens == 512
    assert_all_same(again, alone)


def test_with_speculation(start, alone):
    engine = start(speculation=True)
    drafts = Drafts(engine)
    assert_all_same(together(engine), alone)
    assert drafts.were_right_and_wrong


@pytest.mark.parametrize("overlap", [False, True])
def test_when_preempted(start, alone, overlap):
    engine = start(kv_cache_tokens=640, overlap=overlap)
    assert_all_same(together(engine), alone)
    assert engine.scheduler.preemptions


def test_when_its_own_tokens_are_prefilled(start, alone):
    """A resumed job prefills the tokens that it decoded, and so does the next turn of a chat."""
    engine, done = start(), TOKENS // 2
    for each, outcome in zip(REQUESTS, alone, strict=True):
        mu = [update.mirostat_mu for update in outcome.updates if update.token_ids][done - 1]
        engine.add(engine.prepare(each.job_id, each, Progress(outcome.token_ids[:done], mu)))
    resumed = drain(engine)
    for each, outcome in zip(REQUESTS, alone, strict=True):
        assert resumed[each.job_id].logprobs == outcome.logprobs[done:]


@pytest.mark.parametrize("endpoint", ["redis-server"], indirect=True)
def test_when_other_workers_resume_it_from_its_log(client, fleet, start, alone):
    jobs = client.submit_many(REQUESTS)
    chunk_sizes = iter([64, 1024, 128])
    relay(fleet, client, lambda: start(chunk_size=next(chunk_sizes), speculation=True), [2, 10])
    assert_all_same([job.result(PATIENCE) for job in jobs], alone)
    assert all(sum(event.type == "started" for event in job.stream()) > 1 for job in jobs[:2])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("language_model", ["llama", "olmo2"])
def test_with_images(tmp_path, language_model, dtype):
    model = save_tiny_vision(tmp_path, language_model)
    chats = [chat("A", noise(0), "and", noise(1, (20, 70))), chat(noise(0), "B")]
    requests = [
        Request(messages=each, sampling=REQUESTS[0].sampling, job_id=f"job-{n}") for n, each in enumerate(chats)
    ]
    expected = one_by_one(load(model, dtype=dtype, threads=1), requests)
    assert_all_same(together(load(model, dtype=dtype, threads=3, chunk_size=32), requests), expected)
