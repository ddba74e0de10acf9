"""What every format gives the loader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.picking import Pick
from replaybank._nested import Fields, Nested


class Ending:
    """What a file says of a step. Beside an enum, NumPy would widen every array to compare it."""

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
    format: str
    steps: int
    runs: Iterator[Run]
    # What the file says of itself: "version", "env", "time_limit", "splits"...
    details: dict[str, Any] = field(default_factory=dict)
    file_names: dict[str, str] = field(default_factory=dict)  # by our names for the fields
    place: Callable[[int], str] = "row {:,}".format  # where the file has a step of the runs


class Outline(NamedTuple):
    """A format's own episodes, which override its flags."""

    lengths: np.ndarray
    finals: np.ndarray  # whether the episode's observations have one more row, the final one


@dataclass(frozen=True)
class ReadOptions:
    columns: dict[str, str | None] = field(default_factory=dict)
    fields: tuple[str, ...] | None = None
    time_limit: int | None = None
    episodes: Pick = None
    format: str | None = None
    after_action: bool = False  # whether the observations are the states after the actions
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
