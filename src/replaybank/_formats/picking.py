"""`episodes=`: which of a file's episodes to read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from replaybank._casting import as_ids
from replaybank._errors import FormatError, InputError

Pick: TypeAlias = tuple[int, ...] | range | slice | str | None
Splits: TypeAlias = Mapping[str, Callable[[], Sequence[int]]]


def checked_pick(episodes: Any) -> Pick:
    if isinstance(episodes, slice):
        try:
            episodes.indices(1)
        except (TypeError, ValueError) as error:
            raise InputError(f"episodes is not a valid slice: {error}") from None
    if episodes is None or isinstance(episodes, str | range | slice):
        return episodes
    if np.isscalar(episodes):
        raise InputError(
            f"episodes must be a list or a slice: [{episodes!s}] or slice({episodes!s})"
        )
    listed = sorted(episodes) if isinstance(episodes, set | frozenset) else episodes
    return tuple(as_ids(listed, "episodes").reshape(-1).tolist())


def picked(pick: Pick, count: int, splits: Splits | None = None) -> Sequence[int]:
    """Positions among the file's `count` episodes, in the order asked for."""
    if count == 0:
        raise FormatError("it holds no episodes")
    if isinstance(pick, str):
        if pick not in (splits or ()):
            known = f"it has {', '.join(map(repr, splits))}" if splits else "it names none"
            raise FormatError(f"episodes={pick!r} is not one of its splits; {known}")
        positions = (splits or {})[pick]()
    elif pick is None or isinstance(pick, slice):
        positions = range(count)[pick or slice(None)]
    else:
        for position in (position for position in pick if not -count <= position < count):
            raise FormatError(f"episodes= has {position}, but it holds {count:,} episodes")
        positions = [position % count for position in pick]
    if not positions:
        raise FormatError(f"episodes={pick!r} picks none of its {count:,} episodes")
    return positions


def picked_spans(pick: Pick, ends: np.ndarray) -> list[tuple[int, int]]:
    """The ranges of rows of the picked episodes, neighbours merged."""
    if pick is None:
        return [(0, len(ends))]
    bounds = np.append(0, np.flatnonzero(ends) + 1).tolist()
    spans: list[tuple[int, int]] = []
    for position in picked(pick, len(bounds) - 1):
        start = bounds[position]
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        spans.append((start, bounds[position + 1]))
    return spans


def row_among(spans: list[tuple[int, int]], step: int) -> int:
    """The row that comes `step` rows after the first, when these ranges are read in turn."""
    for start, stop in spans:
        if step < stop - start:
            break
        step -= stop - start
    return start + step
