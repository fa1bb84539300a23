"""The chain for one row, in plain Python and float64, with nothing shared with the engine."""

import math
import statistics
from collections import Counter

LARGEST = 3.4e38


def softmax(live):
    best = max(live.values())
    weights = {token: math.exp(logit - best) for token, logit in live.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def entropy(live):
    return -sum(p * math.log(p) for p in softmax(live).values() if p)


def ranked(live):
    return sorted(live, key=lambda token: (-live[token], token))


def only(live, tokens):
    return {token: live[token] for token in tokens}


def leading(live, order, is_enough, at_least):
    p, mass = softmax(live), 0
    for count, token in enumerate(order, 1):
        mass += p[token]
        if is_enough(mass) and count >= at_least:
            return only(live, order[:count])
    return live


def heat(live, temperature):
    if temperature <= 0:
        return only(live, ranked(live)[:1])
    return {token: max(logit / temperature, -LARGEST) for token, logit in live.items()}


def window(history, size):
    return history if size < 0 else history[max(0, len(history) - size) :]


def plain_dry(history, get):
    w, allowed = window(history, get("dry_penalty_last_n", -1)), get("dry_allowed_length", 2)
    breakers, n, base = get("dry_breaker_tokens", []), len(w), get("dry_base", 1.75)
    found = [(s, len(b)) for s in range(n) for b in breakers if w[s : s + len(b)] == b]
    limit = n - sum(max(found)) if found else n
    longest = {}
    for j in range(n - 1 if n > allowed and limit >= allowed else 0):
        r = 0
        while r <= j and r < limit and w[j - r] == w[n - 1 - r]:
            r += 1
        if r >= allowed and [w[j + 1]] not in breakers:
            longest[w[j + 1]] = max(r, longest.get(w[j + 1], 0))
    cap = math.floor(88.7228391 / math.log(base)) if base > 1.000001 else n
    return {token: get("dry_multiplier", 0) * base ** min(r - allowed, cap) for token, r in longest.items()}


def plain_mirostat(live, version, mu, vocab_size):
    order, p = ranked(live), softmax(live)
    if version == 2:
        return only(live, [token for token in order if token == order[0] or -math.log2(p[token]) <= mu])
    ts = [math.log((i + 1) / i) for i in range(1, min(100, len(order)))]
    s = sum(t * (live[order[i]] - live[order[i + 1]]) for i, t in enumerate(ts)) / sum(t * t for t in ts)
    k = ((s - 1) * 2**mu / (1 - vocab_size ** (1 - s))) ** (1 / s)
    return only(live, order[: max(1, math.floor(k))])


def plain_chain(logits, params, prompt=(), written=(), mu=None):
    """{token: logit} for the tokens left before the draw."""
    get, live, history = params.get, dict(enumerate(logits)), [*prompt, *written]
    keep, temperature = max(get("min_keep", 0), 1), get("temperature", 1)
    live = only(live, get("allowed_token_ids") or live)
    for token, bias in get("logit_bias", {}).items():
        if token in live:
            live[token] += bias
            if bias is False:
                del live[token]
    if get("mirostat"):
        mu = 2 * get("mirostat_tau", 5) if mu is None else mu
        return plain_mirostat(heat(live, temperature), get("mirostat"), mu, len(logits))

    seen = window(history if get("penalize_prompt", True) else list(written), get("repeat_last_n", 64))
    for token, count in Counter(seen).items():
        if token in live:
            live[token] *= get("repeat_penalty", 1) ** (-1 if live[token] > 0 else 1)
            live[token] -= count * get("frequency_penalty", 0) + get("presence_penalty", 0)
    for token, penalty in plain_dry(history, get).items():
        if token in live:
            live[token] = max(live[token] - penalty, -LARGEST)
    if get("top_n_sigma", 0) > 0:
        floor = max(live.values()) - get("top_n_sigma") * statistics.pstdev(live.values())
        live = {token: logit for token, logit in live.items() if logit >= floor}
    live = only(live, ranked(live)[: get("top_k") or None])
    if get("typical_p", 1) < 1:
        h, best = entropy(live), max(live.values())
        log_total = best + math.log(sum(math.exp(logit - best) for logit in live.values()))
        order = sorted(ranked(live), key=lambda token: abs(log_total - live[token] - h))
        live = leading(live, order, lambda mass: mass > get("typical_p"), keep)
    if get("top_p", 1) < 1:
        live = leading(live, ranked(live), lambda mass: mass >= get("top_p"), keep)
    if get("min_p"):
        floor = max(live.values()) + math.log(get("min_p"))
        live = only(live, [token for n, token in enumerate(ranked(live)) if n < keep or live[token] >= floor])
    if get("xtc_probability"):
        m = sum(p >= get("xtc_threshold", 0.1) for p in softmax(live).values())
        if m >= 2 and len(live) - (m - 1) >= keep:
            live = only(live, ranked(live)[m - 1 :])
    if reach := get("dynatemp_range"):
        if len(live) == 1:
            return live
        low = max(0, temperature - reach)
        share = (entropy(live) / math.log(len(live))) ** get("dynatemp_exponent", 1)
        temperature = low + (temperature + reach - low) * share
    return heat(live, temperature)
