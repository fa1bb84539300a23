"""A run of tokens and the KV blocks that hold it."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Sequence:
    """Always: shared_blocks * block size <= computed <= len(token_ids)."""

    token_ids: list[int]
    cache_scope: str | None = None
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # Leading tokens whose keys and values have been written.
    shared_blocks: int = 0  # Leading blocks that came from, or were offered to, the prefix cache.

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed
