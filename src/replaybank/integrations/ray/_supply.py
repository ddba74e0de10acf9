"""Rows drawn from all the shards as from one buffer, now or ahead of their use.

Every row picks its shard by mass, and the shard picks the step. So rows are independent and in no
order, and any run of them is a fair batch, whatever size it was asked for in.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np

from replaybank._casting import Ids
from replaybank._native import choose
from replaybank._nested import Fields, map_leaves
from replaybank._sampling.rng import Rng
from replaybank.integrations.ray._fleet import Call, Fleet
from replaybank.integrations.ray._joining import Joiner


@dataclass
class _Block:
    turn: int
    size: int
    shards: Ids
    calls: dict[int, Call]
    rows: Fields | None = None


class Supply:
    def __init__(self, fleet: Fleet, joiner: Joiner, prefetch: int, rng: Rng) -> None:
        self._fleet, self._joiner, self._prefetch = fleet, joiner, prefetch
        self._rng = rng
        self.start_over()

    def start_over(self) -> None:
        self._turn = 0
        self._blocks: deque[_Block] = deque()
        self._drew = False

    def begin_turn(self) -> float:
        """Call it once for each batch, even one that takes no rows. It gives the total mass."""
        self._turn += 1
        while self._blocks and self._turn - self._blocks[0].turn > self._prefetch:
            self._blocks.popleft()
        drew, self._drew = self._drew, False
        # Draws bring reports. Without them, a small mass in a Mix would never be seen to grow.
        if not (self._prefetch and drew and any(self._fleet.masses())):
            self._fleet.refresh()
        return sum(self._fleet.masses())

    def take(self, count: int) -> Fields | None:
        """None if the shards turn out to have nothing."""
        pieces, missing = [], count
        while missing:
            if not self._blocks and not self._order(missing):
                return None
            if piece := self._next_rows(missing):
                pieces.append(piece)
                missing -= len(piece["id"])
        while sum(block.size for block in self._blocks) < self._prefetch * count:
            if not self._order(count):
                break
        self._drew = True
        return self._joiner.end_to_end(pieces)

    def _order(self, count: int) -> bool:
        masses = self._fleet.masses()
        if not any(masses):
            return False
        shards, counts = choose(self._rng.random, masses, count)
        seed = self._rng.random.state
        calls = self._fleet.send({n: ("_draw", own, seed) for n, own in enumerate(counts) if own})
        self._blocks.append(_Block(self._turn, count, shards, calls))
        return True

    def _next_rows(self, most: int) -> Fields | None:
        block = self._blocks.popleft()
        if block.rows is None:
            parts = self._fleet.collect(block.calls)
            if not parts:
                return None
            block.rows = self._joiner.of_shards(parts, block.calls, block.shards)
        rows, size = block.rows, len(block.rows["id"])
        if size <= most:
            return rows
        block.rows, block.size = map_leaves(lambda leaf: leaf[most:], rows), size - most
        self._blocks.appendleft(block)
        taken: Fields = map_leaves(lambda leaf: np.array(leaf[:most]), rows)
        return taken
