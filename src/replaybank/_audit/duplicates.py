"""Finds episodes whose observations and actions repeat an earlier one's exactly."""

import hashlib
from typing import Any

import numpy as np

from replaybank._formats.stretches import Stretch
from replaybank._nested import leaves


class Duplicates:
    def __init__(self) -> None:
        self.originals: dict[int, int] = {}  # from each copy's number
        self._seen: dict[bytes, int] = {}
        self._episodes = 0
        self._open: list[Any] = []  # a hash a leaf, so that where a run stops does not matter

    def watch(self, stretch: Stretch) -> None:
        arrays = leaves((stretch.run.obs, stretch.run.action))
        start = 0
        stops = (np.flatnonzero(stretch.last) + 1).tolist()
        for stop, length in zip(stops, stretch.lengths.tolist(), strict=True):
            if length > 1:  # single steps repeat by chance, and shuffled data has millions
                self._include(arrays, start, stop)
                self._close()
            self._episodes += 1
            start = stop
        if start < len(stretch.last):
            self._include(arrays, start, len(stretch.last))

    def _include(self, arrays: list[np.ndarray], start: int, stop: int) -> None:
        self._open = self._open or [hashlib.sha256() for _ in arrays]
        for digest, array in zip(self._open, arrays, strict=True):
            digest.update(array[start:stop].tobytes())

    def _close(self) -> None:
        key = hashlib.sha256(b"".join(digest.digest() for digest in self._open)).digest()[:16]
        self._open = []
        if (original := self._seen.setdefault(key, self._episodes)) != self._episodes:
            self.originals[self._episodes] = original
