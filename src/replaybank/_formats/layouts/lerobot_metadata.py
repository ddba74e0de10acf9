"""A LeRobot dataset's meta folder: its episodes, the files that hold them, and its tasks.

A flaw here stops only what depends on it.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from replaybank._errors import FormatError, InputError
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.metadata import inside, is_count, read_json, read_json_lines
from replaybank._formats.dataset import Splits
from replaybank._formats.diagnostics import Diagnostics
from replaybank._frames import Depth

Entry: TypeAlias = dict[str, Any]  # an episode's line or row in the metadata

_PLACEHOLDER = re.compile(r"\{(\w+)(?::0?([0-9]?)d)?\}")
_OF_AN_EPISODE = re.compile(
    r"episode_index|length|tasks|(data[/_]|videos/.+/)\w+_(index|timestamp)"
)
_MOST_UNLISTED = _MOST_TASKS = 1 << 20


class MetaFolder:
    """What the meta folder says. `entries` has the episodes, in the order of their numbers."""

    def __init__(self, folder: Path, diagnostics: Diagnostics) -> None:
        self.folder, self._diagnostics = folder, diagnostics
        old = not (folder / "meta/info.json").exists()
        self.info = info = {} if old else read_json(folder / "meta/info.json")
        self.version, features = str(info.get("codebase_version", "v1")), info.get("features")
        if not re.match(r"v?[23]\.", self.version) or not isinstance(features, dict):
            raise FormatError(
                f"it is a LeRobot {self.version[:20]} dataset, and only v2 and v3 with their list "
                "of features are read; convert it with LeRobot's own script"
            )
        self.features = {name: spec for name, spec in features.items() if isinstance(spec, dict)}
        kinds = {name: spec.get("dtype") for name, spec in self.features.items()}
        self.cameras = {name: kind for name, kind in kinds.items() if kind in ("video", "image")}
        self._in_shards = "3." in self.version[:3]
        fps = info.get("fps")
        if fps is not None and not (is_seconds(fps) and fps > 1e-6):
            raise FormatError(f"its info.json gives fps as {fps!r}; correct it")
        self.fps = float(fps or 30)
        self.entries = self._entries()
        self._inside = functools.lru_cache(64)(functools.partial(inside, folder))

    def splits(self) -> Splits:
        named = self.info.get("splits")
        found = {
            name: re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", str(span))
            for name, span in (named.items() if isinstance(named, dict) else ())
        }
        return {
            name: functools.partial(self._between, int(span[1]), int(span[2]))
            for name, span in found.items()
            if span
        }

    def table(self, entry: Entry) -> Path | None:
        """The file that is said to have the episode's rows, if any is."""
        name = self._name("data_path", entry, "data/", {})
        return None if name is None else self._inside(name)

    def video(self, entry: Entry, camera: str) -> str | None:
        """The same for a camera's frames, as a name within the folder."""
        name = self._name("video_path", entry, f"videos/{camera}/", {"video_key": camera})
        with suppress(FormatError):  # a path that leads out of the folder names none of its files
            return name if self._inside(name) else None
        return None

    def dimensions(self, feature: str) -> Any:
        """The names of a feature's dimensions, if it has any."""
        names = self.features.get(feature, {}).get("names")
        is_wrapped = isinstance(names, dict) and len(names) == 1  # as {"motors": [...]}
        return next(iter(names.values())) if is_wrapped else names  # type: ignore[union-attr]

    def settings(self, camera: str) -> dict[str, Any]:
        """How a camera was encoded, without the "video." that some of the keys have."""
        groups = (self.features.get(camera, {}).get(key) for key in ("video_info", "info"))
        pairs = (pair for group in groups if isinstance(group, dict) for pair in group.items())
        return {key.removeprefix("video."): value for key, value in pairs if value is not None}

    def is_depth(self, camera: str) -> bool:
        return self.settings(camera).get("is_depth_map") is True

    def depth(self, camera: str) -> Depth | None:
        """How a video's codes stand for depths. Older sets flag 8-bit pictures of depth too."""
        settings = self.settings(camera)
        if not self.is_depth(camera) or "12" not in str(settings.get("pix_fmt", "gray12le")):
            return None
        names = settings.keys() & {field.name for field in dataclasses.fields(Depth)}
        try:
            return Depth(**{name: settings[name] for name in names})
        except InputError as error:
            raise FormatError(str(error)) from None

    @functools.cached_property
    def tasks(self) -> list[str]:
        """The text of each task_index."""
        table, lines = self.folder / "meta/tasks.parquet", self.folder / "meta/tasks.jsonl"
        try:
            if table.is_file():
                rows = _rows(table, lambda name: True)
            else:
                rows = list(read_json_lines(lines)) if lines.is_file() else []
        except FormatError as error:
            self._diagnostics.report("skipped", f"skipped the list of tasks, since {error}")
            return []
        texts = {
            index: text
            for row in rows
            if is_count(index := whole(row.get("task_index"))) and index < _MOST_TASKS
            if isinstance(text := row.get("task", row.get("__index_level_0__")), str)
        }
        return [texts.get(index, "") for index in range(max(texts, default=-1) + 1)]

    def _entries(self) -> list[Entry]:
        """An episode that a damaged list has lost keeps its place, with a `flaw` for an entry."""
        by_number, flaw = {}, None
        for part in self._lists():
            try:
                for entry in part():
                    if not is_count(number := whole(entry.get("episode_index"))):
                        raise FormatError("its list of episodes has one with no episode_index")
                    by_number[number] = {**entry, "episode_index": number}
            except FormatError as error:
                flaw = flaw or error
        total = whole(self.info.get("total_episodes"))
        if flaw and not (is_count(total) and len(by_number) < total <= _MOST_UNLISTED):
            raise flaw
        for number in range(total) if flaw else ():
            by_number.setdefault(number, {"episode_index": number, "flaw": flaw})
        if is_count(total) and total != len(by_number):
            self._diagnostics.report(
                "wrong-count",
                f"info.json counts {total:,} episodes, but their list has {len(by_number):,}",
                "if some are missing, fetch it again",
            )
        return [by_number[number] for number in sorted(by_number)]

    def _lists(self) -> Iterator[Callable[[], Any]]:
        if not self._in_shards:
            yield functools.partial(read_json_lines, self.folder / "meta/episodes.jsonl")
            return
        for path in sorted((self.folder / "meta/episodes").rglob("*.parquet")):
            yield functools.partial(_rows, path, _OF_AN_EPISODE.fullmatch)

    def _between(self, first: int, stop: int) -> list[int]:
        return [
            at for at, entry in enumerate(self.entries) if first <= entry["episode_index"] < stop
        ]

    def _name(self, template: str, entry: Entry, prefix: str, values: Entry) -> str | None:
        """Fills in a path template, or gives None if the entry lacks a part of it."""
        pattern, size = self.info.get(template), whole(self.info.get("chunks_size"))
        if not isinstance(pattern, str):
            return None
        number = entry["episode_index"]
        chunk = number // (size if is_count(size) and size else 1000)
        values |= {"episode_index": number, "episode_chunk": chunk}
        if not self._in_shards:  # some version 2 sets have version 3's names
            values |= {"chunk_index": chunk, "file_index": number}
        found = []
        for key in _pieces(pattern)[1::3]:
            value = values[key] if key in values else entry.get(prefix + key)
            if (value := entry.get(f"{prefix[:-1]}_{key}") if value is None else value) is None:
                return None
            found.append(str(whole(value)))
        return _filled(pattern, *found)


@functools.lru_cache(8)
def _pieces(pattern: str) -> list[str]:
    """Text, a key and its width, in turn. str.format would let a file's text reach attributes."""
    return _PLACEHOLDER.split(pattern)


@functools.lru_cache(64)  # neighbouring episodes mostly share their files
def _filled(pattern: str, *values: str) -> str:
    pieces = _pieces(pattern)
    parts = zip(values, pieces[2::3], pieces[3::3], strict=True)
    return pieces[0] + "".join(value.zfill(int(width or 0)) + text for value, width, text in parts)


def whole(value: Any) -> Any:
    """The value as an int if it is a whole number, which some writers store as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_seconds(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e12


def _rows(path: Path, is_wanted: Callable[[str], Any]) -> list[Entry]:
    file = ArrowFile(path)
    names = list(filter(is_wanted, file.schema.names))
    with file.reading():
        columns = [[v for batch in file.batches(name) for v in batch.to_pylist()] for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=False)]
