"""Loads a snapshot of Redis, in the form that tests/data/README.md describes."""

import json
import re
import zlib

_YEAR = 365 * 86400


def restore(redis, snapshot):
    """Every time moves by the snapshot's age, so Redis is as it was when the snapshot was taken."""
    recorded_at = snapshot["recorded_at"]
    now, _ = redis.time()

    def moved(text):
        if not re.fullmatch(r"\d+(\.\d+)?", text):
            return text
        number = json.loads(text)
        for per_second in (1, 1000):
            if abs(number - recorded_at * per_second) < _YEAR * per_second:
                return number + (now - recorded_at) * per_second
        return text

    for key, stored in snapshot["keys"].items():
        _write(redis, key, stored["type"], stored["value"], moved)
        if stored["ttl_ms"]:
            redis.pexpire(key, stored["ttl_ms"])


def _write(redis, key, kind, value, moved):
    match kind:
        case "hash":
            fields = {name: _compressed(field) if name == "data" else moved(field) for name, field in value.items()}
            redis.hset(key, mapping=fields)
        case "list":
            redis.rpush(key, *(entry if isinstance(entry, str) else _compact(entry) for entry in value))
        case "set":
            redis.sadd(key, *value)
        case "zset":
            redis.zadd(key, {member: moved(score) for member, score in value.items()})
        case "stream":
            for entry_id, fields in value.items():
                redis.xadd(key, fields, id=entry_id)
        case _:
            raise ValueError(f"{key} has the unknown type {kind}")


def _compressed(value):
    return zlib.compress(json.dumps(value).encode())


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
