"""DreamerV3's chunks: streams of rows, cut anywhere, in which `is_first` starts each episode.

A chunk is named `time-id-successor-rows`. The version of 2023 writes a chunk again as it grows, and
always at its full size, so that the rows past its count are whatever was in memory.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import part_of, shape_of
from replaybank._formats.columns import END_ROLES, has_usual_name
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.episode_files import EpisodeFiles
from replaybank._formats.containers.reopening import blaming
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import read_flags
from replaybank._formats.episodes import EpisodeList, joined
from replaybank._formats.layouts import drq
from replaybank._formats.layouts.episodic import files_of
from replaybank._formats.row_orders import DUMMY_ROW, FINAL_ROW, REWARD_FIRST, RowOrder
from replaybank._nested import Fields, map_leaves

_CHUNK_NAME = re.compile(r"[0-9]{8}T[0-9F]+-(\w+)-(\w+)-([0-9]{1,9})")
_EPISODES_TO_JUDGE = 8


class _Piece(NamedTuple):
    """The rows that one chunk has of an episode."""

    name: str
    chunk: Fields | FormatError  # an error is kept for whoever picks the episode
    start: int = 0
    stop: int = 0

    def arrays(self) -> Fields:
        if isinstance(self.chunk, FormatError):
            raise self.chunk
        rows = shape_of(self.chunk["is_first"])[:1]

        def part(member: object) -> object:
            is_per_row = shape_of(getattr(member, "rows", member))[:1] == rows
            return part_of(member, self.start, self.stop) if is_per_row else member

        parts: Fields = map_leaves(part, self.chunk)
        return parts


def matches(container: Container, options: ReadOptions) -> bool:
    files = None if container.kind else files_of(container, options)
    names = files.sample[1].keys() if files else container.members.keys()
    if "is_first" not in names or not names & {"is_last", "is_terminal"}:
        return False
    says_more = any(has_usual_name(name, "next_obs", *END_ROLES) for name in names)
    is_told = files is None and options.columns.keys() & {"episode_start", "episode_end"}
    return options.format is not None or not (says_more or is_told)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    files = container.episode_files
    if files is None:
        episodes = list(_episodes([_Piece("", container.arrays, 0, _rows(container.arrays))]))
    else:
        files.report_strays()
        streams = ([_chunk(files, at) for at in stream] for stream in _streams(files.paths))
        episodes = [episode for stream in streams for episode in _episodes(stream)]

    def stored(at: int) -> Fields:
        parts = [piece.arrays() for piece in episodes[at]]
        return parts[0] if len(parts) == 1 else joined(parts, [p.name for p in episodes[at]], True)

    sound = (at for at, pieces in enumerate(episodes) if isinstance(pieces[0].chunk, dict))
    some = list(map(stored, itertools.islice(sound, _EPISODES_TO_JUDGE)))
    is_named = files is not None and _CHUNK_NAME.fullmatch(files.sample[0].stem)
    return EpisodeList(
        [f"{first.name} from row {first.start}".strip() for first, *_ in episodes],
        lambda at: drq.adapted(options, stored(at)),
        functools.partial(drq.names, options),
        rows=REWARD_FIRST if is_named else _guessed_order(some, options),
        states=drq.states(some[0]) if some else (),
        must_agree=True,
    )


def _streams(paths: list[Path]) -> Iterator[list[int]]:
    """The positions of chunks that follow each other. A file of another name stands alone."""
    chunks: dict[str, tuple[int, int, str | None]] = {}  # by id: rows, position and successor
    for at, path in enumerate(paths):
        name = _CHUNK_NAME.fullmatch(path.stem)
        key, chunk = (name[1], (int(name[3]), at, name[2])) if name else (path.name, (0, at, None))
        chunks[key] = max(chunk, chunks.get(key, chunk))
    successors = {successor for _, _, successor in chunks.values()}
    for first in sorted(chunks, key=successors.__contains__):
        stream, following = [], first
        while following in chunks:
            _, at, successor = chunks.pop(following)
            stream.append(at)
            following = successor or ""
        yield stream


def _chunk(files: EpisodeFiles, at: int) -> _Piece:
    name = _CHUNK_NAME.fullmatch(files.paths[at].stem)
    try:
        arrays = files.arrays(at)
        with blaming(repr(files.ids[at])):
            rows = _rows(arrays)
            if name and int(name[3]) > rows:
                raise FormatError(f"there are only {rows:,} rows; fetch it again")
    except FormatError as error:
        return _Piece(files.ids[at], error)
    return _Piece(files.ids[at], arrays, 0, int(name[3]) if name else rows)


def _rows(arrays: Fields) -> int:
    rows = shape_of(arrays.get("is_first"))[:1]
    for name in ("is_first", "is_last"):
        if not rows or shape_of(arrays.get(name, arrays["is_first"])) not in (rows, (*rows, 1)):
            raise FormatError(f"{name!r} must have one flag for each row; correct it")
    return rows[0]


def _episodes(stream: list[_Piece]) -> Iterator[list[_Piece]]:
    """Each episode's pieces. A stream may start and stop within one, and a lone row is none."""
    episodes: list[list[_Piece]] = [[]]
    for whole in stream:
        if isinstance(whole.chunk, FormatError):
            episodes += [[whole], []]
            continue
        cuts = np.zeros(whole.stop + 1, bool)
        for name, after in (("is_first", cuts[:-1]), ("is_last", cuts[1:])):
            if name in whole.chunk:
                after |= read_flags(name, part_of(whole.chunk[name], 0, whole.stop))
        bounds = [0, *np.flatnonzero(cuts).tolist(), whole.stop]
        for count, (start, stop) in enumerate(itertools.pairwise(bounds)):
            episodes += [[]] if count else []
            episodes[-1] += [whole._replace(start=start, stop=stop)] if stop > start else []
    return (e for e in episodes if e and (len(e) > 1 or e[0].stop - e[0].start != 1))


def _guessed_order(episodes: list[Fields], options: ReadOptions) -> RowOrder:
    """Judges by which cells are 0, as those that mean nothing are."""

    def is_idle(name: str, row: int) -> bool:
        arrays = [episode[name] for episode in episodes if shape_of(episode.get(name))]
        return not any(np.any(array[slice(row, row + 1 or None)]) for array in arrays)

    if is_idle("action", 0) and not is_idle("action", -1):
        order, other = DUMMY_ROW, REWARD_FIRST
    elif not is_idle("reward", 0) and is_idle("reward", -1):
        order, other = FINAL_ROW, REWARD_FIRST
    else:
        order, other = REWARD_FIRST, DUMMY_ROW
    because = (
        "beside 'is_first', DreamerV3 stores the action taken next and DreamerV2 the one that led "
        "there, and its name does not say which wrote it"
    )
    options.report_guess(order, other, because)
    return order
