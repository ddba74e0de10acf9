"""RLDS, the format of Open X-Embodiment: shards of TFRecords, with an episode in each record."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    LONGEST_TEXT,
    Text,
    Unavailable,
    Unreadable,
    lone_text,
    part_of,
    row_bytes,
    shape_of,
)
from replaybank._formats.columns import free_name, has_usual_name, names_a_task
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.files import MOST_MEMBERS
from replaybank._formats.containers.metadata import inside, read_json
from replaybank._formats.containers.tfds import (
    TfdsFeature,
    count_rows,
    expecting_layout,
    features_of,
    member_of,
)
from replaybank._formats.containers.tfrecord import Shard
from replaybank._formats.dataset import LabelValues, ReadOptions, picked
from replaybank._formats.episodes import EpisodeList, listed
from replaybank._formats.labels import label_of
from replaybank._formats.row_orders import FINAL_ROW, STEPS
from replaybank._nested import Fields, map_leaves, with_value_at
from replaybank._store.labels import SOURCE_EPISODE, TABLE_FIELDS

_FEATURES, _INFO = "features.json", "dataset_info.json"
_SHARD = re.compile(r"(?!\.)(?:.*-(\w+)|.*)\.tfrecords?(?:-[0-9]+(?:-of-([0-9]{1,9}))?)?")
_VERSION = re.compile(r"[0-9]{1,9}\.[0-9]{1,9}\.[0-9]{1,9}")
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NAMES = {"obs": "observation", "action": "action", "reward": "reward"}
_FLAGS = {"terminated": "is_terminal", "truncated": "is_last"}
_MOST_LABEL_BYTES = 1 << 14
_SPELT_INSTRUCTION = ("steps", "observation", "instruction")  # Language Table's UTF-8, as numbers


class _Part(NamedTuple):
    """A shard, its split, and the number of episodes that it should have."""

    shard: Shard
    split: str
    episodes: int


class _Episode(NamedTuple):
    """A record's lazy arrays."""

    steps: Fields  # with a row for each of the record's, but for the text
    metadata: Fields  # by the names of the labels, with one row
    rows: int
    has_final_row: bool


def matches(container: Container, options: ReadOptions) -> bool:
    path = container.path
    if path is None or container.folder:
        return path is not None and _version_folder(path) is not None
    is_metadata = path.name in (_FEATURES, _INFO) and _version_folder(path.parent) == path.parent
    return is_metadata or bool(_SHARD.fullmatch(path.name))


def _version_folder(folder: Path) -> Path | None:
    """The folder itself if it holds a dataset, or else that of its latest version."""
    if not folder.is_dir():
        return None
    names = [path.name for path in folder.iterdir()]
    shards, described = sum(map(bool, map(_SHARD.fullmatch, names))), {_FEATURES, _INFO} & {*names}
    if len(described) == 2 or (shards and (described or shards == len(names))):
        return folder
    versions = sorted(filter(_VERSION.fullmatch, names), key=lambda v: [*map(int, v.split("."))])
    return next((folder / v for v in reversed(versions) if (folder / v / _FEATURES).exists()), None)


def read(container: Container, options: ReadOptions) -> EpisodeList:
    assert container.path is not None
    folder = _version_folder(container.path) or container.path.parent
    features = features_of(read_json(folder / _FEATURES))
    if not any(feature.path[:1] == ("steps",) and feature.path[1:] for feature in features):
        raise FormatError(f"{_FEATURES!r} has no 'steps', so this TensorFlow dataset is not RLDS")
    info = read_json(folder / _INFO) if (folder / _INFO).exists() else {}
    parts = _listed_parts(folder, info)
    if container.folder or container.path.name in (_FEATURES, _INFO):
        parts = _present(parts or _found_parts(folder), options)
    else:
        parts = [_lone_part(container.path, parts)]
    starts = [0, *itertools.accumulate(part.episodes for part in parts)]
    if starts[-1] > MOST_MEMBERS:
        raise FormatError(f"it lists over {MOST_MEMBERS:,} episodes; load one shard at a time")
    splits: dict[str, list[int]] = {}
    for part, start in zip(parts, starts, strict=False):
        if part.split:
            splits.setdefault(part.split, []).extend(range(start, start + part.episodes))
    choices = {split: positions.copy for split, positions in splits.items()}
    episodes = {}
    for at in sorted({*picked(options.episodes, starts[-1], choices)}):
        index = bisect.bisect_right(starts, at) - 1
        episodes[at] = _read_episode(parts[index], starts[index], at, features, options)
    filled = [episode for episode in episodes.values() if episode.rows]
    if not filled:
        raise FormatError("its episodes have no steps")
    all_final = all(episode.has_final_row for episode in filled)
    no_steps = map_leaves(lambda member: part_of(member, 0, 0), filled[0].steps)

    def arrays(at: int) -> Fields:
        episode = episodes[at]
        if episode.has_final_row and not all_final and options.rows is None:
            return _with_final_observation(episode)
        return episode.steps if episode.rows else no_steps

    _settle_tasks(episodes, options)
    _report_lost_rewards(episodes, options)
    _report_invalid(episodes, options)
    labels = {f"split_{name}": functools.partial(_within, own) for name, own in splits.items()}
    said = {key: info.get(key) for key in ("name", "version", "description")}
    said["splits"] = list(splits) or None
    return EpisodeList(
        range(starts[-1]),
        arrays,
        _NAMES | _FLAGS,
        choices,
        details={key: said[key] for key in ("version", "splits") if said[key]},
        info=said,
        labels=labels | dict(_metadata_labels(episodes, {*labels}, options)),
        rows=FINAL_ROW if all_final else STEPS,
    )


def _listed_parts(folder: Path, info: dict[str, Any]) -> list[_Part]:
    """The shards that dataset_info.json lists, or none if it does not give their lengths."""
    if (kind := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise FormatError(f"its files are {kind!r}; prepare it again with file_format='tfrecord'")
    parts = []
    with expecting_layout(_INFO):
        for split in info.get("splits", ()):
            lengths = split.get("shardLengths", ())
            digits = max(5, len(str(len(lengths))))
            for number, length in enumerate(lengths):
                index, count = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
                name = split.get("filepathTemplate") or _TEMPLATE
                for key, value in {
                    **{"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": kind},
                    **{"SHARD_INDEX": index, "NUM_SHARDS": count},
                    "SHARD_X_OF_Y": f"{index}-of-{count}",
                }.items():
                    name = name.replace(f"{{{key}}}", value)
                parts.append(_Part(Shard(inside(folder, name)), split["name"], max(int(length), 0)))
    return parts


def _found_parts(folder: Path) -> list[_Part]:
    """The shards in a folder that does not list them. Their names say how many there are."""
    names = sorted(path.name for path in folder.iterdir())
    found = [match for match in map(_SHARD.fullmatch, names) if match]
    counts = collections.Counter(match[1] for match in found)
    for match in found:
        if (count := counts[match[1]]) < int(match[2] or 0):
            raise FormatError(
                f"{match[0]!r} is one of {int(match[2]):,} shards, but {count:,} are there; fetch "
                "the others, or load one shard at a time"
            )
    return [_lone_part(folder / match[0], []) for match in found]


def _lone_part(path: Path, known: list[_Part]) -> _Part:
    if part := next((part for part in known if part.shard.path.name == path.name), None):
        return part
    shard, match = Shard(path), _SHARD.fullmatch(path.name)
    return _Part(shard, (match and match[1]) or "", len(shard))


def _present(parts: list[_Part], options: ReadOptions) -> list[_Part]:
    """The parts less the splits that have no file at all, as when only one was fetched."""
    there = {part.split for part in parts if part.shard.path.exists()}
    if not there:
        return parts
    for split in dict.fromkeys(part.split for part in parts if part.split not in there):
        if options.episodes is None:
            name = next(part.shard.path.name for part in parts if part.split == split)
            options.diagnostics.report(
                "skipped-episodes",
                f"skipped the split {split!r}, whose shards are absent, as is {name!r}",
                f'fetch them, or pass episodes="{min(there)}"',
            )
    return [part for part in parts if part.split in there or part.split == options.episodes]


def _read_episode(
    part: _Part, first: int, at: int, features: list[TfdsFeature], options: ReadOptions
) -> _Episode:
    shard, name = part.shard, repr(part.shard.path.name)
    if not shard.path.exists():
        raise FormatError(
            f"the shard {name} is absent; fetch it, load another by its own path, or leave out its "
            f"episodes, {first:,} to {first + part.episodes - 1:,}, with episodes="
        )
    try:
        if at == first + part.episodes - 1 and len(shard) > part.episodes:
            message = f"skipped what {name} has after the {part.episodes:,} episodes listed for it"
            options.diagnostics.report("skipped-episodes", message, f"correct or remove {_INFO!r}")
        return _episode(features, shard, at - first, options)
    except FormatError as error:
        raise FormatError(
            f"the episode {at:,} in {name} cannot be read, since {error}; fetch the file again, or "
            "pick others with episodes="
        ) from error


def _episode(
    features: list[TfdsFeature], shard: Shard, record: int, options: ReadOptions
) -> _Episode:
    example = shard.example(record)
    of_steps = [own for own in features if own.path[:1] == ("steps",) and own.path[1:]]
    counts = [rows for own in of_steps if (rows := count_rows(own, example)) is not None]
    rows = max(counts, key=counts.count, default=None)
    if rows is None:
        raise FormatError(f"it has none of the steps' features that {_FEATURES!r} declares")
    steps: Fields = {}
    texts, metadata = {}, {}
    for feature in features:
        is_of_steps = feature.path[:1] == ("steps",)
        try:
            member = member_of(feature, example, rows if is_of_steps else 1, shard.file)
        except FormatError as error:
            if options.fields is None or feature.key.startswith(("steps/is_", "steps/action")):
                raise
            member = Unavailable(f"cannot be read, since in {shard.file.name!r} {error}")
        if not is_of_steps:
            metadata["_".join(feature.path).removeprefix("episode_metadata_")] = member
        elif isinstance(member, Text) and feature.path[1:2] in (
            ("observation",),
            feature.path[-1:],
        ):
            name = "_".join(feature.path[1:]).removeprefix("observation_")
            texts[f"file_{name}" if has_usual_name(name) else name] = member
        elif member is not None and feature.path[1:]:
            steps = with_value_at(steps, feature.path[1:], member)
            if feature.path == _SPELT_INSTRUCTION and (said := _spelt(member)):
                texts["instruction"] = lone_text(said)
    terminal, last = (_flags(steps.pop(name, None), rows) for name in _FLAGS.values())
    steps.pop("is_first", None)
    if "discount" in steps:  # whose name a batch has taken
        steps["file_discount"] = steps.pop("discount")
    steps |= {"is_terminal": terminal, "is_last": last & ~terminal}
    for name, member in list(metadata.items()):
        if isinstance(member, Text) and not has_usual_name(name) and name not in steps | texts:
            texts[name] = metadata.pop(name)
    texts = dict(sorted(texts.items(), key=lambda pair: "instruction" not in pair[0]))
    return _Episode(texts | steps, metadata, rows, bool((terminal | last)[-1:].any()))


def _flags(member: Any, rows: int) -> np.ndarray:
    is_column = shape_of(member) in ((rows,), (rows, 1))
    return member[:].reshape(-1) != 0 if is_column else np.zeros(rows, bool)


def _spelt(member: Any) -> str | None:
    if len(shape_of(member)) != 2 or member.dtype != np.int32:
        return None
    codes = np.trim_zeros(member[:1][0], "b")
    text = codes.astype(np.uint8).tobytes().decode(errors="replace")
    return text if codes.tolist() == [*text.encode()] and text.isprintable() else None


def _settle_tasks(episodes: Mapping[int, _Episode], options: ReadOptions) -> None:
    """Gives each episode the first instruction that it has. Some rows may be left empty."""
    changing = []
    for at, episode in episodes.items():
        for name, text in episode.steps.items():
            if isinstance(text, Text) and names_a_task(name) and text.rows.shape[0] > 1:
                said = list(dict.fromkeys(filter(None, text.rows[:])))
                episode.steps[name] = lone_text(said[0] if said else "")
                changing += [at] * (len(said) > 1)
    if changing:
        message = f"the instruction changes within {listed(changing)}; 'task' has the first"
        options.diagnostics.report("changing-task", message)


def _report_lost_rewards(episodes: Mapping[int, _Episode], options: ReadOptions) -> None:
    """Most of Open X's converters put a real step, and its only reward, on the flagged row."""
    rewards = (own.steps.get("reward", ()) for own in episodes.values() if own.has_final_row)
    if count := sum(np.nan_to_num(own[-1:]).any() for own in rewards if shape_of(own)):
        because = (
            f"{count:,} episodes have a reward on their last row, which RLDS says has only the "
            "final observation, so that row's action and reward are left out"
        )
        options.report_guess(FINAL_ROW, STEPS, because)


def _report_invalid(episodes: Mapping[int, _Episode], options: ReadOptions) -> None:
    if invalid := [at for at, own in episodes.items() if _flags(own.metadata.get("invalid"), 1)[0]]:
        message = f"it marks {listed(invalid)} as invalid"
        options.diagnostics.report("invalid-episodes", message, "pick the others with episodes=")


def _with_final_observation(episode: _Episode) -> Fields:
    """Its arrays for a set in which others have no final row: only the observations keep theirs."""
    steps, rows = episode.steps, episode.rows

    def without_last(member: Any) -> Any:
        return member if isinstance(member, Text) else part_of(member, 0, rows - 1)

    flags = {name: steps[name][1:] for name in _FLAGS.values()}
    observation = {name: steps[name] for name in steps.keys() & {"observation"}}
    return {**map_leaves(without_last, steps), **observation, **flags}


def _within(split: list[int], positions: np.ndarray) -> LabelValues:
    return label_of(np.isin(positions, split))


def _metadata_labels(
    episodes: Mapping[int, _Episode], taken: set[str], options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    """The metadata that is not plain text, each as a function of the episodes' positions."""

    def label(name: str, positions: np.ndarray) -> LabelValues | None:
        members = [episodes[at].metadata.get(name) for at in positions.tolist()]
        values = [_label_value(member) for member in members if member is not None]
        if len({shape_of(value) for value in values}) > 1 or any(v is None for v in values):
            message = f"skipped {name!r}, which is not a small array of one shape in all episodes"
            options.diagnostics.report("skipped", message)
        elif values:
            present = np.array([member is not None for member in members])
            return LabelValues(np.array(values)[np.cumsum(present) - 1], present)
        return None

    first = next(iter(episodes.values()))
    taken |= {*TABLE_FIELDS, SOURCE_EPISODE, *first.steps}
    for name in first.metadata:
        ours = free_name(name, taken, options.diagnostics)
        taken.add(ours)
        yield ours, functools.partial(label, name)


def _label_value(member: Any) -> Any:
    if isinstance(member, Text):
        return np.array(text) if len(text := member.rows[:][0]) <= LONGEST_TEXT else None
    is_small = not isinstance(member, Unreadable) and row_bytes(member) <= _MOST_LABEL_BYTES
    return member[:][0] if is_small else None
