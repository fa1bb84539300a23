"""Drafts with a small model, when that is expected to be faster than prompt lookup or no draft.

The draft model has a KV cache of its own with the same block ids as the target's. So the prefix cache and preemption
serve both. It runs only when it drafts, so it may be behind. The pool records how much of each block it has written.
"""

from math import prod
from typing import NamedTuple, Protocol
from weakref import WeakSet

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.job import Job
from genq_engine.core.speculation.costs import Costs, StepShape
from genq_engine.core.speculation.draft import Draft, count_right
from genq_engine.core.speculation.odds import Odds

SHORT_LAG = 4  # A draft model that is only this many tokens behind catches up in the pass that makes its first guess.
_LONGEST_DRAFT = 16
_LEAST_SPEEDUP = 1.05  # A smaller gain is within the error of the estimates.
_LEAST_ANSWER = 32  # An answer is expected to go on for this many tokens, or for as many as it has already.


class DraftInput(NamedTuple):
    """Tokens for the draft model to compute."""

    job: Job
    token_ids: list[int]
    start: int  # The position of the first.
    blocks: list[int]
    ahead: int = 0  # How many guesses there have been. If any, the input is the last of them.


class Prediction(NamedTuple):
    token_id: int
    confidence: float  # The token's probability under the draft model.


class DraftExecutor(Protocol):
    def compute(self, inputs: list[DraftInput]) -> None:
        """Write the tokens to the draft model's KV cache."""

    def predict(self, inputs: list[DraftInput]) -> list[Prediction | None]:
        """Also predict the token after each input. None if there was a NaN, or if the job allows no token."""


class DraftModel:
    """Only the thread that steps may call it. A job may be cancelled at any time after `choose`."""

    def __init__(
        self, executor: DraftExecutor, costs: Costs, pool: BlockPool, max_context: int, chunk_size: int
    ) -> None:
        self.executor = executor
        self.costs = costs
        self._pool = pool
        self._max_context = max_context
        self._chunk_size = chunk_size  # The most tokens that it catches up on in one step.
        self._odds = Odds()
        self._given_up: WeakSet[Job] = WeakSet()

    def choose(self, job: Job, most: int, step: StepShape) -> Draft:
        """A draft from prompt lookup, an empty one with room for the model to fill, or an empty one."""
        token_ids = job.sequence.token_ids
        match = job.drafter.look_up(token_ids, most)
        looked_up = self._odds.lookup_guesses(match)
        by_lookup = self.costs.best_length(step, [guess.chance for guess in looked_up], uses_model=False)

        room = self._room(job, most)
        by_model = self.costs.best_length(step, [self._odds.of_model(job)] * room, uses_model=True)
        is_faster = by_model.speed > _LEAST_SPEEDUP * by_lookup.speed
        if is_faster and self._repays_catching_up(job, 1 / by_lookup.speed - 1 / by_model.speed):
            return Draft(job, len(token_ids), [], looked_up, room=room, speed=by_model.speed)
        return Draft(job, len(token_ids), match.following[: by_lookup.length], looked_up)

    def fill(self, drafts: list[Draft], step_tokens: int) -> None:
        """Extend the drafts that have room, by one token a pass, for as long as that is expected to pay."""
        step_tokens += sum(len(draft.token_ids) for draft in drafts)
        growing = self._catch_up(self._worth_a_pass(drafts, step_tokens))
        while growing := self._worth_a_pass(growing, step_tokens):
            inputs = [self._next_input(draft) for draft in growing]
            predictions = self.executor.predict(inputs)
            self._mark_written(inputs)
            seconds_to_verify = self._seconds_to_verify(growing, step_tokens)
            for draft, prediction in zip(growing, predictions, strict=True):
                if prediction is None:
                    self._give_up(draft)
                else:
                    step_tokens += self._extend(draft, prediction, seconds_to_verify)

    def learn(self, drafts: list[Draft], jobs: list[Job]) -> None:
        """Call this after every step, with the step's jobs, and before any more blocks are handed out."""
        self._odds.fade(jobs)
        for draft in drafts:
            drawn = draft.drawn()
            self._odds.learn(draft.by_lookup, drawn)
            self._odds.learn(draft.by_model, drawn)
            if draft.by_model and draft.job not in self._given_up:
                computed = [guess.token_id for guess in draft.by_model[:-1]]  # The last was never fed back.
                end = draft.start + count_right(computed, drawn)
                self._pool.mark_draft_written(draft.blocks, draft.start, end)

    def _room(self, job: Job, most: int) -> int:
        if job.images or job in self._given_up:  # It would see only the placeholders of an image.
            return 0
        within_context = self._max_context - len(job.sequence.token_ids) + 1
        return max(0, min(most, within_context, _LONGEST_DRAFT))

    def _repays_catching_up(self, job: Job, seconds_saved_per_token: float) -> bool:
        written = job.completion_tokens
        expected_tokens = min(job.max_tokens - written, max(written, _LEAST_ANSWER))
        last = len(job.sequence.token_ids) - 1
        start = min(self._pool.draft_written(job.sequence.blocks), last)
        return self.costs.of_catching_up(start, last) < expected_tokens * seconds_saved_per_token

    def _worth_a_pass(self, drafts: list[Draft], step_tokens: int) -> list[Draft]:
        """The drafts whose next token is worth verifying, if together they also repay the pass that guesses it."""
        drafts = [draft for draft in drafts if draft.room and draft.job.running]
        if not drafts:
            return []
        seconds_to_verify = self._seconds_to_verify(drafts, step_tokens)
        seconds_saved = {
            draft: _chance_of_all(draft) * self._odds.of_model(draft.job) / draft.speed - seconds_to_verify
            for draft in drafts
        }
        gaining = [draft for draft in drafts if seconds_saved[draft] > 0]
        if gaining and sum(seconds_saved[draft] for draft in gaining) > self.costs.draft.of(len(gaining)):
            return gaining
        return []

    def _seconds_to_verify(self, drafts: list[Draft], step_tokens: int) -> float:
        """Each draft's share of the time that one more token in all of them adds to the step."""
        return self.costs.target.of_adding(len(drafts), step_tokens) / len(drafts)

    def _catch_up(self, drafts: list[Draft]) -> list[Draft]:
        """Compute up to a chunk of the tokens that the draft model has not seen. Returns the drafts that can begin."""
        inputs = []
        being_written = set()
        budget = self._chunk_size
        for draft in drafts:
            start = self._first_unseen(draft)
            block = draft.blocks[start // self._pool.block_size]
            if budget and not self._is_near_end(draft) and block not in being_written:
                end = min(draft.start - 1, start + budget)
                inputs.append(DraftInput(draft.job, draft.job.sequence.token_ids[start:end], start, draft.blocks))
                being_written.add(block)  # Jobs that share this prefix need not compute it too.
                budget -= end - start
        if inputs:
            self.executor.compute(inputs)
            self._mark_written(inputs)
        return [draft for draft in drafts if self._is_near_end(draft)]

    def _mark_written(self, inputs: list[DraftInput]) -> None:
        for each in inputs:
            if not each.ahead:  # A guess is marked only once it has proved right.
                self._pool.mark_draft_written(each.blocks, each.start, each.start + len(each.token_ids))

    def _first_unseen(self, draft: Draft) -> int:
        """The job's last token always counts as unseen, because its logits are needed."""
        return min(self._pool.draft_written(draft.blocks), draft.start - 1)

    def _is_near_end(self, draft: Draft) -> bool:
        return draft.start - 1 - self._first_unseen(draft) <= SHORT_LAG

    def _next_input(self, draft: Draft) -> DraftInput:
        if ahead := len(draft.token_ids):
            return DraftInput(draft.job, draft.token_ids[-1:], draft.start + ahead - 1, draft.blocks, ahead)
        start = self._first_unseen(draft)
        return DraftInput(draft.job, draft.job.sequence.token_ids[start:], start, draft.blocks)

    def _extend(self, draft: Draft, prediction: Prediction, seconds_to_verify: float) -> bool:
        """Add the predicted token, unless it is too unlikely to be worth verifying. Returns whether it was added."""
        draft.by_model.append(self._odds.model_guess(draft.job, *prediction))
        ends_job = prediction.token_id in draft.job.stop_ids  # Nothing would be drawn after it.
        if ends_job or _chance_of_all(draft) / draft.speed < seconds_to_verify:
            draft.room = 0
            return False
        draft.token_ids.append(prediction.token_id)
        draft.room -= 1
        return True

    def _give_up(self, draft: Draft) -> None:
        """A NaN can spread to earlier tokens, and so into blocks that other jobs share. They compute those again."""
        self._given_up.add(draft.job)
        self._pool.forget_draft_written(draft.blocks)
        draft.room = 0


def _chance_of_all(draft: Draft) -> float:
    return prod(guess.chance for guess in draft.by_model)
