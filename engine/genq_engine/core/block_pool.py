"""Hands out KV blocks and remembers full ones, so that a later prompt can reuse them."""

from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterable

from genq_engine.core.sequence import ImageSpan, Sequence

# What comes before a block (the previous block, or the cache scope), the block's own tokens, and its images.
# Keys are compared whole, so two prefixes cannot be confused the way two hashes can.
PrefixKey = tuple[int | str | None, tuple[int, ...], tuple[ImageSpan, ...]]
Prefixes = dict[Sequence, list[int]]  # The cached blocks that each of a job's sequences would start from.


class BlockPool:
    """Every block is in use, idle (unused but still cached) or empty.

    Whoever uses a cached block also uses all those before it, and releases the last one first. So a block
    is always evicted before its parent, and a key never names a parent that has been given new contents.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self.block_size = block_size
        self._users = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[PrefixKey, int] = {}
        self._key_of: dict[int, PrefixKey] = {}
        self._draft_slots = [0] * size  # How many of each block's first slots a draft model has written in its cache.

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks a sequence could start from."""
        prefix: list[int] = []
        for index in range(sequence.reusable // self.block_size):
            block = self._block_of.get(self.key(sequence, prefix, index))
            if block is None:
                break
            prefix.append(block)
        return prefix

    def key(self, sequence: Sequence, blocks: list[int], index: int) -> PrefixKey:
        """The cache key of a sequence's block number `index`, given the blocks before it."""
        start, end = index * self.block_size, (index + 1) * self.block_size
        parent = blocks[index - 1] if index else sequence.cache_scope
        return parent, tuple(sequence.token_ids[start:end]), sequence.images_within(start, end)

    def cost_to_start(self, prefixes: Prefixes) -> int:
        """How many free blocks `start` would take. A cached block that is already in use costs nothing."""
        return sum(
            self.blocks_for(sequence) - sum(1 for block in prefix if self._users[block])
            for sequence, prefix in prefixes.items()
        )

    def cost_to_grow(self, sequence: Sequence) -> int:
        return self.blocks_for(sequence) - len(sequence.blocks)

    def start(self, prefixes: Prefixes) -> None:
        """Give each sequence its cached prefix, and blocks for the rest of its tokens."""
        for sequence, prefix in prefixes.items():
            sequence.blocks = [self._use(block) for block in prefix]
            sequence.shared_blocks = len(prefix)
            sequence.computed = len(prefix) * self.block_size
        for sequence in prefixes:  # A second loop, or one sequence could evict another's prefix.
            self.grow(sequence)

    def grow(self, sequence: Sequence) -> None:
        for _ in range(self.cost_to_grow(sequence)):
            self._add_block(sequence)

    def make_room(self, sequence: Sequence, wanted: int, spare_blocks: int) -> int:
        """Reserve up to `wanted` slots after a sequence's last token, leaving `spare_blocks` free. Returns how many."""
        while (room := len(sequence.blocks) * self.block_size - len(sequence.token_ids)) < wanted:
            if self.free <= spare_blocks:
                return room
            self._add_block(sequence)
        return wanted

    def mark_written(self, sequence: Sequence, tokens: int) -> None:
        """Note that a forward pass wrote the next `tokens` tokens. Only now may others reuse them."""
        sequence.computed += tokens
        for index in range(sequence.shared_blocks, sequence.computed // self.block_size):
            own = sequence.blocks[index]
            key = self.key(sequence, sequence.blocks, index)
            cached = self._block_of.setdefault(key, own)
            self._key_of[cached] = key
            if cached != own:  # Another sequence wrote the same block first, so they share that one.
                sequence.blocks[index] = self._use(cached)
                self._drop(own)
            sequence.shared_blocks += 1

    def draft_written(self, blocks: list[int]) -> int:
        """How many leading tokens of the sequence that holds these blocks are in the draft model's cache."""
        for index, block in enumerate(blocks):
            if self._draft_slots[block] < self.block_size:
                return index * self.block_size + self._draft_slots[block]
        return len(blocks) * self.block_size

    def mark_draft_written(self, blocks: list[int], start: int, end: int) -> None:
        """Note that the draft model's cache has a sequence's tokens from `start` to `end`, and all before them."""
        for index in range(start // self.block_size, -(-end // self.block_size)):
            slots = min(end - index * self.block_size, self.block_size)
            self._draft_slots[blocks[index]] = max(self._draft_slots[blocks[index]], slots)

    def forget_draft_written(self, blocks: list[int]) -> None:
        for block in blocks:
            self._draft_slots[block] = 0

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):
            self._drop(block)
        sequence.blocks = []
        sequence.computed = sequence.shared_blocks = 0

    def forget_idle(self) -> None:
        """Empty every cached block that nobody is using."""
        while self._idle:
            self._evict_oldest()

    def audit(self, sequences: Iterable[Sequence]) -> None:
        """Raise if the pool's records disagree with each other or with `sequences`, which are all that hold blocks."""
        held = Counter(block for sequence in sequences for block in sequence.blocks)
        parents = {parent for parent, *_ in self._block_of if isinstance(parent, int)}
        checks = {
            "use counts": self._users == [held[block] for block in range(self.size)],
            "one state per block": sorted([*held, *self._idle, *self._empty]) == list(range(self.size)),
            "cache index": self._key_of == {block: key for key, block in self._block_of.items()},
            "idle blocks are cached": self._idle.keys() <= self._key_of.keys(),
            "empty blocks are not cached": self._key_of.keys().isdisjoint(self._empty),
            "parents outlive children": parents <= self._key_of.keys(),
            "only full blocks are shared": all(held[b] == 1 or b in self._key_of for b in held),
        }
        if broken := [name for name, holds in checks.items() if not holds]:
            raise RuntimeError(f"The block pool is inconsistent: {', '.join(broken)}")

    def blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.token_ids) // self.block_size)

    def room_after(self, lengths: list[int]) -> int:
        """How many tokens can be added to each of several sequences, with the whole pool to themselves."""

        def blocks_after(added: int) -> int:
            return sum(-(-(length + added) // self.block_size) for length in lengths)

        return bisect_right(range(self.size * self.block_size + 1), self.size, key=blocks_after) - 1

    def _add_block(self, sequence: Sequence) -> None:
        if not self._empty:
            self._evict_oldest()
        block = self._empty.pop()
        self._draft_slots[block] = 0
        sequence.blocks.append(self._use(block))

    def _evict_oldest(self) -> None:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        self._empty.append(block)

    def _use(self, block: int) -> int:
        self._users[block] += 1
        self._idle.pop(block, None)
        return block

    def _drop(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        if block in self._key_of:
            self._idle[block] = None
        else:
            self._empty.append(block)
