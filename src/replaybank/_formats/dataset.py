"""What every format gives the loader."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replaybank._nested import Fields, Nested


class Ending(enum.IntEnum):
    """What a file says of a step."""

    NONE = 0
    TRUNCATED = 1
    TERMINATED = 2
    DONE = 3  # it ended, and the file does not say how


@dataclass
class Run:
    """Consecutive steps, which may span episodes and may stop inside one."""

    obs: Nested
    action: Nested
    reward: np.ndarray | None
    next_obs: Nested  # anything, where it is not known
    next_known: np.ndarray
    ending: np.ndarray  # of Ending; the last step of the last run has one
    extras: Fields


@dataclass
class Dataset:
    steps: int
    runs: Iterator[Run]


@dataclass(frozen=True)
class ReadOptions:
    columns: dict[str, str | None]
    fields: tuple[str, ...] | None
    time_limit: int | None
