"""One job's draft in one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from genq_engine.core.job import Job
from genq_engine.core.speculation.acceptance import Acceptance


class Guess(NamedTuple):
    token_id: int
    chance: float  # That it is right, if the guesses before it are.
    records: tuple[Acceptance, ...]  # These learn whether it was.


@dataclass(eq=False, slots=True)
class Draft:
    job: Job
    start: int  # The position of the first guessed token.
    token_ids: list[int]  # The guesses that the step verifies.
    # The rest is used only with a draft model. Guesses that the step does not verify can still be learned from.
    by_lookup: list[Guess] = field(default_factory=list)
    by_model: list[Guess] = field(default_factory=list)
    room: int = 0  # How many more tokens the draft model may add.
    speed: float = 0.0  # The tokens a second that drafting is expected to give. It converts seconds into tokens.
    blocks: list[int] = field(default_factory=list)  # A copy of the job's, since a cancel or a step may change those.

    def drawn(self) -> list[int]:
        """The tokens that the job has written since the draft was made."""
        job = self.job
        return job.sequence.token_ids[self.start : job.prompt_tokens + job.completion_tokens]


def count_right(guessed: list[int], drawn: list[int]) -> int:
    """How many guesses come before the first that was wrong or was never judged."""
    wrong = (index for index, (guess, token_id) in enumerate(zip(guessed, drawn, strict=False)) if guess != token_id)
    return next(wrong, min(len(guessed), len(drawn)))
