"""One job's side of sampling: what it remembers of its text, and what it asks of the sampler each step."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from genq_engine.sampling import mirostat
from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.draws import uniform
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.edits import Edit, bias_edit
from genq_engine.sampling.penalties import Penalties
from genq_engine.sampling.restrictions import Bits, Restrictions
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.rules import JobRules
from genq_protocol import Sampling


class Row(NamedTuple):
    """All that the sampler needs to turn one row of logits into a token."""

    knobs: RowSettings
    allowed: Bits | None = None
    edits: tuple[Edit | None, ...] = (None,) * 5  # Two for the model's rules, and then bias, penalties and DRY.


class Chain:
    """Apart from `mu`, its state follows from the tokens pushed, so replaying them rebuilds it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocab_size: int,
        stop_ids: Iterable[int] = (),
        breakers: Breakers | None = None,
        rules: JobRules | None = None,
    ) -> None:
        """`sampling` has its defaults filled in. `breakers` is needed if it has DRY on."""
        self.mu = mirostat.first_mu(sampling) if sampling.mirostat else None
        self._sampling = sampling
        self._position = 0
        self._knobs = RowSettings.of(sampling, vocab_size)
        self._rules = rules
        if rules:
            self._knobs = self._knobs._replace(epsilon_cutoff=rules.epsilon_cutoff, eta_cutoff=rules.eta_cutoff)
        self._restrictions = Restrictions(sampling, stop_ids, vocab_size)
        self._bias = bias_edit(sampling.logit_bias)
        self._penalties = self._dry = None
        if not sampling.mirostat:
            self._penalties = Penalties(sampling, prompt) if Penalties.wanted_by(sampling) else None
            self._dry = Dry(sampling, breakers, prompt) if breakers else None

    @property
    def forces_end(self) -> bool:
        """Whether the model's `forced_eos_token_id` takes the place of the next token."""
        return bool(self._rules and self._rules.forces_end)

    def next_row(self, by_grammar: Bits | None = None) -> Row:
        """Raises `JobFailed` if no token is allowed."""
        seed, chance = self._sampling.seed or 0, self._sampling.xtc_probability
        knobs = self._knobs._replace(mu=self.mu or 0.0, draw=uniform(seed, self._position))
        if chance and uniform(seed, self._position, "xtc") >= chance:
            knobs = knobs._replace(xtc_threshold=math.inf)
        edits = self._bias, self._penalties.edit() if self._penalties else None, self._dry.edit() if self._dry else None
        if not self._rules:
            return Row(knobs, self._restrictions.allowed(self._position, by_grammar), (None, None, *edits))
        allowed = self._restrictions.allowed(self._position, by_grammar, list(self._rules.masks()))
        return Row(knobs, allowed, (*self._rules.edits(), *edits))

    def push(self, token_id: int) -> None:
        self._position += 1
        if self._rules:
            self._rules.push(token_id)
        if self._penalties:
            self._penalties.push(token_id)
        if self._dry:
            self._dry.push(token_id)

    def adapt(self, probability: float) -> None:
        """Take the probability with which the last token was drawn."""
        if self.mu is not None:
            self.mu = mirostat.next_mu(self.mu, probability, self._sampling)
