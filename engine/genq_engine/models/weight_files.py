"""Finds a checkpoint's safetensors files, checks that they can be read, and opens them."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from genq_engine.frontend.loading.config import explain_other_format
from genq_engine.frontend.loading.files import ModelFiles
from genq_protocol import ModelError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS_AT_ONCE = 8


def find_weights(files: ModelFiles, config: Any) -> list[Path]:
    """Returns the paths of the weight files, and downloads them if need be."""
    named = getattr(config, "transformers_weights", None)
    candidates = [named] if named else [_WEIGHTS, _INDEX]
    # `find` hides the hub's errors. If it finds nothing, `fetch` tries again and raises them.
    found = (path for search in (files.find, files.fetch) for name in candidates if (path := search(name)))
    first = next(found, None)
    if not first:
        other_format = explain_other_format(files.names())
        raise ModelError(other_format or f"it has no {candidates[0]}, and genq reads only safetensors.")
    paths = _find_shards(files, first) if first.suffix == ".json" else [first]
    for path in paths:
        _check_readable(path)
    return paths


@contextmanager
def open_weights(paths: list[Path], memory_mapped: bool) -> Iterator[dict[str, Any]]:
    """The tensors by name, as safetensors' slices, which are read only when they are indexed.

    A mapped tensor keeps its whole file mapped, and changes if the file does. Any other has memory of its own.
    """
    with ExitStack() as open_files:
        weights: dict[str, Any] = {}
        for path in paths:
            file = open_files.enter_context(safe_open(path, "pt", backend="mmap" if memory_mapped else "pread"))
            names = file.keys()
            weights |= {name: file.get_slice(name) for name in names}
        yield weights


def _find_shards(files: ModelFiles, index: Path) -> list[Path]:
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as downloads:
        paths = list(downloads.map(files.fetch, names))
    if None in paths:
        raise ModelError(f"it lacks {names[paths.index(None)]}, which its index lists. Download it again.")
    return [path for path in paths if path]


def _check_readable(path: Path) -> None:
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise ModelError(
            f"its {path.name} is cut short, damaged, or only a Git LFS pointer ({error}). Download it again."
        ) from None
