"""A LeRobot v3.0 dataset: rows in Parquet, cameras as videos or images, tasks and statistics."""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._arguments import real_number
from replaybank._errors import InputError
from replaybank._formats.layouts.lerobot_note import FINALS_PATH, INDEX_KEYS, NOTE_PATH, Part
from replaybank._formats.writers import lerobot_files as files
from replaybank._formats.writers.flat import PARQUET_RULES, require_pyarrow
from replaybank._formats.writers.layout import REWARD, TERMINATED, TRUNCATED, Rules, lay_out
from replaybank._formats.writers.lerobot_features import (
    AFTER_THE_STEP,
    Feature,
    features_of,
    leaves_of,
)
from replaybank._formats.writers.lerobot_files import NUMBERED, Tables, Videos
from replaybank._formats.writers.lerobot_stats import Summary
from replaybank._formats.writers.note import labels_at, note_of
from replaybank._formats.writers.steps import ExportedSteps, OutputArray
from replaybank._nested import Fields
from replaybank._store.store import Store

_RULES = Rules(PARQUET_RULES.fit)
_DATA_PATH, _VIDEO_PATH = f"data/{NUMBERED}.parquet", f"videos/{{video_key}}/{NUMBERED}.mp4"
_EPISODES_PATH = f"meta/episodes/{NUMBERED}.parquet"
_OWN_DTYPES = dict(
    zip(
        (*AFTER_THE_STEP, *INDEX_KEYS),
        ("float32", "bool", "bool", "float32", *["int64"] * 4),
        strict=True,
    )
)
_SETTLED = ("fps", "tasks", "lerobot_keys")  # of info, which load takes from the dataset itself
_THREADS = 4  # that encode images
_Leaves = Mapping[tuple[str, ...], OutputArray]


class Options(NamedTuple):
    """The arguments of `export` that only LeRobot has."""

    fps: float | None = None
    lossless: bool | None = None
    features: Mapping[str, list[str]] = {}


def checked_fps(fps: Any) -> float:
    return real_number("fps", fps, 0.001, 10_000)


def write_lerobot(
    folder: Path,
    stores: Mapping[str, Store],
    fields: Fields,
    steps: ExportedSteps,
    options: Options,
    losses: list[str],
) -> list[Feature]:
    fps = _fps(stores, options.fps)
    fields, tasks = dict(fields), _Tasks(steps, losses)
    indices = {key: fields.pop(key) for key in INDEX_KEYS if _is_lerobots(key, stores, fields)}
    layout = lay_out(fields, _RULES, losses)
    note = note_of(stores, steps, layout.extras, _RULES, losses, _SETTLED)
    info, leaves = note.get("info", {}), leaves_of(layout)
    if note.get("labels", {}).get("task", {}).get("dtype") == "str":  # LeRobot's own files have it
        del note["labels"]["task"]
    earlier = next(iter(stores.values())).info.get("lerobot_keys")
    features = features_of(leaves, options.features, earlier, bool(options.lossless), losses)
    columns = {
        "leaves": leaves,
        "own": dict(zip(AFTER_THE_STEP, (REWARD, TERMINATED, TRUNCATED), strict=True)),
        **{key: OutputArray((key,), indices[key]) for key in indices.keys() & {"task_index"}},
    }
    with ExitStack() as stack:
        writer = _Writer(folder, features, steps, fps, stack)
        for episode, rows in steps.by_episode(columns):
            numbers = tasks.numbers(episode, rows.get("task_index"), len(rows["own"]["next.done"]))
            writer.add(episode, rows, numbers, tasks.texts)
        stats = writer.finish()
        _write_finals(folder, features, leaves, steps, writer.threads)
    described = {f.key: _described(f, info, writer.videos) for f in features}
    _write_json(folder / "meta/info.json", _info(described, steps, len(tasks.texts), fps, info), 4)
    _write_json(folder / "meta/stats.json", stats, 4)
    _write_tasks(folder / "meta/tasks.parquet", tasks.texts)
    parts = [asdict(part) for feature in features for part in feature.parts]
    _write_json(folder / NOTE_PATH, {"fields": parts, **note})
    if spoiled := [key for key, own in stats.items() if not np.isfinite(own["std"]).all()]:
        losses.append(f"{spoiled[0]!r} holds NaN or infinity, and so do its statistics")
    if writer.videos and options.lossless is None:
        losses.append(
            "video is lossy, so the cameras' pixels have changed a little. To keep them exactly, "
            "pass lossless=True (--lossless); lossless=False (--no-lossless) accepts the loss"
        )
    return features


def _fps(stores: Mapping[str, Store], given: float | None) -> float:
    rates = {source: given or store.info.get("fps") for source, store in stores.items()}
    for source, rate in rates.items():
        if rate is None:
            raise InputError(
                f"LeRobot needs the steps a second, which {source} does not state; "
                "pass fps= (--fps)"
            )
    first, *others = dict.fromkeys(map(checked_fps, rates.values()))
    if others:
        raise InputError(
            f"the sources have {first:g} and {others[0]:g} steps a second, but a LeRobot dataset "
            "has one rate; convert them apart, or give all one with --fps"
        )
    return int(first) if first == int(first) else first


def _is_lerobots(key: str, stores: Mapping[str, Store], fields: Fields) -> bool:
    """Whether a field is the index column of a LeRobot source, which is made afresh."""
    keys = (store.info.get("lerobot_keys") for store in stores.values())
    return key in fields and any(isinstance(own, dict) and own.get(key) == key for own in keys)


class _Tasks:
    """Numbers the tasks, first those that the sources list. An episode with none has ""."""

    def __init__(self, steps: ExportedSteps, losses: list[str]) -> None:
        self.texts: list[str] = []
        self._numbers: dict[str, int] = {}
        self._episodes: list[tuple[int, np.ndarray]] = []  # the label, and its source's list
        self._firsts: dict[int, int] = {}  # the task that the source gives an episode's first row
        lacking = 0
        for store, firsts in steps.firsts():
            listed: Any = store.info.get("tasks")
            is_list = isinstance(listed, list) and all(isinstance(text, str) for text in listed)
            known = np.fromiter(map(self._number, listed if is_list else ()), np.int64)
            label = labels_at(store, firsts).get("task")
            texts = [""] * len(firsts)
            if label is not None and label.values.ndim == 1:
                pairs = zip(label.values.tolist(), label.present, strict=True)
                texts = [str(value) if present else "" for value, present in pairs]
            self._episodes += [(self._number(text), known) for text in texts]
            lacking += texts.count("")
        if lacking:
            losses.append(
                f"{lacking:,} of {len(self._episodes):,} episodes have no task, and were given an "
                "empty one; policies that follow language need label(ids, task=...) (--task)"
            )

    def numbers(self, episode: int, stored: np.ndarray | None, count: int) -> np.ndarray:
        """The task_index of an episode's next rows.

        A LeRobot source's own can change within an episode. It counts unless that was relabelled.
        """
        number, known = self._episodes[episode]
        if stored is not None and stored.size == count:
            places = stored.reshape(-1)
            if ((places >= 0) & (places < len(known))).all():
                theirs: np.ndarray = known[places.astype(int)]
                if self._firsts.setdefault(episode, theirs[0]) == number:
                    return theirs
        return np.full(count, number)

    def _number(self, text: str) -> int:
        text = text.encode(errors="backslashreplace").decode()  # Parquet has no lone surrogates
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]


class _Writer:
    """Takes the episodes in order, each in pieces, and writes their rows, videos and entries."""

    def __init__(
        self,
        folder: Path,
        features: list[Feature],
        steps: ExportedSteps,
        fps: float,
        stack: ExitStack,
    ) -> None:
        self._features, self._lengths = features, steps.lengths
        self._fps = Fraction(fps).limit_denominator(1001)
        self._cameras = {feature.key for feature in features if feature.kind != "numbers"}
        if any(f.kind == "image" for f in features) or (self._cameras and steps.final_known.any()):
            files.require_pillow()
        self._data = Tables(folder, _DATA_PATH, files.DATA_MEGABYTES)
        self._entries = Tables(folder, _EPISODES_PATH, files.DATA_MEGABYTES, has_fixed_lists=False)
        self.videos = {
            f.key: Videos(folder, _VIDEO_PATH.replace("{video_key}", f.key), f.shape[:2], self._fps)
            for f in features
            if f.kind == "video"
        }
        for own in (self._data, self._entries, *self.videos.values()):
            stack.enter_context(closing(own))
        self.threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
        self._random = np.random.default_rng(0)
        self._overall = self._summaries(steps.count)
        self._index = self._frame = 0

    def add(self, episode: int, rows: Fields, tasks: np.ndarray, texts: list[str]) -> None:
        length, steps = int(self._lengths[episode]), np.arange(len(tasks))
        if self._frame == 0:
            self._begin_episode(episode, length)
        frames = self._frame + steps
        indices = (
            (frames / float(self._fps)).astype(np.float32),
            *(frames, np.full(len(steps), episode), self._index + steps, tasks),
        )
        own = {**rows["own"], **dict(zip(INDEX_KEYS, indices, strict=True))}
        values = {feature.key: feature.values(rows["leaves"]) for feature in self._features}
        values |= {key: column[:, None] for key, column in own.items()}
        for key in self._overall:
            self._overall[key].include(values[key])
            self._of_episode[key].include(values[key])
        for key, videos in self.videos.items():
            videos.add(values.pop(key))
        self._data.add(_stored(values, self._cameras, self.threads))
        self._tasks |= {texts[number]: None for number in dict.fromkeys(tasks.tolist())}
        self._index, self._frame = self._index + len(steps), (self._frame + len(steps)) % length
        if self._frame == 0:
            self._end_episode()

    def finish(self) -> Fields:
        """Completes the files, and returns the statistics of all the rows."""
        for own in (self._data, self._entries, *self.videos.values()):
            own.finish()
        results = {key: summary.result() for key, summary in self._overall.items()}
        return {key: {n: v.tolist() for n, v in own.items()} for key, own in results.items()}

    def _summaries(self, count: int) -> dict[str, Summary]:
        # LeRobot's tools refuse statistics under a key with "image" unless they are a camera's.
        return {
            key: Summary(count, key in self._cameras, self._random)
            for key in (*(feature.key for feature in self._features), *_OWN_DTYPES)
            if key in self._cameras or "image" not in key
        }

    def _begin_episode(self, episode: int, length: int) -> None:
        places = {
            "data": self._data.begin_episode(length),
            **{f"videos/{key}": own.begin_episode(length) for key, own in self.videos.items()},
            "meta/episodes": self._entries.begin_episode(1),
        }
        self._entry = {
            **{"episode_index": episode, "length": length},
            **{"dataset_from_index": self._index, "dataset_to_index": self._index + length},
            **{f"{at}/{name}": value for at, own in places.items() for name, value in own.items()},
        }
        self._of_episode, self._tasks = self._summaries(length), dict[str, None]()

    def _end_episode(self) -> None:
        entry = {name: np.array([value]) for name, value in self._entry.items()}
        entry["tasks"] = _objects([list(self._tasks)])
        for key, summary in self._of_episode.items():
            entry |= {f"stats/{key}/{name}": own[None] for name, own in summary.result().items()}
        self._entries.add(entry)


def _objects(cells: Iterable[Any]) -> np.ndarray:
    return np.fromiter(cells, object)


def _stored(values: Fields, cameras: set[str], threads: Executor) -> Fields:
    """Features' rows as Parquet has them: images as bytes, and a shape of (1,) as one number."""
    return {
        key: _objects(threads.map(files.encoded, rows))
        if key in cameras
        else (rows[:, 0] if rows.shape[1:] == (1,) else rows)
        for key, rows in values.items()
    }


def _write_finals(
    folder: Path, features: list[Feature], leaves: _Leaves, steps: ExportedSteps, threads: Executor
) -> None:
    """A row for each episode whose final observation is known, with a column for each leaf."""
    own = {
        part.path: Feature(part.name, (part,), "numbers" if part.form == "numbers" else "image")
        for feature in features
        for part in feature.parts
        if part.path[0] == "obs"
    }
    cameras = {feature.key for feature in own.values() if feature.kind == "image"}
    columns = {path: leaves[path].as_next_obs() for path in own}
    with closing(Tables(folder, FINALS_PATH, math.inf)) as table:
        for episodes, rows in steps.finals(columns):
            values = {feature.key: feature.values(rows) for feature in own.values()}
            table.add({"episode_index": episodes, **_stored(values, cameras, threads)})
        table.finish()


def _described(feature: Feature, info: Fields, videos: Mapping[str, Videos]) -> Fields:
    """A feature's entry in info.json."""
    if feature.kind == "numbers":
        names = _dimensions(feature, functools.partial(_entry, info, "names"))
        return {"dtype": feature.dtype.name, "shape": feature.shape, "names": names}
    (part,) = feature.parts
    entry = {
        "dtype": feature.kind,
        "shape": feature.shape,
        "names": ["height", "width", "channels"],
    }
    if part.form == "depth":  # LeRobot too takes floats for metres
        unit = _entry(info, "depth_units", part) or ("m" if "float" in part.dtype else "mm")
        return {**entry, "info": {"is_depth_map": True, "depth_unit": unit}}
    return {**entry, "info": videos[feature.key].info} if feature.kind == "video" else entry


def _entry(info: Fields, key: str, part: Part) -> Any:
    return info[key].get(part.name) if isinstance(info.get(key), dict) else None


def _dimensions(feature: Feature, given: Any) -> Any:
    """The names of a vector's entries. Joined fields with none are named after themselves."""

    def names(part: Part) -> Iterator[str]:
        own, size, stem = given(part), math.prod(part.shape), ".".join(part.path[1:]) or part.name
        if isinstance(own, list) and len(own) == size:
            return map(str, own)
        return (stem + f"_{at}" * bool(part.shape) for at in range(size))

    if len(feature.parts) == 1:
        return given(feature.parts[0])
    return [name for part in feature.parts for name in names(part)]


def _info(features: Fields, steps: ExportedSteps, tasks: int, fps: float, info: Fields) -> Fields:
    own = {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in _OWN_DTYPES.items()}
    has_videos = any(feature["dtype"] == "video" for feature in features.values())
    return {
        "codebase_version": "v3.0",
        "robot_type": info.get("robot_type"),
        "total_episodes": len(steps.lengths),
        "total_frames": steps.count,
        "total_tasks": tasks,
        "chunks_size": files.FILES_A_CHUNK,
        "data_files_size_in_mb": files.DATA_MEGABYTES,
        "video_files_size_in_mb": files.VIDEO_MEGABYTES,
        "fps": fps,
        "splits": {"train": f"0:{len(steps.lengths)}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH if has_videos else None,
        "features": {**features, **own},
    }


def _write_tasks(path: Path, texts: list[str]) -> None:
    """LeRobot reads this with pandas, and needs the text to be the index."""
    arrow, types = (
        require_pyarrow(),
        {"task_index": ("int64", "int64"), "task": ("unicode", "object")},
    )
    columns = [
        {"name": name, "field_name": name, "pandas_type": own, "numpy_type": its, "metadata": None}
        for name, (own, its) in types.items()
    ]
    pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
    table = arrow.table(
        {"task_index": range(len(texts)), "task": texts}, metadata={"pandas": pandas}
    )
    with path.open("xb") as file:
        require_pyarrow("pyarrow.parquet").write_table(table, file)


def _write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=indent), "ascii")
