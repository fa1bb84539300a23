"""Speculation's part in a step: plan the drafts, fill them in, verify them, and learn from them."""

from dataclasses import replace

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.plan import PlanEntry, StepResult
from genq_engine.core.scheduler import Chunk
from genq_engine.core.speculation.costs import StepShape
from genq_engine.core.speculation.draft import Draft, count_right
from genq_engine.core.speculation.draft_model import DraftModel


class Speculator:
    def __init__(self, pool: BlockPool, budget: int = 0, draft_model: DraftModel | None = None) -> None:
        """Drafts fill a step up to `budget` tokens. With 0, nothing is drafted."""
        self.draft_model = draft_model
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._pool = pool
        self._budget = budget

    def candidates(self, chunks: list[Chunk[Job]]) -> list[Job]:
        """The jobs that could be given drafts in the step that has these chunks."""
        if _count_tokens(chunks) >= self._budget:
            return []
        return [chunk.job for chunk in chunks if chunk.job.decoding]

    def would_help_most(self, jobs: list[Job]) -> bool:
        """Whether a step of these jobs has room for drafts, and at least half of them would get one."""
        if not 0 < len(jobs) < self._budget:
            return False
        step = StepShape(len(jobs), len(jobs))
        fair_share = max(1, self._budget // len(jobs) - 1)
        drafts = [self._begin(job, fair_share, step) for job in jobs]
        return 2 * sum(bool(draft.token_ids or draft.room) for draft in drafts) >= len(jobs)

    def plan(self, candidates: list[Job], chunks: list[Chunk[Job]]) -> list[Draft]:
        """Share out the step's spare tokens, and reserve KV slots for each draft."""
        drafts: list[Draft] = []
        step = StepShape(_count_tokens(chunks), len(candidates))
        spare = self._budget - step.tokens
        for job in candidates:
            fair_share = spare // (len(candidates) - len(drafts))
            draft = self._begin(job, fair_share, step)
            slots = self._pool.make_room(job.sequence, len(draft.token_ids) + draft.room, spare_blocks=len(chunks))
            del draft.token_ids[slots:]
            if draft.room:
                draft.room = slots
                draft.blocks = list(job.sequence.blocks)
            drafts.append(draft)
            spare -= slots
        return drafts

    def fill(self, drafts: list[Draft], chunks: list[Chunk[Job]]) -> None:
        """Run the draft model for the drafts that were left to it. This takes time, and needs no lock."""
        if self.draft_model and drafts:
            self.draft_model.fill(drafts, _count_tokens(chunks))

    def verify(self, result: StepResult) -> list[PlanEntry]:
        """Compare a recorded result with the drafts, and return the entries that can draw again.

        If a job drew the token that was guessed, the same forward pass already has the logits for the one after it.
        """
        drawing_again = []
        for outcome in result:
            entry = outcome.planned
            was_right = entry.accepted < len(entry.draft) and outcome.token_id == entry.draft[entry.accepted]
            if was_right and entry.job.running:
                drawing_again.append(replace(entry, row=entry.row + 1, accepted=entry.accepted + 1))
        return drawing_again

    def learn(self, drafts: list[Draft], chunks: list[Chunk[Job]]) -> None:
        """Call this at the end of every step."""
        for draft in drafts:
            if draft.token_ids:
                accepted = count_right(draft.token_ids, draft.drawn())
                self.drafted_tokens += len(draft.token_ids)
                self.accepted_tokens += accepted
                if not self.draft_model:
                    draft.job.drafter.learn(len(draft.token_ids), accepted)
        if self.draft_model:
            self.draft_model.learn(drafts, [chunk.job for chunk in chunks])

    def _begin(self, job: Job, most: int, step: StepShape) -> Draft:
        token_ids = job.sequence.token_ids
        most = min(most, job.max_tokens - job.completion_tokens - 1)  # Nothing is drawn after the job's last token.
        is_guided = len(job.sequences) > 1
        if most < 1 or is_guided or job.isolated:
            return Draft(job, len(token_ids), [])
        if self.draft_model:
            return self.draft_model.choose(job, most, step)
        return Draft(job, len(token_ids), job.drafter.propose(token_ids, most))


def _count_tokens(chunks: list[Chunk[Job]]) -> int:
    return sum(sum(chunk.lengths) for chunk in chunks)
