"""Reads flat columns as runs of steps, a few megabytes at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from replaybank._formats.arrays import row_bytes, rows_equal, rows_of
from replaybank._formats.dataset import Ending, Run
from replaybank._formats.flat_ends import read_flags
from replaybank._nested import Fields, Nested, leaves, map_leaves

_BYTES_AT_ONCE = 8 << 20


class Rows:
    """`finals` marks the steps after which the observations have a row more, the final one."""

    def __init__(
        self, roles: Fields, extras: Fields, ending: np.ndarray, finals: np.ndarray
    ) -> None:
        self._roles, self._extras, self._ending, self._finals = roles, extras, ending, finals
        self._steps_with_finals = np.flatnonzero(finals)
        self._known = (ending == Ending.NONE) | finals | ("next_obs" in roles)
        if "next_known" in roles:
            self._known &= read_flags("next_known", roles["next_known"])
            ending[~self._known & (ending == Ending.NONE)] = Ending.TRUNCATED
        step_bytes = sum(map(row_bytes, leaves((roles, extras))))
        self._at_once = max(1, _BYTES_AT_ONCE // max(step_bytes, 1))

    def runs(self, spans: Iterable[tuple[int, int]]) -> Iterator[Run]:
        roles = self._roles
        for start, stop in self._pieces(spans):
            obs, next_obs = self._observations(start, stop)
            reward = roles["reward"][start:stop].reshape(-1) if "reward" in roles else None
            action, extras = rows_of((roles["action"], self._extras), slice(start, stop))
            known, ending = self._known[start:stop], self._ending[start:stop]
            yield Run(obs, action, reward, next_obs, known, ending, extras)

    def jumps(self) -> np.ndarray:
        """The steps whose stored next_obs is not the following row's obs, and the last one."""
        roles = self._roles
        jumps: np.ndarray = self._ending != Ending.NONE
        if "next_obs" in roles and _shapes(roles["next_obs"]) == _shapes(roles["obs"]):
            for start, stop in self._pieces([(0, len(jumps) - 1)]):
                obs = leaves(rows_of(roles["obs"], slice(start + 1, stop + 1)))
                next_obs = leaves(rows_of(roles["next_obs"], slice(start, stop)))
                after = zip(next_obs, obs, strict=True)
                jumps[start:stop] |= ~rows_equal(
                    tuple(np.ascontiguousarray(own, like.dtype) for own, like in after),
                    tuple(map(np.ascontiguousarray, obs)),
                )
        return jumps

    def _pieces(self, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        for first, last in spans:
            for start in range(first, last, self._at_once):
                yield start, min(start + self._at_once, last)

    def _observations(self, start: int, stop: int) -> tuple[Nested, Nested]:
        finals, count = self._finals[start:stop], stop - start
        first = start + int(np.searchsorted(self._steps_with_finals, start))
        own_rows = count + int(np.count_nonzero(finals[:-1]))
        places = np.arange(count) + np.cumsum(finals) - finals if own_rows > count else None
        needs_successor = "next_obs" not in self._roles and bool(self._known[stop - 1])
        rows = rows_of(self._roles["obs"], slice(first, first + own_rows + needs_successor))
        obs = map_leaves(lambda a: a[:count] if places is None else a[places], rows)
        if "next_obs" in self._roles:
            return obs, rows_of(self._roles["next_obs"], slice(start, stop))
        if not needs_successor:  # the last row stands in for its own unknown successor
            rows = map_leaves(lambda a: np.concatenate([a, a[-1:]]), rows)
        return obs, map_leaves(lambda a: a[1:] if places is None else a[places + 1], rows)


def _shapes(arrays: Nested) -> list[tuple[int, ...]]:
    return [array.shape for array in leaves(arrays)]
