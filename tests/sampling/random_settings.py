"""Random mixes of every stage, for a vocabulary of at least 600 tokens."""

CHOICES = {
    "logit_bias": [{1: 3.0, 2: False}],
    "allowed_token_ids": [list(range(0, 600, 3)), [1, 3, 5]],
    "repeat_penalty": [1.3],
    "repeat_last_n": [-1, 0, 5],
    "frequency_penalty": [0.4, -0.2],
    "penalize_prompt": [False],
    "dry_multiplier": [0.8],
    "top_n_sigma": [1.0, 3.0],
    "top_k": [1, 7, 128, 129, 550],
    "typical_p": [0, 0.3, 0.9],
    "top_p": [0, 0.5, 0.97],
    "min_p": [0.001, 0.3],
    "min_keep": [3, 200],
    "xtc_probability": [1],
    "xtc_threshold": [0.01, 0.2],
    "temperature": [0, 0.6, 2],
    "dynatemp_range": [0.5],
    "dynatemp_exponent": [0, 2],
}


def random_params(rng, job_number, chance=0.3):
    """Each field is set with this chance. Every eighth job uses mirostat."""
    params = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < chance}
    if job_number % 8 == 0:
        params |= {"mirostat": 1 + job_number // 8 % 2, "mirostat_tau": rng.choice([1, 3, 6]), "temperature": 0.9}
    return params
