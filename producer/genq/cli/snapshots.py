"""What `genq status` knows of a job or of the fleet at one moment, as JSON."""

from typing import Any

from genq.async_client import AsyncClient
from genq.following import read_so_far
from genq_protocol import End, Prefill
from genq_protocol.result import last_start, sampled_ids
from genq_protocol.store import layout

Snapshot = dict[str, Any]
ENDED = ("finished", "cancelled", "failed")


async def of_job(client: AsyncClient, job_id: str) -> Snapshot:
    status = await client.handle(job_id).status()  # Before the log, so that a job that has ended has its ending.
    queue, log = await read_so_far(client.store, job_id)
    model, priority = layout.parse_queue_name(queue)
    started = last_start(log)
    written = len(sampled_ids(log))
    read = next((event.done for event in reversed(log) if isinstance(event, Prefill)), 0)
    end = log[-1] if status in ENDED and log and isinstance(log[-1], End) else None
    is_waiting = status in ("queued", "scheduled")  # The worker that began it may have died.
    return {
        "id": job_id,
        "status": status,
        "model": model,
        "priority": priority,
        "worker": started.worker if started and not is_waiting else None,
        "attempts": started.attempt if started else 0,
        "prompt_tokens": started and started.prompt_tokens,
        "prompt_tokens_read": started and (started.prompt_tokens if written else read),
        "completion_tokens": written,
        "finish_reason": end and end.finish_reason,
        "error": end and end.error and end.error.model_dump(),
    }


async def of_fleet(client: AsyncClient, model: str | None) -> Snapshot:
    queues = [queue for queue in await client.queues() if model in (None, queue.model)]
    workers = [worker for worker in await client.workers() if model in (None, worker.model)]
    return {
        "queued": sum(queue.queued for queue in queues),
        "running": sum(queue.running for queue in queues),
        "oldest_wait": max((queue.oldest_wait for queue in queues), default=0.0),
        "tokens_per_second": sum(worker.tokens_per_second for worker in workers),
        "queues": [queue.model_dump() for queue in queues],
        "workers": [worker.model_dump() for worker in workers],
    }
