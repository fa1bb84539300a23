"""A run of tokens and the KV blocks that hold it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class ImageSpan(NamedTuple):
    """The tokens that stand for an image. Their ids are the same for any image of its shape."""

    start: int
    end: int
    digest: bytes


@dataclass(eq=False, slots=True)
class Sequence:
    """Always: shared_blocks * block size <= computed <= len(token_ids)."""

    token_ids: list[int]
    cache_scope: str | None = None
    images: tuple[ImageSpan, ...] = ()
    unscored: range = range(0)  # Positions whose logits are still wanted, to score the token after each.
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # Leading tokens whose keys and values have been written.
    shared_blocks: int = 0  # Leading blocks that came from, or were offered to, the prefix cache.

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the prefix cache. A token whose logits are needed cannot."""
        return self.unscored.start if self.unscored else len(self.token_ids) - 1

    def scored_by(self, length: int) -> list[int]:
        """The prompt tokens that get log-probabilities when the next `length` tokens are computed."""
        if not self.unscored:
            return []
        first = max(self.unscored.start, self.computed)
        end = min(self.unscored.stop, self.computed + length)
        return self.token_ids[first + 1 : end + 1]

    def images_within(self, start: int, end: int) -> tuple[ImageSpan, ...]:
        return self.images and tuple(image for image in self.images if image.start < end and start < image.end)
