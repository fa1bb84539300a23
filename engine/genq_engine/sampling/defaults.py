"""Fills in what a job left unset: from the model's generation config, else with the neutral value."""

import secrets
from typing import Any

from genq_protocol import Sampling

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "typical_p": 1.0, "top_p": 1.0, "min_p": 0.0}
_USUAL_WINDOW, _WHOLE_TEXT = 64, -1


def model_defaults(generation_config: dict[str, Any]) -> Sampling:
    given = {name: generation_config[name] for name in _NEUTRAL if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        given["temperature"] = 0.0
    for name in ("repetition_penalty", "guidance_scale"):
        if generation_config.get(name) not in (None, 1):
            given[name] = generation_config[name]
    given["stop"] = generation_config.get("stop_strings")
    return Sampling.model_validate(_NEUTRAL | given)


def guidance_scale(asked: Sampling, defaults: Sampling) -> float | None:
    return defaults.guidance_scale if asked.guidance_scale is None else asked.guidance_scale


def resolve_sampling(asked: Sampling, defaults: Sampling, max_tokens: int) -> Sampling:
    """Resolving the result again changes nothing, so a job that is resumed keeps its settings."""
    unset = {name: getattr(defaults, name) for name in _NEUTRAL if getattr(asked, name) is None}
    over_whole_text = asked.repetition_penalty or (None if asked.repeat_penalty else defaults.repetition_penalty)
    window = _WHOLE_TEXT if over_whole_text else _USUAL_WINDOW
    resolved = {
        "guidance_scale": guidance_scale(asked, defaults),
        # A constraint says where its answer ends, and the model's stop strings would only cut that short.
        "stop": asked.stop if asked.stop or asked.constraint else defaults.stop,
        "repeat_penalty": over_whole_text or asked.repeat_penalty or 1.0,
        "repetition_penalty": None,
        "repeat_last_n": window if asked.repeat_last_n is None else asked.repeat_last_n,
        # 53 bits survive a JSON reader that keeps numbers as doubles.
        "seed": secrets.randbits(53) if asked.seed in (None, -1) else asked.seed,
        "max_tokens": max_tokens,
        "min_tokens": min(asked.min_tokens, max_tokens),
    }
    return asked.model_copy(update=unset | resolved)
