"""Records the commands of a step once, and from then on runs steps of any size with no Python between the commands."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import INPUTS, Batch
from genq_engine.kernels.cpu import launch
from genq_engine.kernels.cpu.tensors import Workspace, workspace
from genq_engine.kernels.inputs import Per

# A larger step runs from Python, so that its memory is freed afterwards. These two must differ, because the number of
# rows in a recorded command is what shows whether it works on the tokens or on the logit rows.
_MAX_TOKENS = 512
_MAX_LOGIT_ROWS = 128


class Replayer:
    """`forward` must only launch row kernels, unless the batch has images. Nothing else is recorded."""

    def __init__(self, forward: Callable[[Batch], Tensor]) -> None:
        self._forward = forward
        self._recording: _Recording | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if len(batch.token_ids) > _MAX_TOKENS or len(batch.logit_rows) > _MAX_LOGIT_ROWS or batch.embedded:
            return self._forward(batch)
        table_width = batch.block_tables.shape[1]
        if not self._recording or table_width > self._recording.table_width:
            # The copied context confines the variables that recording sets to that one call.
            self._recording = copy_context().run(_Recording, self._forward, 4 * table_width)
        return self._recording.run(batch)


class _Recording:
    """The commands for the largest step, over buffers that never move. A smaller step uses their first rows."""

    def __init__(self, forward: Callable[[Batch], Tensor], table_width: int) -> None:
        self.table_width = table_width
        self._inputs = {
            name: np.zeros(_largest_shape(declared.per, table_width), declared.dtype)
            for name, declared in INPUTS.items()
        }
        self._workspace = Workspace()
        commands: list[launch.Command] = []
        workspace.set(self._workspace)
        launch.recorded.set(commands)
        tensors: dict[str, Any] = {name: torch.from_numpy(buffer) for name, buffer in self._inputs.items()}
        self._logits = forward(Batch(**tensors))

        self._command_count = len(commands)
        self._packed = bytearray(b"".join(command.packed for command in commands))
        self._places_of_sizes = _places_of_sizes(commands)
        self._sized_for = (0, 0, 0)

    def run(self, batch: Batch) -> Tensor:
        for name, buffer in self._inputs.items():
            values = getattr(batch, name).numpy()
            buffer[tuple(map(slice, values.shape))] = values
        tokens, logit_rows, threads = len(batch.token_ids), len(batch.logit_rows), torch.get_num_threads()
        if self._sized_for != (tokens, logit_rows, threads):
            self._sized_for = tokens, logit_rows, threads
            self._resize({_MAX_TOKENS: tokens, _MAX_LOGIT_ROWS: logit_rows})
        launch.run(self._packed, self._command_count, threads)
        return self._logits[:logit_rows]

    def _resize(self, rows_now: dict[int, int]) -> None:
        words = np.frombuffer(self._packed, dtype=np.int64)
        for (split, recorded_rows), places in self._places_of_sizes.items():
            words[places] = split(rows_now[recorded_rows])


def _largest_shape(per: Per, table_width: int) -> tuple[int, ...]:
    return per.largest_shape(_MAX_LOGIT_ROWS if per is Per.LOGIT_ROW else _MAX_TOKENS, table_width)


def _places_of_sizes(commands: list[launch.Command]) -> dict[tuple[launch.Split, int], np.ndarray]:
    """The words that each split fills, with a row for each of its commands. All layers share a few splits."""
    places = defaultdict(list)
    start = 0
    for packed, split, rows in commands:
        first = start + launch.FIRST_SIZE_WORD
        places[split, rows].append(range(first, first + len(split(rows))))
        start += len(packed) // 8
    return {key: np.array(words) for key, words in places.items()}
