"""Logs written by hand, as a newer worker or a very long job would leave them."""

import json
import time

# Some look like the JSON around them, and one is half of a character.
TEXTS = [" the", "é", '"logprobs":[', ']},{"id":', "\\", "🎉", "\ufffd", " of", "\u2028"]


def token(number, logprob):
    text = TEXTS[number % len(TEXTS)]
    spelling = {"text": text, "raw_bytes": [195]} if text == "\ufffd" else {"text": f"{text}{number % 50}"}
    return {"id": number, **spelling, "logprob": logprob}


def scores(start, count, top):
    """The entries of `count` tokens, each with `top` rivals."""
    return [
        token(number, -1 / (number + 3)) | {"top": [token(number + rank, -1 / 3 - rank) for rank in range(top)]}
        for number in range(start, start + count)
    ]


def started(**sampling):
    return {"type": "started", "worker": "w", "attempt": 1, "sampling": sampling, "prompt_tokens": 1}


def prefill(logprobs):
    return {"type": "prefill", "done": 1, "total": 1, "logprobs": logprobs}


def content(text, **fields):
    return {"type": "content", "text": text, "token_ids": [1], **fields}


def end(**fields):
    return {"type": "end", "usage": {}, **(fields or {"finish_reason": "stop"})}


def entries(events, after=0):
    """Each event as a log holds it. Bytes are left as they are."""
    return [
        event if isinstance(event, bytes) else _compact({"seq": seq, "elapsed": seq / 1000} | event)
        for seq, event in enumerate(events, after + 1)
    ]


def append(redis, job_id, log):
    for entry in log:
        redis.rpush(f"genq:log:{job_id}", entry)
        redis.publish(f"genq:0:events:{job_id}", entry)


def finish(redis, job_id, log, status="finished"):
    """End a queued job with this log."""
    key = f"rq:job:{job_id}"
    redis.lrem(b"rq:queue:" + redis.hget(key, "origin"), 1, job_id)
    append(redis, job_id, log)
    redis.hset(key, mapping={"status": status, "genq_final": status, "genq_ended": int(time.time() * 1000)})
    redis.publish(f"genq:0:ended:{job_id}", "")


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
