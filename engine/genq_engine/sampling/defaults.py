"""Fills in what a job left unset: from the model's generation config, else with the neutral value."""

import secrets
from typing import Any

from genq_protocol import Sampling

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def model_defaults(generation_config: dict[str, Any]) -> Sampling:
    given = {name: generation_config[name] for name in _NEUTRAL if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    return Sampling.model_validate(_NEUTRAL | given)


def resolve_sampling(asked: Sampling, defaults: Sampling, max_tokens: int) -> Sampling:
    unset = {name: getattr(defaults, name) for name in _NEUTRAL if getattr(asked, name) is None}
    # 53 bits survive a JSON reader that keeps numbers as doubles.
    seed = secrets.randbits(53) if asked.seed in (None, -1) else asked.seed
    return asked.model_copy(update=unset | {"seed": seed, "max_tokens": max_tokens})
