"""Cancels and deletes jobs."""

from collections.abc import Sequence

from genq.inspecting import in_slices
from genq_protocol.store import Store


async def cancel(store: Store, ids: Sequence[str], delete: bool) -> list[bool | None]:
    """For each job, whether this call stopped it, or None if there is no such job."""
    outcomes: list[int] = []
    unswept: set[bytes] = set()
    for some in in_slices(ids):
        replies, queues = await store.run("cancel", ids=some, delete=delete)
        outcomes += replies
        unswept.update(queues)
    for queue in unswept:  # One pass for all the jobs, where taking each out would be a pass of its own.
        kept = [0]
        while kept := await store.run("sweep", queue=queue.decode(), kept=kept[0]):
            pass
    return [None if outcome < 0 else bool(outcome) for outcome in outcomes]
