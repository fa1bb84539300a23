"""Feeds a batch's rows to the queue, and collects their answers."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import TypeVar

from genq import AsyncClient, following
from genq.batch.files import BatchFiles
from genq.batch.lock import OutputLock
from genq.batch.rows import Row, key_in
from genq.batch.window import Window
from genq.openai_api import ApiError
from genq.operations import cancelling, inspecting
from genq_protocol import JobConflict, JobFailed, JobNotFound
from genq_protocol.errors import RedisRefused
from genq_protocol.store.retries import retry_through_outage
from genq_protocol.store.wakeup import Wakeup

T = TypeVar("T")

_PASSES = 3  # If a row's job vanishes, as when Redis restarts empty, the next pass submits it again.
_FLEET_CHECK_INTERVAL = 2.0
_WITHDRAW_PATIENCE = 10.0


class Runner:
    """An answer is on disk before its job is deleted, so a kill between the two loses nothing."""

    def __init__(self, client: AsyncClient, files: BatchFiles, lock: OutputLock, window: Window) -> None:
        self._client = client
        self._store = client.store
        self._files = files
        self._lock = lock
        self._window = window
        self._group = ""
        self._served: set[str | None] = {files.model}
        self._next_fleet_check = 0.0
        self._inherited: set[str] = set()  # Jobs of an earlier run that are not yet in this run's window.
        self._is_stopping = False
        self._is_last_pass = False
        self._window_shrank = Wakeup()
        self._running = asyncio.Lock()

    async def run(self) -> None:
        async with self._running:
            await self._check_fleet()
            self._served.update(await self._with_retries(lambda: inspecting.served_models(self._store)))
            await self._inherit(self._lock.group())
            for passes in range(1, _PASSES + 1):
                self._is_last_pass = passes == _PASSES
                await self._run_pass()
            await self._clean_up()

    async def withdraw(self) -> None:
        """Call this after cancelling `run`, to keep what has finished, and take the rest out of Redis."""
        async with asyncio.timeout(_WITHDRAW_PATIENCE), self._running:
            if not self._group:
                return
            ids = list(self._window.rows)
            await cancelling.cancel(self._store, [*ids, *self._inherited], delete=False)
            statuses = dict(zip(ids, await inspecting.read_statuses(self._store, ids), strict=True))
            for row in self._window.rows.values():
                is_finished = all(statuses[job_id] == "finished" for job_id in row.job_ids)
                if is_finished and self._files.row_store.is_waiting(row.entry.key):
                    await self._answer(row)
            self._files.output.sync()
            await self._delete(ids)
            if not self._inherited:  # Inherited jobs may have results, which the next run can collect.
                await self._clean_up()

    async def _inherit(self, group: str) -> None:
        """Of the jobs that a killed run left, keep those that can still answer a row."""
        ids = await self._with_retries(lambda: inspecting.list_group(self._store, group))
        statuses = await self._with_retries(lambda: inspecting.read_statuses(self._store, ids))
        useless = []
        for job_id, status in zip(ids, statuses, strict=True):
            key = key_in(job_id, group)
            if status in ("cancelled", "failed", None) or (key and not self._files.row_store.is_waiting(key)):
                useless.append(job_id)
            elif key:
                self._inherited.add(job_id)
        await self._delete(useless)
        self._group = group

    async def _run_pass(self) -> None:
        # With no default model, every row's model is accepted: one that nobody serves may be about to start.
        rows = self._files.runnable(self._served if self._files.model else None)
        try:
            async with asyncio.TaskGroup() as collecting:
                for together in self._window.in_submits(row.in_batch(self._group) for row in rows):
                    while not self._window.has_room:
                        await self._window_shrank.wait(_FLEET_CHECK_INTERVAL)
                        await self._check_fleet()
                    accepted = await self._submit_shielded(together)
                    collecting.create_task(self._collect(accepted), name="genq-batch-collect")
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _check_fleet(self) -> None:
        if time.monotonic() >= self._next_fleet_check:
            workers = await self._with_retries(self._client.workers)
            self._window.fit_to(workers)
            self._served.update(worker.model for worker in workers)
            self._next_fleet_check = time.monotonic() + _FLEET_CHECK_INTERVAL

    async def _submit_shielded(self, rows: list[Row]) -> list[Row]:
        """Finishes even if cancelled. Otherwise the jobs could reach Redis after `withdraw` has cleaned up."""
        submitting = asyncio.create_task(self._submit(rows), name="genq-batch-submit")
        try:
            return await asyncio.shield(submitting)
        except asyncio.CancelledError:
            self._is_stopping = True
            await asyncio.gather(submitting, return_exceptions=True)
            raise

    async def _submit(self, rows: list[Row]) -> list[Row]:
        """Returns the rows that were accepted, and writes an error for each of the others."""
        ids = [job_id for row in rows for job_id in row.job_ids]
        try:
            if len(set(ids)) < len(ids) or not self._window.rows.keys().isdisjoint(ids):
                raise JobConflict("Another row has the same job_id.")
            await self._send(rows)
        except (JobConflict, ValueError) as error:
            if len(rows) > 1:
                return [accepted for row in rows for accepted in await self._submit([row])]
            self._files.fail(rows[0].entry, error, bool(rows[0].call))
            return []
        for row in rows:
            self._window.add(row)
        self._inherited.difference_update(ids)
        return rows

    async def _send(self, rows: list[Row]) -> None:
        new = [request for row in rows for request in row.requests if request.job_id not in self._inherited]
        while True:
            had_jobs = bool(self._window.rows)
            try:
                await self._with_retries(lambda: self._client.submit_many(new))
                return
            except RedisRefused:
                # A full Redis may have room again once some of this batch's jobs are done.
                if not had_jobs or self._is_stopping:
                    raise
            await self._window_shrank.wait(_FLEET_CHECK_INTERVAL)

    async def _collect(self, rows: list[Row]) -> None:
        by_job = {job_id: row for row in rows for job_id in row.job_ids}
        ended = Counter[str]()
        async with aclosing(following.as_ended(self._store, list(by_job), None)) as batches:
            rows.clear()  # One slow row must not keep the others in memory.
            async for batch in batches:
                complete = []
                for row in map(by_job.pop, batch):
                    ended[row.entry.key] += 1
                    if ended[row.entry.key] == len(row.requests):
                        await self._answer(row)
                        complete.append(row)
                self._files.output.sync()
                await self._delete([job_id for row in complete for job_id in row.job_ids])
                while complete:
                    self._window.remove(complete.pop())
                self._window_shrank.notify()

    async def _answer(self, row: Row) -> None:
        try:
            answer = row.answer([await self._client.handle(job_id).result() for job_id in row.job_ids])
        except (JobFailed, JobNotFound, ApiError) as error:
            if self._is_last_pass or not isinstance(error, JobNotFound):
                self._files.fail(row.entry, row.reworded(error), bool(row.call))
        else:
            self._files.answer(row.entry, answer)

    async def _delete(self, ids: Sequence[str]) -> None:
        await self._with_retries(lambda: cancelling.cancel(self._store, ids, delete=True))

    async def _clean_up(self) -> None:
        await self._with_retries(lambda: self._client.delete_group(self._group))
        self._lock.forget_jobs()

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        """A refusal is raised at once, since asking again would not help."""
        return await retry_through_outage(
            self._store, call, unless=lambda error: self._is_stopping or isinstance(error, RedisRefused)
        )
