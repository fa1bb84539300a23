"""Records the commands of a decode step once for each size, and from then on runs them with no Python in between."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import Batch
from genq_engine.kernels.cpu import launch
from genq_engine.kernels.cpu.tensors import Workspace, workspace

_MOST_TOKENS = 64  # Past this, Python is a hundredth of the step.
_INPUTS = "token_ids", "positions", "slots", "token_spans", "block_tables"


class _Recording(NamedTuple):
    inputs: list[np.ndarray]
    commands: bytes
    length: int
    logits: Tensor


class Replayer:
    """`forward` must do nothing but launch kernels, given a batch in which every token yields logits."""

    def __init__(self, forward: Callable[[Batch], Tensor]) -> None:
        self._forward = forward
        self._workspace = Workspace()
        self._recordings: dict[int, _Recording] = {}
        self._table_width = 0

    def __call__(self, batch: Batch) -> Tensor:
        tokens, width = len(batch.token_ids), batch.block_tables.shape[1]
        if tokens > _MOST_TOKENS or len(batch.logit_rows) < tokens or batch.embedded:
            return self._forward(batch)
        if width > self._table_width:
            self._table_width = 2 * width
            self._recordings.clear()
        if not (recording := self._recordings.get(tokens)):
            recording = self._recordings[tokens] = copy_context().run(self._record, batch)
        else:
            _fill(recording.inputs, batch)
            launch.run(recording.commands, recording.length, torch.get_num_threads())
        return recording.logits

    def _record(self, batch: Batch) -> _Recording:
        tokens = len(batch.token_ids)
        shapes = [(tokens, self._table_width)[: getattr(batch, name).dim()] for name in _INPUTS]
        _fill(inputs := [np.zeros(shape, dtype=np.int64) for shape in shapes], batch)
        commands: list[bytes] = []
        launch.recorded.set(commands)
        workspace.set(self._workspace)
        lasting: dict[str, Any] = dict(zip(_INPUTS, map(torch.from_numpy, inputs), strict=True))
        logits = self._forward(batch._replace(**lasting))
        return _Recording(inputs, b"".join(commands), len(commands), self._workspace.unheld(logits))


def _fill(inputs: list[np.ndarray], batch: Batch) -> None:
    for name, target in zip(_INPUTS, inputs, strict=True):
        source = getattr(batch, name).numpy()
        target[tuple(map(slice, source.shape))] = source
