"""Follows how observations move, to tell resets from ordinary steps. Images are left out."""

import math
from typing import NamedTuple

import numpy as np

from replaybank._formats.episode_ends import ResolvedChunk
from replaybank._nested import Nested, leaves

_MOST_DIMENSIONS, _LARGEST_LEAF = 64, 512
_BLOCK_STEPS, _MOST_KEPT = 50_000, 20_000
_FEWEST_STEPS, _FITTED_STEPS = 30, 5_000
_LEAP, _OVER_NEIGHBOURS = 2.5, 2.0


class Vectors(NamedTuple):
    """Consecutive steps as plain vectors."""

    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    last: np.ndarray


class Leaps(NamedTuple):
    """Steps inside episodes that are far more surprising than those around them."""

    rows: np.ndarray
    sizes: np.ndarray  # in usual surprises
    reaches: np.ndarray  # in standard deviations of the observations
    landings: np.ndarray


class _Usual(NamedTuple):
    """A model of an ordinary step."""

    fit: np.ndarray  # from an observation and an action to the change, linearly
    surprise: np.ndarray  # how far off that often is; 0 for dimensions that are not continuous
    spread: np.ndarray


class Motion:
    """Gathers a sample of steps, the first episodes' edges, and the leaps, ready after finish."""

    def __init__(self) -> None:
        self.sample: Vectors | None = None
        self.firsts = self.lasts = np.empty((0, 0))
        self._pending: list[Vectors] = []
        self._pending_steps = self._judged = 0
        self._starts_episode = True
        self._usual: _Usual | None = None
        self._leaps: list[Leaps] = []

    def watch(self, chunk: ResolvedChunk) -> None:
        vectors = map(_as_vectors, (chunk.obs, chunk.next_obs, chunk.action))
        self._pending.append(Vectors._make((*vectors, chunk.last)))
        self._pending_steps += len(chunk)
        if self._pending_steps >= _BLOCK_STEPS:
            self.finish()

    def finish(self) -> None:
        if not self._pending:
            return
        block = Vectors._make(map(np.concatenate, zip(*self._pending, strict=True)))
        if self.sample is None:
            self.sample = Vectors._make(part[:_MOST_KEPT].copy() for part in block)
            self.firsts = self.lasts = block.obs[:0]
        self._keep_edges(block)
        self._find_leaps(block)
        self._judged += self._pending_steps
        self._pending, self._pending_steps = [], 0

    @property
    def can_see_leaps(self) -> bool:
        return self._usual is not None and bool(self._usual.surprise.any())

    @property
    def leaps(self) -> Leaps | None:
        if not self._leaps:
            return None
        return Leaps._make(map(np.concatenate, zip(*self._leaps, strict=True)))

    def _keep_edges(self, block: Vectors) -> None:
        starts = np.append(self._starts_episode, block.last[:-1])
        self._starts_episode = bool(block.last[-1])
        self.firsts = np.concatenate([self.firsts, block.obs[starts]])[:_MOST_KEPT]
        self.lasts = np.concatenate([self.lasts, block.obs[block.last]])[:_MOST_KEPT]

    def _find_leaps(self, block: Vectors) -> None:
        obs, next_obs, action = (np.nan_to_num(part, posinf=0, neginf=0) for part in block[:3])
        inputs = np.hstack([obs, action, np.ones((len(obs), 1), np.float32)])
        change = np.nan_to_num(next_obs - obs, posinf=0, neginf=0)
        inner = np.flatnonzero(~block.last & np.isfinite(block.obs + block.next_obs).all(axis=1))
        # A short last block is judged by the one before it.
        if len(inner) >= (_FEWEST_STEPS if self._usual is None else _BLOCK_STEPS // 2):
            self._usual = _usual_steps(inputs, change, inner[:: -(-len(inner) // _FITTED_STEPS)])
        if self._usual is None or not (moving := self._usual.surprise > 0).any():
            return
        surprise = np.abs(change - inputs @ self._usual.fit) / self._usual.surprise
        sizes = np.zeros(len(obs))
        sizes[inner] = _in_several_dimensions(surprise[inner][:, moving])
        around = np.maximum(np.append(0, sizes[:-1]), np.append(sizes[1:], 0))
        rows = np.flatnonzero((sizes > _LEAP) & (sizes > _OVER_NEIGHBOURS * around))
        if rows.size and sum(len(leaps.rows) for leaps in self._leaps) < _MOST_KEPT:
            reaches = _in_several_dimensions((np.abs(change[rows]) / self._usual.spread)[:, moving])
            self._leaps.append(Leaps(self._judged + rows, sizes[rows], reaches, next_obs[rows]))


def _usual_steps(inputs: np.ndarray, change: np.ndarray, rows: np.ndarray) -> _Usual:
    inputs, change = inputs[rows].astype(np.float64), change[rows]
    obs = inputs[:, : change.shape[1]]
    step = np.quantile(np.abs(change), 0.9, axis=0)
    continuous = (obs != np.rint(obs)).any(axis=0) & (step > 0)
    calm = (np.abs(change) <= 2 * step)[:, continuous].all(axis=1)
    fit = np.zeros((inputs.shape[1], change.shape[1]))
    if calm.sum() >= 10 * inputs.shape[1]:
        fit = np.linalg.lstsq(inputs[calm], change[calm], rcond=1e-6)[0]
    surprise = np.maximum(np.quantile(np.abs(change - inputs @ fit), 0.9, axis=0), step / 4)
    return _Usual(fit.astype(np.float32), surprise * continuous, obs.std(axis=0))


def _in_several_dimensions(sizes: np.ndarray) -> np.ndarray:
    """The size that several dimensions reach, as at a reset; an angle's wrap moves only one."""
    width = sizes.shape[1]
    return np.sort(sizes, axis=1)[:, -min(width, max(2, width // 4))]


def _as_vectors(values: Nested) -> np.ndarray:
    arrays = leaves(values)
    small = [array for array in arrays if 0 < math.prod(array.shape[1:]) <= _LARGEST_LEAF]
    if sum(math.prod(array.shape[1:]) for array in small) > _MOST_DIMENSIONS:
        small.sort(key=lambda array: array.size)  # so that an embedding does not crowd out a pose
    parts = [array.real.reshape(len(array), -1)[:, :_MOST_DIMENSIONS] for array in small]
    empty = np.empty((len(arrays[0]), 0))
    return np.concatenate([empty, *parts], axis=1)[:, :_MOST_DIMENSIONS].astype(np.float32)
