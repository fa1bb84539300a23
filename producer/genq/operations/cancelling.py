"""Cancels and deletes jobs."""

from collections.abc import Sequence

from genq.operations.inspecting import in_slices
from genq_protocol.store import Store


async def cancel(store: Store, ids: Sequence[str], delete: bool) -> list[bool | None]:
    """For each job, whether this call stopped it, or None if there is no such job."""
    outcomes: list[int] = []
    unswept: set[bytes] = set()
    for some in in_slices(ids):
        replies, queues = await store.run("cancel", ids=some, delete=delete)
        outcomes += replies
        unswept.update(queues)
    # Removing one id from a queue scans the whole queue, so all the cancelled ids are removed in one sweep.
    for queue in unswept:
        kept = [0]
        while kept := await store.run("sweep", queue=queue.decode(), kept=kept[0]):
            pass
    return [None if outcome < 0 else bool(outcome) for outcome in outcomes]
