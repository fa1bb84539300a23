"""Drafting, and the verification of drafts.

A draft is a guess at a job's next tokens. It lets one forward pass compute the logits of several positions. The job's
own sampler still draws every token, one after another, and a draft is followed only while it matches what was drawn.
So speculation changes no output.
"""

from dataclasses import replace

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.plan import PlanEntry, StepResult
from genq_engine.core.scheduler import Chunk


class Speculation:
    def __init__(self, pool: BlockPool, budget: int) -> None:
        """Drafts fill a step up to `budget` tokens. With 0, nothing is drafted."""
        self._pool = pool
        self._budget = budget

    def candidates(self, chunks: list[Chunk[Job]]) -> list[Job]:
        """The jobs that could be given drafts in the step that has these chunks."""
        if self._spare_tokens(chunks) <= 0:
            return []
        return [chunk.job for chunk in chunks if chunk.job.decoding]

    def would_help_most(self, jobs: list[Job]) -> bool:
        """Whether a step of these jobs has room for drafts, and at least half of them have one to offer."""
        if not 0 < len(jobs) < self._budget:
            return False
        with_drafts = sum(bool(_propose(job, 1)) for job in jobs)
        return 2 * with_drafts >= len(jobs)

    def draft(self, candidates: list[Job], chunks: list[Chunk[Job]]) -> dict[Job, list[int]]:
        """Share out the step's spare tokens, and reserve KV slots for each draft."""
        drafts: dict[Job, list[int]] = {}
        spare = self._spare_tokens(chunks)
        for job in candidates:
            fair_share = spare // (len(candidates) - len(drafts))
            draft = _propose(job, fair_share)
            slots = self._pool.make_room(job.sequence, len(draft), spare_blocks=len(chunks))
            drafts[job] = draft[:slots]
            spare -= slots
        return drafts

    def verify(self, result: StepResult) -> list[PlanEntry]:
        """Compare a recorded result with the drafts, and return the entries that can draw again.

        If a job drew the token that was guessed, the same forward pass already has the logits for the one after it.
        """
        drawing_again = []
        for outcome in result:
            entry = outcome.planned
            if not (entry.draft and entry.job.running):
                continue
            if entry.accepted < len(entry.draft) and outcome.token_id == entry.draft[entry.accepted]:
                drawing_again.append(replace(entry, row=entry.row + 1, accepted=entry.accepted + 1))
            else:
                entry.job.drafter.learn(len(entry.draft), entry.accepted)
        return drawing_again

    def _spare_tokens(self, chunks: list[Chunk[Job]]) -> int:
        return self._budget - sum(sum(chunk.lengths) for chunk in chunks)


def _propose(job: Job, most: int) -> list[int]:
    most = min(most, job.max_tokens - job.completion_tokens - 1)  # Nothing is drawn after the job's last token.
    is_guided = len(job.sequences) > 1
    if most < 1 or is_guided or job.isolated:
        return []
    return job.drafter.propose(job.sequence.token_ids, most)
