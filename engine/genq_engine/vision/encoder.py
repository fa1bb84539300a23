"""Encodes each image once, and puts its tokens in the prompt."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from genq_engine.core.sequence import ImageSpan
from genq_engine.kernels.batch import Embedded
from genq_engine.vision.files import read_image
from genq_engine.vision.tower import Layout, Tower
from genq_protocol import JobFailed

_CACHE_BYTES = 256 * 2**20
_LAYOUTS_KEPT = 4  # A layout's pixels take tens of megabytes, so further layouts are made again when needed.


class EncodedImage(NamedTuple):
    token_ids: list[int]
    offsets: Tensor  # The positions in `token_ids` that take a row of `embeddings`.
    embeddings: Tensor

    def within(self, first: int, count: int) -> Embedded:
        """The embeddings for `count` tokens from offset `first`, which is negative if they start before the image."""
        start, end = torch.searchsorted(self.offsets, torch.tensor([first, first + count])).tolist()
        return Embedded(self.offsets[start:end] - first, self.embeddings[start:end])


class PlacedImages(NamedTuple):
    token_ids: list[int]
    spans: tuple[ImageSpan, ...]
    encode: Callable[[Callable[[], bool]], dict[bytes, EncodedImage]]  # Takes `abandoned`. Returns images by digest.


class ImageEncoder:
    """Any thread may call it. Images are encoded one at a time, beside the engine's steps."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._cache = LRUCache[bytes, EncodedImage](_CACHE_BYTES, lambda image: image.embeddings.nbytes)
        self._cache_lock, self._tower_lock = threading.Lock(), threading.Lock()

    def place(self, prompt: list[int], files: Sequence[bytes], cache_scope: str | None) -> PlacedImages:
        """Expand each placeholder. Encoding is left for later, so that the prompt's length can be checked first."""
        places = [place for place, token_id in enumerate(prompt) if token_id == self.tower.placeholder_id]
        if len(places) != len(files):
            raise JobFailed(
                "invalid_image",
                f"The chat's text has places for {len(places)} images, and it was given {len(files)}. "
                "Put images in user messages.",
            )
        # Scopes share no cached images. Otherwise a quick answer would reveal that another user had sent the image.
        scope = hashlib.sha256(repr(cache_scope).encode()).digest()
        digests = [hashlib.sha256(scope + data).digest() for data in files]
        layouts: dict[bytes, Layout] = {}
        token_ids: list[int] = []
        spans: list[ImageSpan] = []
        text_start = 0
        for number, (place, digest, data) in enumerate(zip(places, digests, files, strict=True), start=1):
            known = self._cached(digest) or layouts.get(digest) or self.tower.lay_out(read_image(data, number))
            if isinstance(known, Layout) and len(layouts) < _LAYOUTS_KEPT:
                layouts[digest] = known
            token_ids += prompt[text_start:place]
            text_start = place + 1
            spans.append(ImageSpan(len(token_ids), len(token_ids) + len(known.token_ids), digest))
            token_ids += known.token_ids

        def encode(abandoned: Callable[[], bool]) -> dict[bytes, EncodedImage]:
            by_digest = dict(zip(digests, files, strict=True)).items()
            return {key: self._cached(key) or self._encode(key, data, layouts, abandoned) for key, data in by_digest}

        return PlacedImages(token_ids + prompt[text_start:], tuple(spans), encode)

    def _cached(self, digest: bytes) -> EncodedImage | None:
        with self._cache_lock:
            return self._cache.get(digest)

    @contextmanager
    def _lock_tower(self, abandoned: Callable[[], bool]) -> Iterator[None]:
        while not self._tower_lock.acquire(timeout=0.1):
            _check_wanted(abandoned)
        try:
            yield
        finally:
            self._tower_lock.release()

    @torch.inference_mode()
    def _encode(
        self, digest: bytes, data: bytes, layouts: dict[bytes, Layout], abandoned: Callable[[], bool]
    ) -> EncodedImage:
        with self._lock_tower(abandoned):
            if image := self._cached(digest):  # Another job encoded it while this one waited.
                return image
            layout = layouts.pop(digest, None) or self.tower.lay_out(read_image(data, 1))
            parts = []
            for part in self.tower.encode(layout):
                _check_wanted(abandoned)
                parts.append(part)
            offsets = (torch.tensor(layout.token_ids) == self.tower.placeholder_id).nonzero()[:, 0]
            image = EncodedImage(layout.token_ids, offsets, torch.cat(parts))
            if len(image.embeddings) != len(offsets):
                raise JobFailed("invalid_image", "The model gave an image too few embeddings for its tokens.")
            with self._cache_lock:
                self._cache[digest] = image
            return image


def _check_wanted(abandoned: Callable[[], bool]) -> None:
    if abandoned():
        raise JobFailed("internal_error", "The job was given up while its images were being encoded.")
