"""Learns how likely each kind of guess is to be right."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from genq_engine.core.job import Job
from genq_engine.core.speculation.acceptance import Acceptance
from genq_engine.core.speculation.draft import Guess
from genq_engine.core.speculation.prompt_lookup import Match

# These are only where learning starts.
_MODEL_PRIOR = 0.7
_LOOKUP_PRIORS = (0.3, 0.5, 0.8, 0.9)  # After a match of 2 to 3 tokens, of 4 to 7, of 8 to 15, and of more.
_CONFIDENCE_LEVELS = 8


class Odds:
    def __init__(self) -> None:
        self._overall = Acceptance()  # Of the draft model. A new job starts from this.
        self._by_job: WeakKeyDictionary[Job, Acceptance] = WeakKeyDictionary()
        self._by_confidence = [Acceptance() for _ in range(_CONFIDENCE_LEVELS)]
        self._by_match = [Acceptance() for _ in _LOOKUP_PRIORS]

    def of_model(self, job: Job) -> float:
        """The chance of a guess that the draft model has yet to make."""
        overall = self._overall.rate(_MODEL_PRIOR)
        own = self._by_job.get(job)
        return own.rate(overall) if own else overall

    def model_guess(self, job: Job, token_id: int, confidence: float) -> Guess:
        """`confidence` is the probability that the draft model gave the token."""
        level = min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)
        record = self._by_confidence[level]
        chance = record.rate(prior=(confidence + self.of_model(job)) / 2)
        return Guess(token_id, chance, (record, self._overall, self._by_job.setdefault(job, Acceptance())))

    def lookup_guesses(self, match: Match) -> list[Guess]:
        """Each guess that is right makes the match one token longer, and so the next guess likelier."""
        guesses = []
        for matched, token_id in enumerate(match.following, start=match.length):
            level = min(matched.bit_length() - 2, len(_LOOKUP_PRIORS) - 1)
            record = self._by_match[level]
            guesses.append(Guess(token_id, record.rate(_LOOKUP_PRIORS[level]), (record,)))
        return guesses

    def learn(self, guesses: list[Guess], drawn: list[int]) -> None:
        for guess, token_id in zip(guesses, drawn, strict=False):
            for record in guess.records:
                record.note(guess.token_id == token_id)
            if guess.token_id != token_id:
                return

    def fade(self, jobs: Iterable[Job]) -> None:
        """An unused draft model gives no evidence. So old evidence fades in every step, until it is tried again."""
        self._overall.fade()
        for job in jobs:
            if own := self._by_job.get(job):
                own.fade()
