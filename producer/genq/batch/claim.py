"""A hidden file beside the output. It keeps other runs out, and outlives a killed one to name its jobs."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from genq_protocol import GenqError


class Claim:
    """The file holds a random token for as long as Redis may hold jobs of this batch."""

    def __init__(self, output: Path, file: BinaryIO) -> None:
        self._output = output
        self._file = file

    @property
    def has_jobs(self) -> bool:
        return bool(self._token())

    def group(self) -> str:
        """The token tells equal paths on two machines apart, and the path two copies of one folder."""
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
def claim_output(output: Path) -> Iterator[Claim]:
    path = output.with_name(f".{output.name}.genq")
    with path.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # A run that just ended removes it.
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise GenqError(f"Another genq batch is writing {output}.")
        claim = Claim(output, file)
        try:
            yield claim
        finally:
            if not claim.has_jobs:
                path.unlink(missing_ok=True)
