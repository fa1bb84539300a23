"""A device that fails, played by an engine that raises what torch would."""

import pytest

from genq import JobFailed, Sampling
from tests.support.engines import PATIENCE, generate, load
from tests.support.fleet import RunningWorker, eventually

SAMPLING = Sampling(max_tokens=40, ignore_eos=True, seed=1)
FAULT = "CUDA error: an illegal memory access was encountered"


def failing_after(engine, method, calls):
    remaining, real = iter(range(calls)), getattr(engine, method)

    def fails(*arguments):
        if next(remaining, None) is None:
            raise RuntimeError(FAULT)
        return real(*arguments)

    setattr(engine, method, fails)
    return engine


def serve_until_it_fails(engine, endpoint, client):
    with (
        pytest.raises(RuntimeError, match=FAULT),
        RunningWorker(engine, endpoint, gated=False, grace=PATIENCE, attempts=3),
    ):
        eventually(lambda: not client.workers())


@pytest.mark.parametrize(("method", "calls", "more"), [("step", 10, {}), ("prepare", 0, {"regex": "[a-z]+"})])
def test_jobs_are_handed_back_at_once_and_go_on_elsewhere(client, endpoint, fleet, tiny, method, calls, more):
    job = client.submit("Hi", sampling=(sampling := SAMPLING.model_copy(update=more)))
    serve_until_it_fails(failing_after(load(tiny), method, calls), endpoint, client)
    assert job.status() == "queued"
    fleet.start()
    assert (job.result().token_ids, job.result().attempts) == (generate(load(tiny), "Hi", sampling).token_ids, 2)


def test_a_job_that_breaks_every_card_fails(client, endpoint, tiny):
    job = client.submit("Hi", sampling=SAMPLING)
    for _ in range(3):
        serve_until_it_fails(failing_after(load(tiny), "step", 0), endpoint, client)
    with pytest.raises(JobFailed, match="3 workers died"):
        job.result()
