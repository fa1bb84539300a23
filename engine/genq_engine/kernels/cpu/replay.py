"""Records the commands of a decode step once for each size, and from then on runs them with no Python in between."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import INPUTS, Batch
from genq_engine.kernels.cpu import launch
from genq_engine.kernels.cpu.tensors import Workspace, workspace
from genq_engine.kernels.inputs import Padding

_MAX_TOKENS = 64  # In a larger step, Python takes less than a hundredth of the time.


class _Recording(NamedTuple):
    buffers: dict[str, np.ndarray]  # The commands read the step's inputs from here.
    commands: bytes
    command_count: int
    logits: Tensor


class Replayer:
    """When every token of a batch needs logits, `forward` must only launch kernels: nothing else is recorded."""

    def __init__(self, forward: Callable[[Batch], Tensor]) -> None:
        self._forward = forward
        self._workspace = Workspace()
        self._recordings: dict[int, _Recording] = {}  # By number of tokens.
        self._table_width = 0

    def __call__(self, batch: Batch) -> Tensor:
        tokens = len(batch.token_ids)
        if tokens > _MAX_TOKENS or len(batch.logit_rows) < tokens or batch.embedded:
            return self._forward(batch)
        table_width = batch.block_tables.shape[1]
        if table_width > self._table_width:
            self._table_width = 2 * table_width
            self._recordings.clear()
        recording = self._recordings.get(tokens)
        if recording:
            _fill(recording.buffers, batch)
            launch.run(recording.commands, recording.command_count, torch.get_num_threads())
        else:
            # The copied context confines the variables that `_record` sets to that one call.
            recording = self._recordings[tokens] = copy_context().run(self._record, batch)
        return recording.logits

    def _record(self, batch: Batch) -> _Recording:
        """Run the step from buffers that never move, and keep the commands that it launches."""
        buffers = {
            name: np.zeros(declared.per.largest_shape(len(batch.token_ids), self._table_width), declared.dtype)
            for name, declared in INPUTS.items()
        }
        _fill(buffers, batch)
        commands: list[bytes] = []
        launch.recorded.set(commands)
        workspace.set(self._workspace)
        inputs: dict[str, Any] = {name: torch.from_numpy(buffer) for name, buffer in buffers.items()}
        logits = self._forward(Batch(**inputs))
        return _Recording(buffers, b"".join(commands), len(commands), self._workspace.weak_view(logits))


def _fill(buffers: dict[str, np.ndarray], batch: Batch) -> None:
    for name, declared in INPUTS.items():
        buffer = buffers[name]
        values = getattr(batch, name).numpy()
        if values.shape == buffer.shape:
            buffer[:] = values
            continue
        if declared.padding is not Padding.NEVER_READ:
            buffer.fill(declared.padding_value(len(batch.token_ids), len(batch.block_tables)))
        buffer[tuple(map(slice, values.shape))] = values
