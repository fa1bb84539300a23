"""What each job is given on top of the workload's sampling, to time a feature against plain jobs."""

from collections.abc import Callable
from typing import Any

from benchmarks.workloads import Job

WHOLE_CHAIN: dict[str, Any] = {
    "logit_bias": {1000: 2.0, 1001: False},
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.8,
    "top_n_sigma": 3.0,
    "typical_p": 0.95,
    "min_p": 0.02,
    "min_keep": 2,
    "xtc_probability": 0.5,
    "dynatemp_range": 0.3,
}

_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["admin", "guest"]}},
    "required": ["name", "age", "role"],
}
# Longer than any job, so that each writes all its tokens.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 100}

FEATURES: dict[str, Callable[[Job], dict[str, Any]]] = {
    "chain": lambda job: WHOLE_CHAIN,
    "chain-uncut": lambda job: WHOLE_CHAIN | {"top_k": 0},
    "mirostat": lambda job: {"mirostat": 2},
    "schema": lambda job: {"json_schema": _PEOPLE},
    # As long as the prompt, and with no prefix in common, so that it is a whole second sequence.
    "guidance": lambda job: {"guidance_scale": 1.5, "negative_prompt": job.prompt[::-1]},
    "logprobs": lambda job: {"logprobs": 5},
    "prompt-logprobs": lambda job: {"prompt_logprobs": 5},
}
