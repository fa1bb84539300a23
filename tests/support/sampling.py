"""The production sampler, driven without a model."""

import torch

from genq_engine.kernels import Kernels, choose_kernels
from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import model_defaults, resolve_sampling
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.generation_config import GenerationRules
from genq_engine.sampling.rules import JobRules
from genq_engine.sampling.sampler import Sampler
from genq_protocol import Sampling

CPU = torch.device("cpu")
SAMPLERS = {"cpu": Sampler(choose_kernels(CPU, torch.float32)), "reference": Sampler(Kernels(CPU, torch.float32))}


def make_chain(params, vocab_size, prompt=(), written=(), generation=None):
    params = {"seed": 7} | params
    breakers = Breakers([([head], tuple(tail)) for head, *tail in params.pop("dry_breaker_tokens", [])], vocab_size)
    sampling = resolve_sampling(Sampling(**params), model_defaults({}), 10**6)
    rules = None
    if generation:
        rules = JobRules(GenerationRules.read(generation, vocab_size), sampling, prompt, frozenset())
    chain = Chain(sampling, prompt, vocab_size, breakers=breakers if Dry.wanted_by(sampling) else None, rules=rules)
    for token_id in written:
        chain.push(token_id)
    return chain


def before_the_draw(logits, chains, kernels="cpu"):
    """Each row's logits after the last stage, with None for a removed token."""
    logits = torch.tensor(logits, dtype=torch.float32)
    rows = torch.empty_like(logits)
    for candidates in SAMPLERS[kernels].run_chain(logits, [chain.next_row() for chain in chains]):
        if candidates.token_ids is None:
            rows[candidates.rows] = candidates.logits
        else:
            removed = torch.full_like(rows[candidates.rows], -torch.inf)
            rows[candidates.rows] = removed.scatter(1, candidates.token_ids, candidates.logits)
    return [[None if logit == -torch.inf else logit for logit in row] for row in rows.tolist()]


def assert_same_logits(got, expected, name=""):
    assert [logit is None for logit in got] == [logit is None for logit in expected], name
    for ours, theirs in zip(got, expected, strict=True):
        assert ours is None or abs(ours - theirs) <= 1e-4 * max(1, abs(theirs)), name
