"""Predicts the sampler's input for a job's later tokens, before the tokens in between are known."""

import numpy as np

from genq_engine.core.job import Job
from genq_engine.sampling.chain import Row
from genq_engine.sampling.draws import uniform
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.penalties import Penalties


def row_ahead(job: Job, next_row: Row, ahead: int) -> Row:
    """`next_row` with the seeded number of the token that comes `ahead` places later."""
    draw = uniform(job.sampling.seed or 0, job.completion_tokens + ahead)
    return next_row._replace(settings=next_row.settings._replace(draw=draw))


def has_predictable_rows(job: Job) -> bool:
    """Whether `row_ahead` is usually exact for the job. Only speed depends on this."""
    sampling = job.sampling
    return not (job.constraint or sampling.mirostat or Penalties.wanted_by(sampling) or Dry.wanted_by(sampling))


def is_same_row(one: Row, other: Row) -> bool:
    """Whether the two are sure to draw the same token from the same logits."""
    if one.settings != other.settings or any(a is not b for a, b in zip(one.edits, other.edits, strict=True)):
        return False
    if one.allowed is None or other.allowed is None:
        return one.allowed is other.allowed
    return np.array_equal(one.allowed, other.allowed)
