"""Draws rows from all the shards as from one buffer, on demand or ahead of their use.

Every row picks its shard by mass, and the shard picks the step. So rows are independent and in no
order, and any run of them is a fair batch, whatever size it was requested in.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from replaybank._native import choose
from replaybank._nested import Fields, map_leaves
from replaybank._sampling.rng import Rng
from replaybank.integrations.ray._messages import merge_rows
from replaybank.integrations.ray._relay import Call
from replaybank.integrations.ray._shard_client import ShardClient


@dataclass
class _Draw:
    """Rows that were requested together, and have not all been used."""

    batch: int  # the number of the batch during which they were requested
    size: int
    call: Call
    rows: Fields | None = None


class PrefetchQueue:
    """Keeps `depth` batches of rows requested, and drops any that are more batches old."""

    def __init__(self, client: ShardClient, depth: int, rng: Rng) -> None:
        self._client, self._depth, self._rng = client, depth, rng
        self.clear()

    def clear(self) -> None:
        self._draws: deque[_Draw] = deque()
        self._batch, self._drew = 0, False

    def begin_batch(self) -> float:
        """Count a batch, even one that will take no rows, and return the total mass."""
        self._batch += 1
        while self._draws and self._batch - self._draws[0].batch > self._depth:
            self._draws.popleft()
        drew, self._drew = self._drew, False
        # Draws bring figures. Without them, a small mass in a Mix would never be seen to grow.
        if not (self._depth and drew and any(self._client.masses())):
            self._client.refresh()
        return sum(self._client.masses())

    def take(self, count: int, ragged: bool) -> Fields | None:
        """The next rows, or None if the shards turn out to have none."""
        parts, missing = [], count
        while missing:
            if not self._draws and not self._request(missing, ragged):
                return None
            if part := self._next_rows(missing):
                parts.append(part)
                missing -= len(part["id"])
        while sum(draw.size for draw in self._draws) < self._depth * count:
            if not self._request(count, ragged):
                break
        self._drew, rows = True, parts[0]
        if len(parts) > 1:
            order = np.repeat(np.arange(len(parts)), [len(part["id"]) for part in parts])
            rows = merge_rows(dict(enumerate(parts)), order, ragged)
        return _trimmed(rows) if ragged else rows

    def _request(self, count: int, ragged: bool) -> bool:
        masses = self._client.masses()
        if not any(masses):
            return False
        shards = choose(self._rng.random, masses, count)[0]
        call = self._client.send({}, (shards.tobytes(), self._rng.random.state, ragged))
        self._draws.append(_Draw(self._batch, count, call))
        return True

    def _next_rows(self, limit: int) -> Fields | None:
        draw = self._draws.popleft()
        rows: Fields = draw.rows or self._client.collect(draw.call)
        if not rows:
            return None
        if (size := len(rows["id"])) <= limit:
            return rows
        draw.rows, draw.size = map_leaves(lambda leaf: leaf[limit:], rows), size - limit
        self._draws.appendleft(draw)
        taken: Fields = map_leaves(lambda leaf: np.array(leaf[:limit]), rows)
        return taken


def _trimmed(rows: Fields) -> Fields:
    """Whole episodes, padded only to the longest of these."""
    width, longest = rows["mask"].shape[1], int(rows["mask"].sum(axis=1).max())

    def trim(leaf: np.ndarray) -> np.ndarray:
        return leaf[:, :longest].copy() if leaf.shape[1:2] == (width,) else leaf

    return map_leaves(trim, rows) if longest < width else rows
