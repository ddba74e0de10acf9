"""Minari: an HDF5 group or a folder of Arrow or Parquet for each episode, with T+1 observations."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    Encoded,
    Joined,
    RowRange,
    Text,
    Unreadable,
    lone_text,
    shape_of,
)
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.container import Container, episode_group
from replaybank._formats.containers.files import MOST_AXES, NOTE, beyond_limits
from replaybank._formats.containers.hdf5 import attribute
from replaybank._formats.containers.images import decoded
from replaybank._formats.containers.metadata import hint, is_count, numbered, parse_json, read_json
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episodes import EpisodeList
from replaybank._nested import Fields, Nested, dotted, map_leaves
from replaybank._store.schema import MOST_NESTING

MAIN_FILE = "main_data.hdf5"
_NAMES = {
    **{"obs": "observations", "action": "actions", "reward": "rewards"},
    **{"terminated": "terminations", "truncated": "truncations"},
}
_PADDED = ("actions", "rewards", "terminations", "truncations")
_ATTRIBUTES = (
    *("total_episodes", "observation_space", "action_space", "env_spec", "minari_version"),
    *("dataset_id", "algorithm_name", "author", "author_email", "code_permalink"),
    *("description", "ref_min_score", "ref_max_score", "num_episodes_average_score"),
)
# Spaces can take megabytes, and counts need not be the buffer's.
_NOT_INFO = (
    *("observation_space", "action_space", "total_episodes", "total_steps", "dataset_size"),
    NOTE,
)
_UINT8 = np.dtype(np.uint8)


def datasets_root() -> Path:
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    return Path(os.path.realpath(root))


def local_dataset(name: Path) -> Path | None:
    """Where Minari keeps the dataset of this id, if it is there."""
    root = datasets_root()
    is_id = not name.is_absolute() and ".." not in name.parts
    return root / name if is_id and os.path.isdir(root / name / "data") else None


def is_folder(container: Container, options: ReadOptions) -> bool:
    data = _data_folder(container)
    if data is None:
        return False
    if (data / MAIN_FILE).exists():
        return True
    has_metadata = (data / "metadata.json").is_file()
    return has_metadata and ((data / "0").is_dir() or _names_its_storage(data))


def read_folder(container: Container, options: ReadOptions) -> EpisodeList:
    data = _data_folder(container)
    assert data is not None
    metadata = _metadata_in(data)
    if metadata.get("data_format", "hdf5") != "hdf5":
        names = numbered((entry.name for entry in data.iterdir() if entry.is_dir()), "")
        return _read(names, lambda name: _arrow_episode(data / name), metadata, options)
    main = container.open(data / MAIN_FILE)
    if not (data / MAIN_FILE).exists() or main.kind != "hdf5":
        raise FormatError(f"its {MAIN_FILE} is missing or is not an HDF5 file; fetch it again")
    return read_file(main, options, metadata)


def is_file(container: Container, options: ReadOptions) -> bool:
    names = numbered(container.members, "episode_")
    first = container.members[names[0]] if names else None
    if isinstance(first, Mapping):
        return "observations" in first and "actions" in first
    return isinstance(first, Unreadable)


def read_file(
    container: Container, options: ReadOptions, metadata: Mapping[str, Any] | None = None
) -> EpisodeList:
    root = container.members
    # Up to version 0.4.3 the metadata are the file's attributes.
    metadata = {**{name: attribute(root, name) for name in _ATTRIBUTES}, **(metadata or {})}
    return _read(numbered(root, "episode_"), root.__getitem__, metadata, options)


def _data_folder(container: Container) -> Path | None:
    """The folder that would hold the metadata, given a dataset, its data or its main file."""
    path = container.path
    if path is not None and container.folder is not None:
        return path / "data" if (path / "data").is_dir() else path
    return path.parent if path and path.name == MAIN_FILE and path.is_file() else None


def _names_its_storage(data: Path) -> bool:
    with suppress(FormatError):  # other folders have files of that name
        return "data_format" in _metadata_in(data)
    return False


def _metadata_in(data: Path) -> dict[str, Any]:
    return read_json(data / "metadata.json") if (data / "metadata.json").exists() else {}


def _read(
    names: Sequence[str],
    arrays_of: Callable[[str], Any],
    metadata: Mapping[str, Any],
    options: ReadOptions,
) -> EpisodeList:
    declared = metadata.get("total_episodes")
    if is_count(declared) and declared != len(names):
        problem = f"its metadata counts {declared:,} episodes, but {len(names):,} are there"
        if options.episodes is None and len(names) < declared:
            raise FormatError(f"{problem}; fetch it again, or take those with episodes=slice(None)")
        options.diagnostics.report("wrong-count", problem, "if some are missing, fetch it again")
    spaces = {key: _space_in(metadata, key) for key in ("observation", "action")}
    extras, unknown_finals = (_export_note(metadata, key) for key in ("extras", "unknown_finals"))

    def episode(at: int) -> Fields:
        name = names[at]
        arrays = episode_group(name, arrays_of(name))
        if shape_of(arrays.get("rewards"))[:1] == (1,) and "actions" in arrays:
            arrays["actions"] = _with_time_axis(arrays["actions"], spaces["action"])
        for key, space in spaces.items():
            if f"{key}s" in arrays:
                arrays[f"{key}s"] = _shaped_by_space(f"{key}s", arrays[f"{key}s"], space)
        if int(name.removeprefix("episode_")) in unknown_finals:
            arrays["observations"] = _trimmed(arrays.get("observations"), 0, 1)
        return _with_infos_aligned(arrays, extras)

    details = _details(metadata)
    info = {key: value for key, value in metadata.items() if key not in _NOT_INFO}
    return EpisodeList(
        names,
        episode,
        _NAMES,
        finals_expected=not unknown_finals,
        details=details,
        info={**info, "env_id": details.get("env")},
        note=metadata.get(NOTE),
    )


def _export_note(metadata: Mapping[str, Any], key: str) -> set[int | str]:
    """A list that `export` adds to the metadata, for what Minari has no place for."""
    values = hint(metadata.get(NOTE), key)
    return {v for v in values if isinstance(v, int | str)} if isinstance(values, list) else set()


def _details(metadata: Mapping[str, Any]) -> dict[str, Any]:
    texts = {"version": metadata.get("minari_version"), "env": hint(metadata.get("env_spec"), "id")}
    details: dict[str, Any] = {key: text for key, text in texts.items() if isinstance(text, str)}
    limit = hint(metadata.get("env_spec"), "max_episode_steps")
    return {**details, "time_limit": limit} if is_count(limit) and limit else details


def _with_infos_aligned(arrays: Fields, extras: set[int | str]) -> Fields:
    """Drops the reset's info, the first of T+1, and makes fields of those named in `extras`."""
    steps = shape_of(arrays.get("rewards"))[:1]
    infos = arrays.pop("infos", None)
    if not steps or infos is None:
        return arrays
    infos = map_leaves(
        lambda leaf: _trimmed(leaf, 1, 0) if shape_of(leaf)[:1] == (steps[0] + 1,) else leaf, infos
    )
    if isinstance(infos, dict):
        lifted = [key for key in infos if key in extras and key not in arrays]
        arrays.update({key: infos.pop(key) for key in lifted})
    return {**arrays, "infos": infos}


def _trimmed(member: Any, before: int, after: int) -> Any:
    def trim(leaf: Any) -> Any:
        if isinstance(leaf, Encoded | Text):
            return replace(leaf, rows=trim(leaf.rows))
        rows = shape_of(leaf)[:1]
        return RowRange(leaf, before, max(before, rows[0] - after)) if rows else leaf

    return map_leaves(trim, member)


def _arrow_episode(folder: Path) -> Fields:
    """An episode's tables, without the padding that gives actions, rewards and flags T+1 rows."""
    paths = [path for path in folder.iterdir() if not path.name.startswith(("_", ".", "metadata"))]
    if not paths:
        raise FormatError(f"the episode {folder.name!r} has no table; fetch it again")
    files = [ArrowFile(path) for path in sorted(paths, key=lambda p: (len(p.name), p.name))]
    if any(file.schema != files[0].schema for file in files):
        raise FormatError(f"the tables of the episode {folder.name!r} have different columns")
    arrays: Fields = map_leaves(_end_to_end, *(file.columns() for file in files))
    if "infos" in arrays:
        arrays["infos"] = _shaped_by_fields(arrays["infos"], files[0].schema.field("infos"))
    metadata = _metadata_in(folder)
    rows, steps = sum(file.rows for file in files), metadata.get("total_steps")
    texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
    arrays |= {key: lone_text(text) for key, text in texts.items() if key not in arrays}
    if is_count(steps) and rows - steps not in (0, 1):
        raise FormatError(
            f"the episode {folder.name!r} has {rows:,} rows for {steps:,} steps; fetch it again"
        )
    padding = 0 if steps == rows else 1
    return {k: _trimmed(part, 0, padding) if k in _PADDED else part for k, part in arrays.items()}


def _end_to_end(first: Any, *others: Any) -> Any:
    if not others:
        return first
    if isinstance(first, Encoded | Text):
        return replace(first, rows=Joined([part.rows for part in (first, *others)]))
    alike = shape_of(first) and all(
        shape_of(o)[1:] == first.shape[1:] and shape_of(o) for o in others
    )
    return Joined([first, *others]) if alike else Unreadable("holds text or uneven values")


def _space_in(metadata: Mapping[str, Any], key: str) -> Nested:
    """A space as nested dicts of shapes, with None where a shape is not known."""
    text = metadata.get(f"{key}_space")
    return None if text is None else _shapes(parse_json(f"its {key} space", text), 0)


def _shapes(space: Any, depth: int) -> Nested:
    if not isinstance(space, dict) or depth > MOST_NESTING:
        return None
    members, kind = space.get("subspaces"), space.get("type")
    if isinstance(members, dict):
        return {key: _shapes(member, depth + 1) for key, member in members.items()}
    if isinstance(members, list):
        return {f"_index_{i}": _shapes(member, depth + 1) for i, member in enumerate(members)}
    sizes: Any = space.get(
        "n" if kind == "MultiBinary" else "shape", [] if kind == "Discrete" else None
    )
    if kind == "MultiDiscrete":
        sizes, values = [], space.get("nvec")
        while isinstance(values, list) and values:
            sizes, values = [*sizes, len(values)], values[0]
    sizes = [sizes] if is_count(sizes) else sizes
    fits = isinstance(sizes, list) and len(sizes) < MOST_AXES and all(map(is_count, sizes))
    return tuple(sizes) if fits else None


def _shaped_by_space(name: str, member: Nested, space: Nested) -> Nested:
    """Stored values in their space's order and shapes, with images decoded."""
    if isinstance(member, dict):
        parts = space if isinstance(space, dict) else {}
        # Arrow calls a tuple's members "0", "1"...
        named = {k if f"_index_{k}" not in parts else f"_index_{k}": v for k, v in member.items()}
        order = [key for key in parts if key in named] + [key for key in named if key not in parts]
        return {k: _shaped_by_space(dotted(name, k), named[k], parts.get(k)) for k in order}
    shape = space if isinstance(space, tuple) else None
    if isinstance(member, Encoded):
        refusal = shape and beyond_limits((1, *shape), _UINT8, 0)
        like = None if shape is None or refusal else np.broadcast_to(_UINT8.type(0), shape)
        return refusal or decoded(name, member.rows, like)
    return member if shape is None else _reshaped(name, member, shape)


def _with_time_axis(action: Nested, space: Nested) -> Nested:
    """Adds the time axis that version 0.5.0 leaves off the action of a one-step episode."""
    if isinstance(action, dict) and isinstance(space, dict):
        return {key: _with_time_axis(part, space.get(key)) for key, part in action.items()}
    if getattr(action, "shape", None) != space or space is None:
        return action
    return (action[:] if space else action)[None]


def _shaped_by_fields(member: Nested, field: Any) -> Nested:
    """Arrow's flattened infos, in the shapes that their fields note."""
    if isinstance(member, dict):
        fields = {inner.name: inner for inner in getattr(field.type, "storage_type", field.type)}
        return {key: _shaped_by_fields(part, fields[key]) for key, part in member.items()}
    noted = (field.metadata or {}).get(b"shape")
    sizes = [] if not noted else noted.split(b",")
    if (
        noted is None
        or len(sizes) >= MOST_AXES
        or not all(s.isdigit() and len(s) < 10 for s in sizes)
    ):
        return member
    return _reshaped(field.name, member, tuple(map(int, sizes)))


def _reshaped(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """The array in `shape` if it was flattened; otherwise it knows better than the metadata."""
    if len(shape_of(array)) != 2 or array.shape[1:] == shape:
        return array
    if array.shape[1] != math.prod(shape):
        if len(shape) < 2:
            return array
        raise FormatError(
            f"{name!r} has {array.shape[1]:,} values a row, which cannot have the shape {shape} "
            "that the metadata gives; fetch it again"
        )
    return RowRange(array, 0, array.shape[0], lambda rows: rows.reshape(len(rows), *shape))
