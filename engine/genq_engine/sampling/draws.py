"""Random numbers with no state, so batching, preemption and resuming cannot change a job's draws."""

from hashlib import blake2b


def uniform(seed: int, position: int, stage: str = "token") -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = blake2b(f"{seed} {position} {stage}".encode(), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
