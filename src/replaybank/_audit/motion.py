"""Follows how observations move, to tell resets from ordinary steps. Images are left out."""

import math
from typing import NamedTuple

import numpy as np

from replaybank._formats.stretches import Stretch
from replaybank._nested import Nested, leaves

_MOST_DIMENSIONS, _LARGEST_LEAF = 64, 512
_BLOCK_STEPS, _MOST_KEPT = 50_000, 20_000
_FEWEST_STEPS = 30
_LEAP, _OVER_NEIGHBOURS = 2.5, 2.0


class Block(NamedTuple):
    """Consecutive steps as plain vectors."""

    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    last: np.ndarray


class Leaps(NamedTuple):
    """Steps inside episodes that are far larger than those around them."""

    rows: np.ndarray
    sizes: np.ndarray  # in usual steps
    landings: np.ndarray


class Motion:
    """After finish(): a sample of steps, the first episodes' edges, and the leaps."""

    def __init__(self) -> None:
        self.sample: Block | None = None
        self.firsts = self.lasts = np.empty((0, 0))
        self._pending: list[Block] = []
        self._pending_steps = self._judged = 0
        self._starts_episode = True
        self._usual: np.ndarray | None = None
        self._leaps: list[Leaps] = []

    def watch(self, stretch: Stretch) -> None:
        run = stretch.run
        vectors = map(_as_vectors, (run.obs, run.next_obs, run.action))
        self._pending.append(Block._make((*vectors, stretch.last)))
        self._pending_steps += len(stretch.last)
        if self._pending_steps >= _BLOCK_STEPS:
            self.finish()

    def finish(self) -> None:
        if not self._pending:
            return
        block = Block._make(map(np.concatenate, zip(*self._pending, strict=True)))
        if self.sample is None:
            self.sample = Block._make(part[:_MOST_KEPT].copy() for part in block)
            self.firsts = self.lasts = block.obs[:0]
        self._keep_edges(block)
        self._find_leaps(block)
        self._judged += self._pending_steps
        self._pending, self._pending_steps = [], 0

    @property
    def can_see_leaps(self) -> bool:
        return self._usual is not None and bool(self._usual.any())

    @property
    def leaps(self) -> Leaps | None:
        if not self._leaps:
            return None
        return Leaps._make(map(np.concatenate, zip(*self._leaps, strict=True)))

    def _keep_edges(self, block: Block) -> None:
        starts = np.append(self._starts_episode, block.last[:-1])
        self._starts_episode = bool(block.last[-1])
        self.firsts = np.concatenate([self.firsts, block.obs[starts]])[:_MOST_KEPT]
        self.lasts = np.concatenate([self.lasts, block.obs[block.last]])[:_MOST_KEPT]

    def _find_leaps(self, block: Block) -> None:
        steps = np.nan_to_num(np.abs(block.next_obs - block.obs), posinf=0)
        steps[block.last] = 0
        inner = steps[~block.last]
        # A short last block is judged by the one before it.
        if len(inner) >= (_FEWEST_STEPS if self._usual is None else _BLOCK_STEPS // 2):
            fractional = (block.obs != np.rint(block.obs)).any(axis=0)
            self._usual = np.quantile(inner, 0.9, axis=0) * fractional
        if self._usual is None or not (moving := self._usual > 0).any():
            return
        # One dimension alone leaps when an angle wraps or a body bounces; a reset moves many.
        ratios = np.sort(steps[:, moving] / self._usual[moving], axis=1)
        sizes = ratios[:, -min(ratios.shape[1], max(2, ratios.shape[1] // 4))]
        around = np.maximum(np.append(0, sizes[:-1]), np.append(sizes[1:], 0))
        rows = np.flatnonzero((sizes > _LEAP) & (sizes > _OVER_NEIGHBOURS * around))
        if rows.size and sum(len(own.rows) for own in self._leaps) < _MOST_KEPT:
            self._leaps.append(Leaps(self._judged + rows, sizes[rows], block.next_obs[rows]))


def _as_vectors(values: Nested) -> np.ndarray:
    arrays = leaves(values)
    small = [array for array in arrays if 0 < math.prod(array.shape[1:]) <= _LARGEST_LEAF]
    parts = [array.real.reshape(len(array), -1)[:, :_MOST_DIMENSIONS] for array in small]
    empty = np.empty((len(arrays[0]), 0))
    return np.concatenate([empty, *parts], axis=1)[:, :_MOST_DIMENSIONS].astype(np.float32)
