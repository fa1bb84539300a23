"""A hidden lock file beside the output. If a run is killed, the file stays and lets the next run find its jobs."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from genq_protocol import GenqError


class OutputLock:
    """The file holds a random token for as long as Redis may hold jobs of this batch."""

    def __init__(self, output: Path, file: BinaryIO) -> None:
        self._output = output
        self._file = file

    @property
    def has_jobs(self) -> bool:
        return bool(self._token())

    def group(self) -> str:
        """The group of this batch's jobs, which is a hash of the token and the output's path.

        The token differs between two machines that use the same path. The path differs between two copies of a folder.
        """
        if not self.has_jobs:
            self._file.write(secrets.token_hex(16).encode())
            os.fsync(self._file.fileno())
        return f"batch-{hashlib.sha256(self._token() + bytes(self._output)).hexdigest()[:16]}"

    def forget_jobs(self) -> None:
        self._file.truncate(0)

    def _token(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


@contextmanager
def lock_output(output: Path) -> Iterator[OutputLock]:
    path = output.with_name(f".{output.name}.genq")
    with path.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # A run that just ended removes it.
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise GenqError(f"Another genq batch is writing {output}.")
        lock = OutputLock(output, file)
        try:
            yield lock
        finally:
            if not lock.has_jobs:
                path.unlink(missing_ok=True)
