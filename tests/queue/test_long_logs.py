"""A long log is read in pages and parsed in slices, and stays right if it changes meanwhile."""

import asyncio
import gc
import json
import pickle

import pytest

from genq import AsyncClient, JobConflict, JobFailed, JobNotFound, Result
from genq.following import read_so_far
from genq.following.parsing import parse_gently
from genq.pacing import SLICE_BYTES, wait_for_next_slice
from genq_protocol import Logprob
from genq_protocol.events import parse_event
from genq_protocol.logprobs import TopLogprob
from tests.support import logs
from tests.support.fleet import MODEL

SCORES = logs.scores(0, 1200, top=20)
PREFILLS = [logs.prefill(SCORES[start : start + 100]) for start in range(0, len(SCORES), 100)]
SCORED_LOG = logs.entries([logs.started(prompt_logprobs=20), *PREFILLS, logs.content("old"), logs.end()])


@pytest.fixture
async def reader(endpoint):
    async with AsyncClient(endpoint, model=MODEL) as client:
        yield client


@pytest.fixture
def pages(reader, monkeypatch):
    """The entries of each page that is read. Set `pages.after_second` to act between two pages."""

    class Pages(list):
        after_second = None

    pages, run = Pages(), reader.store.run

    async def recording(script, *blobs, **arguments):
        reply = await run(script, *blobs, **arguments)
        if script == "read" and reply:
            pages.append(reply[2])
            if len(pages) == 2 and pages.after_second:
                await pages.after_second()
        return reply

    monkeypatch.setattr(reader.store, "run", recording)
    return pages


def as_written(entries):
    return [entry.model_dump(exclude_none=True) for entry in entries]


async def test_a_scored_prompt_is_read_whole_from_pages_of_bounded_size(reader, redis, pages):
    job = await reader.submit("a")
    logs.finish(redis, job.id, SCORED_LOG)
    result = await job.result(timeout=0)
    assert (as_written(result.prompt_logprobs), result.text) == (SCORES, "old")
    assert [entry for page in pages for entry in page] == SCORED_LOG
    assert max(sum(map(len, page[:-1])) for page in pages) < 2**18 < sum(map(len, SCORED_LOG)) / 4
    *prefills, _content, _end = [event async for event in job.stream(after=3)]
    assert as_written(prefills) == list(map(json.loads, SCORED_LOG[3:-2]))


async def test_a_log_of_many_short_events_is_paged_too(reader, redis, pages):
    job, words = await reader.submit("a"), [f"{number:<900}" for number in range(500)]
    logs.finish(redis, job.id, logs.entries([logs.started(), *map(logs.content, words), logs.end()]))
    assert (await job.result()).text == "".join(words)
    assert [piece async for piece in job.text()] == words
    assert max(sum(map(len, page[:-1])) for page in pages) < 2**18 < 900 * len(words)


async def test_the_log_of_a_job_that_has_not_ended_is_read_as_far_as_it_goes(reader, redis):
    job = await reader.submit("a")
    logs.append(redis, job.id, SCORED_LOG[:-1])
    queue, events = await read_so_far(reader.store, job.id)
    assert (queue, [event.seq for event in events]) == (f"genq:{MODEL}:normal", list(range(1, len(SCORED_LOG))))


async def test_a_result_that_is_retried_between_pages_is_that_of_the_new_run(reader, redis, pages):
    job = await reader.submit("a")
    logs.finish(redis, job.id, SCORED_LOG, status="canceled")

    async def run_again():
        await job.retry()
        new_run = [logs.started(), logs.content("new"), logs.end()]
        logs.finish(redis, job.id, logs.entries(new_run, after=len(SCORED_LOG)))

    pages.after_second = run_again
    result = await job.result()
    assert (result.text, result.prompt_logprobs) == ("new", None)


async def test_a_result_is_not_spliced_from_two_jobs_of_one_id(reader, redis, pages):
    job = await reader.submit("a", job_id="same")
    logs.finish(redis, job.id, SCORED_LOG)

    async def replace():
        await job.delete()
        await reader.submit("b", job_id="same")
        logs.finish(redis, job.id, logs.entries([logs.started(), *map(logs.content, "x" * 20), logs.end()]))

    pages.after_second = replace
    result = await job.result()
    assert (result.text, result.prompt_logprobs) == ("x" * 20, None)


@pytest.mark.parametrize(("change", "error"), [("delete", JobNotFound), ("retry", JobConflict)])
async def test_a_stream_says_when_its_job_changes_between_pages(reader, redis, pages, change, error):
    job = await reader.submit("a")
    logs.finish(redis, job.id, SCORED_LOG, status="canceled")
    pages.after_second = getattr(job, change)
    with pytest.raises(error):
        async for event in job.stream():
            assert event.type != "end"


async def test_a_result_says_when_its_job_is_deleted_between_pages(reader, redis, pages):
    job = await reader.submit("a")
    logs.finish(redis, job.id, SCORED_LOG)
    pages.after_second = job.delete
    with pytest.raises(JobNotFound):
        await job.result()


async def test_other_tasks_run_while_one_large_entry_is_parsed():
    (entry,) = logs.entries([logs.prefill(SCORES)])
    parsing, rounds = asyncio.create_task(parse_gently(entry)), 0
    while not parsing.done():
        await asyncio.sleep(0)
        rounds += 1
    assert rounds > len(entry) / SLICE_BYTES / 2 > 10
    assert as_written(parsing.result().logprobs) == SCORES


async def test_the_loop_runs_one_slice_in_a_round_however_many_tasks_have_some():
    slices = []

    async def work():
        for _ in range(3):
            await wait_for_next_slice()
            slices.append(rounds)

    working, rounds = asyncio.gather(*(work() for _ in range(20))), 0
    while not working.done():
        await asyncio.sleep(0)
        rounds += 1
    assert len(set(slices)) == 60


@pytest.mark.parametrize(
    "event",
    [
        logs.content("a", logprobs=SCORES[:200]),
        logs.content('"logprobs":[' + ']},{"id":' * 20_000),
        {"new": {"logprobs": SCORES[:200]}} | logs.prefill(SCORES[200:400]),
        logs.prefill(SCORES[:200]) | {"new": SCORES[200:400]},
        logs.prefill([entry | {"new": [{"a": []}, {"id": 1}] * 50} for entry in SCORES[:200]]),
        logs.prefill([dict(reversed(entry.items())) for entry in SCORES[:200]]),
        {"type": "newer", "logprobs": SCORES[:200]},
    ],
)
async def test_an_entry_parses_the_same_in_slices_however_it_is_laid_out(event):
    (compact,) = logs.entries([event])
    for entry in compact, json.dumps(json.loads(compact)).encode():
        assert await parse_gently(entry) == parse_event(entry)


@pytest.mark.parametrize("damage", [(b'"id":100,', b'"id":"a",'), (b'"done":1,', b""), (b'"id":199,', b'"id":199')])
async def test_damage_in_any_slice_of_an_entry_is_reported(damage):
    (entry,) = logs.entries([logs.prefill(SCORES[:200])])
    with pytest.raises(JobFailed, match="cannot read"):
        await parse_gently(entry.replace(*damage))


def test_rivals_give_the_collector_nothing_to_visit():
    (entry,) = logs.entries([logs.prefill(SCORES)])
    gc.collect()
    before = len(gc.get_objects())
    event = parse_event(entry)
    assert len(gc.get_objects()) - before < 6 * len(event.logprobs)


def test_rivals_read_as_a_list_and_survive_every_way_of_copying():
    (written,) = logs.scores(0, 1, top=8)
    rivals = [TopLogprob(**rival) for rival in written["top"]]
    entry = Logprob.model_validate_json(json.dumps(written))
    assert entry.top == rivals and rivals == entry.top and entry.top != rivals[1:]
    assert (len(entry.top), entry.top[-1], entry.top[2:4], repr(entry.top)) == (
        8,
        rivals[-1],
        rivals[2:4],
        repr(rivals),
    )
    assert (entry.top[6].piece, entry.top[1].piece) == (b"\xc3", "é1".encode())
    assert json.loads(entry.model_dump_json(exclude_none=True)) == written
    assert entry.model_dump()["top"] == [rival.model_dump() for rival in rivals]
    copies = [
        Logprob(**written),
        Logprob(**dict(entry)),
        entry.model_copy(deep=True),
        pickle.loads(pickle.dumps(entry)),
    ]
    assert copies == [entry] * 4
    for mode in "validation", "serialization":
        assert Result.model_json_schema(mode=mode)["$defs"]["Logprob"]["properties"]["top"]["type"] == "array"
