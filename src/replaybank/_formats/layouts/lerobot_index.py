"""Finds where a LeRobot dataset keeps each episode's rows and videos."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import release, shape_of
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.metadata import inside, is_count, read_json_lines
from replaybank._formats.findings import report
from replaybank._formats.picking import Splits
from replaybank._nested import Fields

Entry: TypeAlias = dict[str, Any]  # an episode's line or row in the metadata
Span: TypeAlias = tuple[Fields, int, int]  # a file's columns, and a range of rows in them

_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?([0-9]?)d)?\}")
_LOCATING = re.compile(r"episode_index|length|(data|videos/.+)/(\w+_index|from_timestamp)")


class Index:
    def __init__(self, folder: Path, info: dict[str, Any]) -> None:
        self.folder, self._info = folder, info
        self._in_shards = "3." in str(info["codebase_version"])[:3]
        self.fps = _number("fps", info.get("fps", 30), 1e-6)
        listed = (
            self._rows() if self._in_shards else read_json_lines(folder / "meta/episodes.jsonl")
        )
        if not all(is_count(entry.get("episode_index")) for entry in listed):
            raise FormatError("its list of episodes has one with no episode_index; fetch it again")
        by_number = {entry["episode_index"]: entry for entry in listed}
        self.entries = [by_number[number] for number in sorted(by_number)]
        if is_count(total := info.get("total_episodes")) and total != len(self.entries):
            report(
                "wrong-count",
                f"info.json counts {total:,} episodes, but their list has {len(self.entries):,}",
                "if some are missing, fetch it again",
            )

    def splits(self) -> Splits:
        named = self._info.get("splits")
        found = {
            name: re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", str(span))
            for name, span in (named.items() if isinstance(named, dict) else ())
        }
        return {
            name: functools.partial(self._between, int(span[1]), int(span[2]))
            for name, span in found.items()
            if span
        }

    def table(self, entry: Entry) -> Path:
        return self._path("data_path", entry, "data")

    def video(self, entry: Entry, name: str) -> tuple[Path, float]:
        """The file, and the second in it at which the episode starts."""
        offset = entry.get(f"videos/{name}/from_timestamp") if self._in_shards else 0.0
        path = self._path("video_path", {**entry, "video_key": name}, f"videos/{name}")
        return path, _number(f"the start of the video {name!r}", offset, 0.0)

    def _between(self, first: int, stop: int) -> list[int]:
        return [
            at for at, entry in enumerate(self.entries) if first <= entry["episode_index"] < stop
        ]

    def _rows(self) -> list[Entry]:
        entries: list[Entry] = []
        for file in map(ArrowFile, sorted((self.folder / "meta/episodes").rglob("*.parquet"))):
            names = list(filter(_LOCATING.fullmatch, file.schema.names))
            with file.reading():
                columns = [[v for own in file.batches(n) for v in own.to_pylist()] for n in names]
            entries += [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=False)]
        return entries

    def _path(self, template: str, entry: Entry, prefix: str) -> Path:
        """Not str.format, which would let a file's text reach attributes."""
        size = self._info.get("chunks_size")
        values = {key.removeprefix(f"{prefix}/"): value for key, value in entry.items()}
        values["episode_chunk"] = entry["episode_index"] // (
            size if is_count(size) and size else 1000
        )
        pattern = self._info.get(template)
        if not isinstance(pattern, str):
            raise FormatError(f"its info.json has no {template}")
        filled = _PLACEHOLDER.sub(lambda m: str(values.get(m[1])).zfill(int(m[2] or 0)), pattern)
        return inside(self.folder, filled)


class Tables:
    """Finds rows by their own episode_index, since the metadata's file numbers can be stale."""

    def __init__(self, index: Index, prepare: Callable[[Fields], Fields]) -> None:
        self._index, self._prepare = index, prepare
        self._opened: dict[Path, dict[int, list[Span]]] = {}

    def find(self, entry: Entry) -> Span:
        number, named = entry["episode_index"], self._index.table(entry)
        found = self._spans_in(named).get(number) if named.is_file() else None
        found = found or self._everywhere.get(number, [])
        rows = sum(stop - start for _, start, stop in found)
        if len(found) != 1 or entry.get("length") not in (None, rows):
            raise FormatError(
                f"the episode {number} should have {entry.get('length')} rows in {named.name!r}, "
                f"but {rows:,} were found, in {len(found)} stretches; fetch it again, or leave it "
                "out with episodes="
            )
        return found[0]

    @functools.cached_property
    def _everywhere(self) -> dict[int, list[Span]]:
        spans: dict[int, list[Span]] = {}
        for path in sorted((self._index.folder / "data").rglob("*.parquet")):
            for number, own in self._spans_in(path).items():
                spans.setdefault(number, []).extend(own)
        return spans

    def _spans_in(self, path: Path) -> dict[int, list[Span]]:
        if path not in self._opened:
            self._opened[path] = _spans(path, self._prepare(ArrowFile(path).columns()))
        return self._opened[path]


def _spans(path: Path, columns: Fields) -> dict[int, list[Span]]:
    numbers, frames = (_integers(columns.get(name)) for name in ("episode_index", "frame_index"))
    if numbers is None:
        raise FormatError(f"{path.name!r} has no column episode_index")
    changes = numbers[1:] != numbers[:-1]
    if frames is not None and (back := np.flatnonzero((frames[1:] <= frames[:-1]) & ~changes)).size:
        raise FormatError(
            f"frame_index goes back at row {back[0] + 1} of {path.name!r}; sort the rows"
        )
    bounds = [0, *(np.flatnonzero(changes) + 1).tolist(), len(numbers)] if len(numbers) else []
    spans: dict[int, list[Span]] = {}
    for start, stop in itertools.pairwise(bounds):
        spans.setdefault(int(numbers[start]), []).append((columns, start, stop))
    return spans


def _integers(column: Any) -> np.ndarray | None:
    if not shape_of(column) or column.shape[1:] not in ((), (1,)) or column.dtype.kind not in "iu":
        return None
    values: np.ndarray = column[:].reshape(-1)
    release(column)
    return values


def _number(name: str, value: Any, least: float) -> float:
    if not isinstance(value, int | float) or not least <= value < 1e12:
        raise FormatError(f"its metadata gives {name} as {value!r}; fetch it again")
    return float(value)
