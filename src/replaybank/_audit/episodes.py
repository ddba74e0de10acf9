"""The length, return and end of every episode."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replaybank._formats.dataset import Ending
from replaybank._formats.stretches import Stretch


@dataclass(frozen=True)
class Episodes:
    """One entry an episode."""

    lengths: np.ndarray
    returns: np.ndarray
    ending: np.ndarray  # what the file says of the last step; Ending.NONE at a jump
    terminated: np.ndarray  # as load takes it
    final_known: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def last_rows(self) -> np.ndarray:
        return np.asarray(np.cumsum(self.lengths) - 1)

    @property
    def jumped(self) -> np.ndarray:
        return np.asarray(self.ending == Ending.NONE)

    def holding(self, row: int) -> int:
        return int(np.searchsorted(self.last_rows, row))

    def first_end(self, chosen: np.ndarray) -> int:
        """The last row of the first episode in a mask."""
        return int(self.last_rows[np.argmax(chosen)])


class EpisodeCollector:
    def __init__(self) -> None:
        self._parts = [tuple(np.empty(0, kind) for kind in (int, float, np.int8, bool, bool))]
        self._open_return = 0.0

    def watch(self, stretch: Stretch) -> None:
        run, last = stretch.run, stretch.last
        ended = len(stretch.lengths)
        reward = np.zeros(len(last)) if run.reward is None else run.reward.astype(np.float32)
        returns = np.bincount(np.cumsum(last) - last, reward, minlength=ended + 1)
        returns[0] += self._open_return
        self._open_return = returns[ended]
        ends = (run.ending[last], stretch.terminated[last], run.next_known[last])
        self._parts.append((stretch.lengths, returns[:ended], *ends))

    def finish(self) -> Episodes:
        return Episodes(*map(np.concatenate, zip(*self._parts, strict=True)))
