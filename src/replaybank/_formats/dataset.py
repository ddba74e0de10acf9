"""What a read is asked for, and the chunks of steps that it gives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.row_orders import STEPS, RowOrder
from replaybank._frames import Cache, Size
from replaybank._nested import Fields, Nested
from replaybank._store.cameras import Cameras

Pick: TypeAlias = tuple[int, ...] | range | slice | str | None
Splits: TypeAlias = Mapping[str, Callable[[], Sequence[int]]]  # each gives its episodes' positions


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `load` that bear on reading, and where to report what is found."""

    columns: dict[str, str | None] = field(default_factory=dict)
    fields: tuple[str, ...] | None = None
    time_limit: int | None = None
    episodes: Pick = None
    format: str | None = None
    rows: RowOrder | None = None  # unless it is the format's
    image_size: Size | dict[str, Size] | None = None
    lazy: bool | Literal["encoded"] = False  # which frames stay in their files, as references
    cache: Cache | None = None
    threads: int | None = None
    diagnostics: Diagnostics = field(default_factory=Diagnostics)

    def quiet(self) -> "ReadOptions":
        """The same options, for a look whose findings nobody is to be told."""
        return replace(self, diagnostics=Diagnostics(quiet=True))

    def report_guess(self, taken: RowOrder, other: RowOrder, because: str) -> None:
        """Reports that a file does not settle its row order, unless `rows=` has."""
        if self.rows is None:
            self.diagnostics.report(
                "ambiguous-rows",
                f'{because}. It was read as rows="{taken.name}"',
                f'pass rows="{other.name}" if that is its order, or the former to confirm it',
            )


class Ending:
    """What a file says of a step. Not an enum, since NumPy would widen arrays to compare one."""

    NONE = 0
    TRUNCATED = 1
    TERMINATED = 2
    DONE = 3  # it ended, and the file does not say how


@dataclass
class StepChunk:
    """Consecutive steps, which may span episodes and may stop inside one."""

    obs: Nested
    action: Nested
    reward: np.ndarray | None
    next_obs: Nested  # arbitrary where it is not known
    next_known: np.ndarray
    ending: np.ndarray  # of Ending; a dataset's last step has one
    extras: Fields

    def __len__(self) -> int:
        return len(self.ending)


class LabelValues(NamedTuple):
    """A value for each episode, and whether the episode has it."""

    values: np.ndarray
    present: np.ndarray


@dataclass
class Dataset:
    """An opened source of steps, which are read as `chunks` is iterated."""

    format: str
    steps: int
    chunks: Iterator[StepChunk]
    # What the file says of itself: "version", "env", "time_limit", "splits"...
    details: Mapping[str, Any] = field(default_factory=dict)
    file_names: dict[str, str] = field(default_factory=dict)  # by our names for the fields
    place: Callable[[int], str] = "row {:,}".format  # where the file has the nth step read
    info: Mapping[str, Any] = field(default_factory=dict)  # JSON values, for Buffer.info
    # From the first rows of all the episodes, as `resolve_ends` cuts them, to their labels.
    labels: Callable[[np.ndarray], Mapping[str, LabelValues]] = lambda firsts: {}
    cameras: Cameras = field(default_factory=Cameras)  # whose leaves in the chunks are references
    images_in_memory: Sequence[str] = ()  # the leaves with images that cannot stay in their files
    lazy_bytes: int = 0  # of each step, in images that could have stayed there
    rows: RowOrder = STEPS  # as the file was read


def picked(pick: Pick, count: int, splits: Splits) -> Sequence[int]:
    """The positions that `episodes=` picks among `count` episodes, in the order asked for."""
    if count == 0:
        raise FormatError("it holds no episodes")
    if isinstance(pick, str):
        if pick not in splits:
            known = f"it has {', '.join(map(repr, splits))}" if splits else "it names none"
            raise FormatError(f"episodes={pick!r} is not one of its splits; {known}")
        positions = splits[pick]()
    elif pick is None or isinstance(pick, slice):
        positions = range(count)[pick or slice(None)]
    else:
        for position in pick:
            if not -count <= position < count:
                raise FormatError(f"episodes= has {position}, but it holds {count:,} episodes")
        positions = [position % count for position in pick]
    if not positions:
        raise FormatError(f"episodes={pick!r} picks none of its {count:,} episodes")
    return positions
