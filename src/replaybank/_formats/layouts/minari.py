"""Minari: an HDF5 group or a folder of Arrow or Parquet for each episode, with T+1 observations."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.arrays import Encoded, Joined, Unreadable, View, shape_of
from replaybank._formats.containers.arrow import ArrowFile
from replaybank._formats.containers.files import kind_of_file
from replaybank._formats.containers.hdf5 import attribute, open_hdf5, whole
from replaybank._formats.containers.metadata import hint, is_count, numbered, read_json
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.findings import report
from replaybank._formats.layouts.minari_spaces import (
    shaped_by_fields,
    shaped_by_space,
    space_in,
    with_time_axis,
)
from replaybank._formats.picking import picked
from replaybank._nested import Fields, map_leaves

MAIN_FILE = "main_data.hdf5"
_PADDED = ("actions", "rewards", "terminations", "truncations")
_ATTRIBUTES = (
    *("total_episodes", "observation_space", "action_space", "env_spec", "minari_version"),
    "dataset_id",
)


def datasets_root() -> Path:
    root = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    return Path(os.path.realpath(root))


def local_dataset(name: Path) -> Path | None:
    """Where Minari keeps the dataset of this id, if it is there."""
    root = datasets_root()
    is_id = not name.is_absolute() and ".." not in name.parts
    return root / name if is_id and os.path.isdir(root / name / "data") else None


def is_minari_folder(folder: Path) -> bool:
    data = _data_folder(folder)
    if (data / MAIN_FILE).exists():
        return True
    has_metadata = (data / "metadata.json").is_file()
    return has_metadata and ((data / "0").is_dir() or _names_its_storage(data))


def is_minari_file(root: Mapping[str, Any]) -> bool:
    for name in numbered(root, "episode_")[:1]:
        first = root[name]
        return isinstance(first, Unreadable) or (
            isinstance(first, Mapping) and "observations" in first and "actions" in first
        )
    return False


@contextmanager
def open_minari(folder: Path, options: ReadOptions) -> Iterator[Dataset]:
    data = _data_folder(folder)
    metadata = _metadata_in(data)
    if metadata.get("data_format", "hdf5") != "hdf5":
        names = numbered((entry.name for entry in data.iterdir() if entry.is_dir()), "")
        yield _read(names, lambda name: _arrow_episode(data / name), metadata, options)
        return
    if not (data / MAIN_FILE).exists() or kind_of_file(data / MAIN_FILE) != "hdf5":
        raise FormatError(f"its {MAIN_FILE} is missing or is not an HDF5 file; fetch it again")
    with open_hdf5(data / MAIN_FILE) as root:
        yield read_minari_file(root, options, metadata)


def read_minari_file(
    root: Mapping[str, Any], options: ReadOptions, metadata: Mapping[str, Any] | None = None
) -> Dataset:
    """Up to version 0.4.3 the metadata are the file's attributes."""
    metadata = {**{name: attribute(root, name) for name in _ATTRIBUTES}, **(metadata or {})}
    return _read(numbered(root, "episode_"), lambda name: whole(root[name]), metadata, options)


def _data_folder(folder: Path) -> Path:
    return folder / "data" if (folder / "data").is_dir() else folder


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
) -> Dataset:
    declared = metadata.get("total_episodes")
    if is_count(declared) and declared != len(names):
        problem = f"its metadata counts {declared:,} episodes, but {len(names):,} are there"
        if options.episodes is None and len(names) < declared:
            raise FormatError(f"{problem}; fetch it again, or take those with episodes=slice(None)")
        report("wrong-count", problem, "if some are missing, fetch it again")
    spaces = {key: space_in(metadata, key) for key in ("observation", "action")}
    extras, blind = (_our_note(metadata, key) for key in ("extras", "unknown_finals"))
    episodes = []
    for name in (names[at] for at in picked(options.episodes, len(names))):
        arrays = arrays_of(name)
        if not isinstance(arrays, dict):
            raise FormatError(f"the episode {name!r} {getattr(arrays, 'reason', 'is not a group')}")
        if shape_of(arrays.get("rewards"))[:1] == (1,) and "actions" in arrays:
            arrays["actions"] = with_time_axis(arrays["actions"], spaces["action"])
        for key, space in spaces.items():
            if f"{key}s" in arrays:
                arrays[f"{key}s"] = shaped_by_space(f"{key}s", arrays[f"{key}s"], space)
        if int(name.removeprefix("episode_")) in blind:
            arrays["observations"] = _trimmed(arrays.get("observations"), 0, 1)
        episodes.append(Episode(name, _with_infos_aligned(arrays, extras)))
    dataset = read_episodes(episodes, options, finals_expected=not blind)
    return replace(dataset, details=_details(metadata))


def _our_note(metadata: Mapping[str, Any], key: str) -> set[int | str]:
    """What `export` adds, for the things that Minari has no place for."""
    values = hint(metadata.get("replaybank"), key)
    return {v for v in values if isinstance(v, int | str)} if isinstance(values, list) else set()


def _details(metadata: Mapping[str, Any]) -> dict[str, Any]:
    texts = {"version": metadata.get("minari_version"), "env": hint(metadata.get("env_spec"), "id")}
    details: dict[str, Any] = {key: text for key, text in texts.items() if isinstance(text, str)}
    limit = hint(metadata.get("env_spec"), "max_episode_steps")
    return {**details, "time_limit": limit} if is_count(limit) and limit else details


def _with_infos_aligned(arrays: Fields, extras: set[int | str]) -> Fields:
    """The first of T+1 infos is the reset's, and each of the others came with a step's reward."""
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
        if isinstance(leaf, Encoded):
            return replace(leaf, rows=trim(leaf.rows))
        rows = shape_of(leaf)[:1]
        return View(leaf, before, max(before, rows[0] - after)) if rows else leaf

    return map_leaves(trim, member)


def _arrow_episode(folder: Path) -> Fields:
    """Every column has T+1 rows, so the last action, reward and flags are padding."""
    paths = [path for path in folder.iterdir() if not path.name.startswith(("_", ".", "metadata"))]
    if not paths:
        raise FormatError(f"the episode {folder.name!r} has no table; fetch it again")
    files = [ArrowFile(path) for path in sorted(paths, key=lambda p: (len(p.name), p.name))]
    if any(file.schema != files[0].schema for file in files):
        raise FormatError(f"the tables of the episode {folder.name!r} have different columns")
    arrays: Fields = map_leaves(_end_to_end, *(file.columns() for file in files))
    if "infos" in arrays:
        arrays["infos"] = shaped_by_fields(arrays["infos"], files[0].schema.field("infos"))
    rows, steps = sum(file.rows for file in files), _metadata_in(folder).get("total_steps")
    if is_count(steps) and rows - steps not in (0, 1):
        raise FormatError(
            f"the episode {folder.name!r} has {rows:,} rows for {steps:,} steps; fetch it again"
        )
    padding = 0 if steps == rows else 1
    return {k: _trimmed(own, 0, padding) if k in _PADDED else own for k, own in arrays.items()}


def _end_to_end(first: Any, *others: Any) -> Any:
    if not others:
        return first
    if isinstance(first, Encoded):
        return replace(first, rows=Joined([part.rows for part in (first, *others)]))
    alike = shape_of(first) and all(
        shape_of(o)[1:] == first.shape[1:] and shape_of(o) for o in others
    )
    return Joined([first, *others]) if alike else Unreadable("holds text or uneven values")
