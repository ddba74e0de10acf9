"""What values each field takes."""

import numpy as np

from replaybank._formats.stretches import Stretch
from replaybank._nested import named_leaves


class Range:
    """Of one leaf, element by element, leaving out what is not finite."""

    def __init__(self, rows: np.ndarray) -> None:
        self.shape, self.dtype = rows.shape[1:], rows.dtype
        self.lows, self.highs = np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        self.whole_numbers = True
        self.not_finite = 0
        self.first_not_finite: int | None = None
        self.spoilt_episodes: set[int] = set()
        self._sum, self._count = 0.0, 0

    @property
    def low(self) -> float:
        return float(self.lows.min()) if self._count else np.nan

    @property
    def high(self) -> float:
        return float(self.highs.max()) if self._count else np.nan

    @property
    def mean(self) -> float:
        return self._sum / self._count if self._count else np.nan

    def include(self, values: np.ndarray, rows: np.ndarray, episodes: np.ndarray) -> None:
        """`rows` and `episodes` say where each of `values` comes from."""
        if values.size == 0:
            return
        count, for_lows, for_highs, for_sum = values.size, values.real, values.real, values.real
        if values.dtype.kind in "fc" and (bad := self.find_bad(values, rows, episodes)).any():
            count -= int(bad.sum())
            for_lows, for_highs, for_sum = (
                np.where(bad, stand_in, values.real) for stand_in in (np.inf, -np.inf, 0)
            )
        if values.dtype.kind in "fc" and self.whole_numbers:
            self.whole_numbers = bool((for_sum == np.rint(for_sum)).all())
        self.lows = np.minimum(self.lows, for_lows.min(axis=0))
        self.highs = np.maximum(self.highs, for_highs.max(axis=0))
        self._sum += float(for_sum.sum(dtype=np.float64))
        self._count += count

    def find_bad(self, values: np.ndarray, rows: np.ndarray, episodes: np.ndarray) -> np.ndarray:
        """Notes where values are not finite, and returns a mask of them."""
        bad: np.ndarray = ~np.isfinite(values)
        if bad.any():
            spoilt = bad.reshape(len(bad), -1).any(axis=1)
            self.not_finite += int(bad.sum())
            self.spoilt_episodes.update(episodes[spoilt].tolist())
            first, earlier = int(rows[spoilt][0]), self.first_not_finite
            self.first_not_finite = first if earlier is None else min(first, earlier)
        return bad


class Ranges:
    def __init__(self) -> None:
        self.fields: dict[str, Range] = {}  # by dotted name
        self.finals: dict[str, Range] = {}  # of the observations that no step starts from
        self._episodes = 0

    def watch(self, stretch: Stretch) -> None:
        run, last = stretch.run, stretch.last
        rows = stretch.first_row + np.arange(len(last))
        episodes = self._episodes + np.cumsum(last) - last
        self._episodes += len(stretch.lengths)
        reward = {} if run.reward is None else {"reward": run.reward.astype(np.float32)}
        fields = {"obs": run.obs, "action": run.action, **reward, **run.extras}
        for name, values in named_leaves(fields):
            _range(self.fields, name, values).include(values, rows, episodes)
        final = last & run.next_known
        for name, values in named_leaves(run.next_obs, "next_obs"):
            _range(self.finals, name, values).find_bad(values[final], rows[final], episodes[final])


def role_of(name: str) -> str:
    return name.partition(".")[0]


def _range(ranges: dict[str, Range], name: str, values: np.ndarray) -> Range:
    if name not in ranges:
        ranges[name] = Range(values)
    return ranges[name]
