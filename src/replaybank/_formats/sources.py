"""Tells a dataset's format by its content, and opens it with the right reader."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from replaybank._errors import FileAccessError, FormatError, MissingFileError, ReplayError
from replaybank._formats.after_action import with_states_as_observations
from replaybank._formats.arrays import OPEN_IT_YOURSELF
from replaybank._formats.containers.files import kind_of_file
from replaybank._formats.containers.hdf5 import Group, open_hdf5, whole
from replaybank._formats.containers.members import arrays_of_dict
from replaybank._formats.containers.npz import open_npy, open_npz
from replaybank._formats.containers.zarr import is_zarr_folder, open_zarr
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.flat import read_flat
from replaybank._formats.flat_ends import FLAG_ROLES
from replaybank._formats.layouts import (
    d3rlpy,
    diffusion_policy,
    episode_arrays,
    imitation,
    lerobot,
    minari,
    ogbench,
    robomimic,
)
from replaybank._formats.tables.table import open_table


class _Layout(NamedTuple):
    matches: Callable[[Any], bool]
    read: Callable[[Any, ReadOptions], Dataset]


# In the order in which they are tried.
_FOLDERS = {
    "lerobot": _Layout(lerobot.is_lerobot, lerobot.read_lerobot),
    "imitation": _Layout(imitation.is_imitation_folder, imitation.read_imitation_folder),
}
# These look only at the groups of the episodes that are asked for.
_GROUPS = {
    "minari": _Layout(minari.is_minari_file, minari.read_minari_file),
    "robomimic": _Layout(robomimic.is_robomimic, robomimic.read_robomimic),
    "d3rlpy": _Layout(d3rlpy.is_d3rlpy, d3rlpy.read_d3rlpy),
}
_ARRAYS = {
    "zarr": _Layout(diffusion_policy.is_diffusion_policy, diffusion_policy.read_diffusion_policy),
    "imitation": _Layout(imitation.is_imitation, imitation.read_imitation),
}
_TABLES = ("table", "csv", "jsonl", "parquet")
_CONTAINERS: dict[str, Any] = {
    "hdf5": open_hdf5,
    "npz": open_npz,
    "npy": open_npy,
    "zarr": open_zarr,
}
_ALIASES = {"d4rl": "flat", "npz": None, "hdf5": None}
FORMATS = (
    *("flat", *_ALIASES, "ogbench", "episode-arrays"),
    *{**_FOLDERS, **_GROUPS, **_ARRAYS},
    *_TABLES,
)


@contextmanager
def open_dataset(source: Path | Mapping[str, Any], options: ReadOptions) -> Iterator[Dataset]:
    """Errors from reading its runs inside the `with` name the source too."""
    name = "the dict of arrays" if isinstance(source, Mapping) else os.fspath(source)
    options = replace(options, format=_ALIASES.get(options.format or "", options.format))
    options = with_states_as_observations(options)
    try:
        with ExitStack() as stack:
            if isinstance(source, Mapping):
                yield _read_members(arrays_of_dict(source), options, "dict")
            else:
                yield _open_path(stack, source, options)
    except FormatError as error:
        raise FormatError(f"cannot load {name}: {error}") from error.__cause__
    except ReplayError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or name} does not exist") from error
    except OSError as error:
        raise FileAccessError(
            f"{error.filename or name} cannot be read: {error.strerror}"
        ) from error


def _open_path(stack: ExitStack, path: Path, options: ReadOptions) -> Dataset:
    if not os.path.lexists(path):
        path = minari.local_dataset(path) or path
    if path.name == minari.MAIN_FILE and options.format != "flat" and path.is_file():
        path = path.parent  # for the metadata beside it
    if path.is_dir() and options.format not in _TABLES:
        if options.format in (None, "minari") and minari.is_minari_folder(path):
            return _named("minari", stack.enter_context(minari.open_minari(path, options)))
        if dataset := _first_match(_FOLDERS, path, options):
            return dataset
        if (path / "demo.hdf5").is_file():  # as robosuite leaves it
            path = path / "demo.hdf5"
    of_folder = "zarr" if is_zarr_folder(path) else "other"
    kind = of_folder if path.is_dir() else kind_of_file(path)
    if kind != "other":
        return _read_members(stack.enter_context(_CONTAINERS[kind](path)), options, kind)
    if options.format not in (None, *_TABLES):
        raise _not_laid_out(options)
    return stack.enter_context(open_table(path, options))


def _read_members(root: Mapping[str, Any], options: ReadOptions, container: str) -> Dataset:
    if dataset := _first_match(_GROUPS, root, options):
        return dataset
    arrays, wanted = whole(root), options.format
    if dataset := _first_match(_ARRAYS, arrays, options):
        return dataset
    if container == "npy" and not options.columns:
        raise FormatError(
            f"it is a single .npy array, with no names for its parts; name its columns, as in "
            f'columns={{"obs": "array[0:2]", "action": "array[2]"}}, or {OPEN_IT_YOURSELF}'
        )
    may_be_ogbench = not wanted and container == "npz" and not options.columns.keys() & FLAG_ROLES
    if wanted == "ogbench" or (may_be_ogbench and ogbench.is_ogbench(arrays)):
        return _named("ogbench", ogbench.read_ogbench(arrays, options))
    if wanted == "episode-arrays" or (
        not wanted and episode_arrays.is_episode_arrays(arrays, options)
    ):
        return _named("episode-arrays", episode_arrays.read_episode_arrays(arrays, options))
    if wanted not in (None, "flat"):
        raise _not_laid_out(options)
    is_d4rl = isinstance(root, Group) and {"observations", "actions", "terminals"} <= arrays.keys()
    return _named("d4rl" if is_d4rl else "flat", read_flat(arrays, options))


def _first_match(layouts: dict[str, _Layout], source: Any, options: ReadOptions) -> Dataset | None:
    for name, layout in layouts.items():
        if options.format in (None, name) and layout.matches(source):
            return _named(name, layout.read(source, options))
    return None


def _named(name: str, dataset: Dataset) -> Dataset:
    return replace(dataset, format=name)


def _not_laid_out(options: ReadOptions) -> FormatError:
    return FormatError(
        f"it is not laid out as {options.format!r}; leave out format= to have it told"
    )
