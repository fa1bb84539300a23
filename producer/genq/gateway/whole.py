"""Gathers the response to a call that is not streamed."""

from contextlib import aclosing

from genq import AsyncJob
from genq.following import as_ended
from genq.gateway.encoding import Encoded, in_slices, json_fragments
from genq.gateway.tasks import all_of
from genq.openai_api import Call
from genq.openai_api.responses import choice_body, is_scored, whole_body
from genq_protocol import Usage
from genq_protocol.store import Store

_PLAIN_RESULTS_AT_ONCE = 8


async def gather_response(call: Call, jobs: list[AsyncJob], store: Store, response_id: str) -> list[bytes]:
    """The body, in slices. Each result becomes JSON as its job ends, so only a few are in memory at a time."""
    indices = {job.id: index for index, job in enumerate(jobs)}
    choices = [Encoded([])] * len(jobs)
    usages = [Usage()] * len(jobs)

    async def encode(index: int) -> None:
        result = await jobs[index].result()
        choices[index] = Encoded(await in_slices(json_fragments(choice_body(call, index, result))))
        usages[index] = result.usage

    at_once = 1 if is_scored(call) else _PLAIN_RESULTS_AT_ONCE
    async with aclosing(as_ended(store, indices, timeout=None)) as endings:
        async for ended in endings:
            for start in range(0, len(ended), at_once):
                await all_of(encode(indices[job_id]) for job_id in ended[start : start + at_once])
    return await in_slices(json_fragments(whole_body(call, choices, usages, response_id)))
