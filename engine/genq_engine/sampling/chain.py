"""One job's sampling state, from which each step gets the `Row` that the sampler needs."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from genq_engine.kernels.chain.edits import Edit
from genq_engine.sampling import mirostat
from genq_engine.sampling.bias import bias_edit
from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.draws import uniform
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.penalties import Penalties
from genq_engine.sampling.restrictions import Bits, Restrictions
from genq_engine.sampling.row_settings import RowSettings
from genq_engine.sampling.rules import JobRules
from genq_protocol import Sampling


class Row(NamedTuple):
    """All that the sampler needs to turn one row of logits into a token."""

    settings: RowSettings
    allowed: Bits | None = None  # None allows every token.
    # In the order in which they apply: two from the model's rules, then logit bias, the penalties and DRY.
    edits: tuple[Edit | None, ...] = (None,) * 5


class Chain:
    """Except for `mu`, a chain's state depends only on its tokens, so pushing them again rebuilds it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocab_size: int,
        stop_ids: Iterable[int] = (),
        breakers: Breakers | None = None,
        rules: JobRules | None = None,
    ) -> None:
        """`sampling` must have its defaults filled in. DRY is applied only if `breakers` is given."""
        self.mu = mirostat.first_mu(sampling) if sampling.mirostat else None
        self._sampling = sampling
        self._position = 0
        self._settings = RowSettings.of(sampling, vocab_size)
        self._rules = rules
        if rules:
            self._settings = self._settings._replace(epsilon_cutoff=rules.epsilon_cutoff, eta_cutoff=rules.eta_cutoff)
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
        settings = self._next_settings()
        penalties = self._penalties.edit() if self._penalties else None
        dry = self._dry.edit() if self._dry else None
        rule_masks = list(self._rules.masks()) if self._rules else []
        allowed = self._restrictions.allowed(self._position, by_grammar, rule_masks)
        rule_edits = self._rules.edits() if self._rules else (None, None)
        return Row(settings, allowed, (*rule_edits, self._bias, penalties, dry))

    def _next_settings(self) -> RowSettings:
        """The job's settings with this token's random choices: its draw, and whether XTC applies."""
        seed = self._sampling.seed or 0
        settings = self._settings._replace(mu=self.mu or 0.0, draw=uniform(seed, self._position))
        xtc_probability = self._sampling.xtc_probability
        if xtc_probability and uniform(seed, self._position, "xtc") >= xtc_probability:
            return settings._replace(xtc_threshold=math.inf)
        return settings

    def push(self, token_id: int) -> None:
        self._position += 1
        if self._rules:
            self._rules.push(token_id)
        if self._penalties:
            self._penalties.push(token_id)
        if self._dry:
            self._dry.push(token_id)

    def adapt(self, probability: float) -> None:
        """Update mirostat's state, given the probability with which the last token was drawn."""
        if self.mu is not None:
            self.mu = mirostat.next_mu(self.mu, probability, self._sampling)
