"""How long a job this engine can hold. Another engine may hold a longer one."""

import math

from genq_engine.core.block_pool import BlockPool
from genq_engine.interface import Size, TooLong


class Capacity:
    def __init__(self, max_context: int, pool: BlockPool) -> None:
        self._pool = pool
        self.size = Size(max_context, pool.size * pool.block_size)

    def needs(self, prompt_lengths: list[int], written: int) -> Size:
        """The engine size that a job needs once it has written `written` tokens."""
        lengths = [length + written for length in prompt_lengths]
        # Each sequence takes whole blocks. The first needs no rounding up, since a cache's size is whole blocks too.
        other_blocks = sum(math.ceil(length / self._pool.block_size) for length in lengths[1:])
        return Size(max(lengths), lengths[0] + other_blocks * self._pool.block_size)

    def room_to_write(self, prompt_lengths: list[int], written: int, writes_more: bool) -> int:
        """The most tokens that the answer can have here. Raises `TooLong` if the job cannot go on."""
        in_context = self.size.context - max(prompt_lengths)
        in_cache = self._pool.room_after(prompt_lengths)
        room = min(in_context, in_cache)
        if room >= written + writes_more:
            return room
        holder, size = ("KV cache", self.size.cache) if in_cache < in_context else ("context", self.size.context)
        besides = f", its negative prompt {prompt_lengths[1]}" if len(prompt_lengths) > 1 else ""
        besides += f" and {written} already written" if written else ""
        raise TooLong(
            f"The prompt is too long: it has {prompt_lengths[0]} tokens{besides}, and the worker's {holder} holds "
            f"{size}, the answer included.",
            self.needs(prompt_lengths, written + writes_more),
        )
