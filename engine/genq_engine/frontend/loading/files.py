"""The files of a checkpoint, in a folder or at one commit on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import hf_hub_download, list_repo_files
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from transformers.utils.hub import cached_file

from genq_protocol import ModelError


@dataclass(frozen=True)
class ModelFiles:
    name: str  # A folder, or a repository on the hub.
    revision: str | None  # None for a folder.

    @classmethod
    def locate(cls, name: str, revision: str | None = None) -> Self:
        """A branch is resolved to a commit, so that all files match even if the branch moves while they download."""
        if Path(name).is_dir():
            return cls(name, None)
        if Path(name).is_file():
            raise ModelError("it is a file. Give the folder that holds config.json and safetensors weights.")
        config_file = cached_file(name, "config.json", revision=revision)
        return cls(name, Path(config_file).parent.name if config_file else revision or "main")

    @property
    def is_folder(self) -> bool:
        return self.revision is None

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": False}

    def find(self, filename: str) -> Path | None:
        """For optional files. One that the hub will not provide counts as missing, so a cached model still loads."""
        try:
            found = cached_file(self.name, filename, **self.options, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            if isinstance(error.__cause__, HfHubHTTPError):
                return None
            raise
        return Path(found) if found else None

    def fetch(self, filename: str) -> Path | None:
        """Like `find`, but it raises the hub's error unless the file is known to be missing."""
        if self.is_folder:
            return self.find(filename)
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None

    def names(self) -> list[str]:
        """What the checkpoint holds, for error messages. It is empty if the hub will not say."""
        if self.is_folder:
            folder = Path(self.name)
            paths = [*folder.glob("*"), *folder.glob("*/*"), *folder.glob("snapshots/*/*")]
            return sorted(path.relative_to(folder).as_posix() for path in paths)
        try:
            return sorted(list_repo_files(self.name, revision=self.revision))
        except Exception:  # Mirrors often serve files but no listings, and each fails in its own way.
            return []
