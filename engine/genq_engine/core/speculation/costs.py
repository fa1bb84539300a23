"""What forward passes cost on this machine, and which length of draft that makes the fastest."""

from bisect import bisect_left
from typing import NamedTuple


class PassCost(NamedTuple):
    """How long one model's forward pass takes. `sizes` are numbers of tokens, in rising order from 1."""

    sizes: list[int]
    seconds: list[float]

    def of(self, tokens: int) -> float:
        above = bisect_left(self.sizes, tokens)
        if above == len(self.sizes):  # So large a pass is bound by arithmetic, and each token costs the same.
            return self.seconds[-1] * tokens / self.sizes[-1]
        if self.sizes[above] == tokens:
            return self.seconds[above]
        share = (tokens - self.sizes[above - 1]) / (self.sizes[above] - self.sizes[above - 1])
        return self.seconds[above - 1] + share * (self.seconds[above] - self.seconds[above - 1])

    def of_adding(self, added: int, tokens: int) -> float:
        """How much longer a pass of `tokens` tokens takes with `added` more."""
        return self.of(tokens + added) - self.of(tokens)


class StepShape(NamedTuple):
    """A step before any drafts are added to it."""

    tokens: int
    decoding_jobs: int


class Choice(NamedTuple):
    length: int
    speed: float  # The step's useful tokens a second.


class Costs(NamedTuple):
    target: PassCost  # The model that writes the answers.
    draft: PassCost
    draft_break_even: int  # The context length at which attention doubles the cost of a draft model's token.

    def best_length(self, step: StepShape, chances: list[float], uses_model: bool) -> Choice:
        """How many of a job's guesses to verify, if every decoding job has guesses with these chances."""
        jobs = step.decoding_jobs
        seconds_to_guess = self.draft.of(jobs) if uses_model else 0.0
        best = Choice(0, step.tokens / self.target.of(step.tokens))
        useful_tokens = float(step.tokens)
        all_right = 1.0
        for length, chance in enumerate(chances, start=1):
            all_right *= chance
            useful_tokens += jobs * all_right
            seconds = self.target.of(step.tokens + jobs * length) + length * seconds_to_guess
            if useful_tokens / seconds > best.speed:
                best = Choice(length, useful_tokens / seconds)
        return best

    def of_catching_up(self, start: int, end: int) -> float:
        """The time that these positions add to the draft model's next pass."""
        mean_context = (start + end) / 2
        return self.draft.of_adding(end - start, 1) * (1 + mean_context / self.draft_break_even)
