"""A file, folder or dict, opened as a tree of lazy arrays whatever kind it is."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import FormatError, InputError
from replaybank._formats.arrays import PICKLED_OBJECTS, Unreadable, as_text
from replaybank._formats.columns import names_a_task
from replaybank._formats.containers.episode_files import EpisodeFiles
from replaybank._formats.containers.files import NOTE, kind_of_file
from replaybank._formats.containers.hdf5 import attribute, open_hdf5, text_attributes, whole
from replaybank._formats.containers.npz import npz_note, open_npy, open_npz
from replaybank._formats.containers.zarr import is_zarr_folder, open_zarr
from replaybank._formats.diagnostics import Diagnostics
from replaybank._nested import Fields, Nested, children, dotted
from replaybank._store.schema import MOST_NESTING


class Container:
    """What a layout is shown. Nothing is opened until asked for, and then it stays open on `stack`.

    A layout with files of its own kind uses only `path` or `folder`.
    """

    def __init__(
        self, source: Path | Mapping[str, Any], stack: ExitStack, diagnostics: Diagnostics
    ) -> None:
        self.stack, self._source, self._diagnostics = stack, source, diagnostics
        self.path = source if isinstance(source, Path) else None
        self.folder = self.path if self.path and self.path.is_dir() else None
        if self.folder and (self.folder / "demo.hdf5").is_file():  # as robosuite leaves it
            self._source = self.folder / "demo.hdf5"

    def open(self, path: Path, stack: ExitStack | None = None) -> "Container":
        """Another file of the same dataset, which is closed with this one unless given a stack."""
        return Container(path, stack or self.stack, self._diagnostics)

    @functools.cached_property
    def episode_files(self) -> EpisodeFiles | None:
        """The path taken as a folder of episodes or as one of them, if it holds any arrays."""
        if self.path is None or self._source != self.path or not (self.folder or self.kind):
            return None
        files = EpisodeFiles(self, self.path, self._diagnostics)
        return files if files.paths else None

    @functools.cached_property
    def kind(self) -> str | None:
        """One of "dict", "hdf5", "npz", "npy" and "zarr"; None if it holds no named arrays."""
        if not isinstance(self._source, Path):
            return "dict"
        if self._source.is_dir():
            return "zarr" if is_zarr_folder(self._source) else None
        return kind_of_file(self._source)

    @functools.cached_property
    def members(self) -> Mapping[str, Any]:
        """The top of the tree. An HDF5 file's groups are looked into only when asked for."""
        if not isinstance(self._source, Path):
            return _arrays_of_dict(self._source)
        if self.kind is None:
            return {}
        with_reports = functools.partial(open_zarr, diagnostics=self._diagnostics)
        openers: Any = {"hdf5": open_hdf5, "npz": open_npz, "npy": open_npy, "zarr": with_reports}
        members: Mapping[str, Any] = self.stack.enter_context(openers[self.kind](self._source))
        return members

    @functools.cached_property
    def arrays(self) -> Fields:
        """The whole tree, as nested dicts of Arrays and Unreadables."""
        arrays: Fields = whole(self.members)
        tasks = {name: text for name, text in text_attributes(self.members) if names_a_task(name)}
        return arrays | {name: text for name, text in tasks.items() if name not in arrays}

    @property
    def note(self) -> Any:
        """The JSON in which an export to HDF5 or .npz keeps its labels and info, or None."""
        if isinstance(self._source, Path) and self.kind == "npz":
            return npz_note(self._source)
        return attribute(self.members, NOTE) if self.kind == "hdf5" else None


def episode_group(name: str, member: Any) -> Fields:
    """The arrays of a member that should hold one episode."""
    if not isinstance(member, Mapping):
        raise FormatError(f"the episode {name!r} {getattr(member, 'reason', 'is not a group')}")
    arrays = dict(whole(member))
    return arrays | {key: text for key, text in text_attributes(member) if key not in arrays}


def _arrays_of_dict(data: Mapping[Any, Any]) -> Fields:
    def convert(name: str, value: Any, depth: int) -> Nested:
        pairs = children(value)
        if pairs is None:
            try:
                return as_numbers(name, value)
            except InputError:
                return _strings(value) or Unreadable("is not a rectangular array of numbers")
        if depth > MOST_NESTING:
            raise FormatError(f"it is nested more than {MOST_NESTING} deep")
        members = {key: convert(dotted(name, key), child, depth + 1) for key, child in pairs}
        return tuple(members.values()) if isinstance(value, tuple) else members

    def member(key: Any) -> Nested:
        try:
            value = data[key]
        except ValueError:  # what np.load's own mapping raises
            return PICKLED_OBJECTS
        return convert(str(key), value, 1)

    return {str(key): member(key) for key in data.keys()}  # noqa: SIM118, a TensorDict


def _strings(value: Any) -> Unreadable | None:
    """The value as Text, if it is a string or a column of them."""
    try:
        cells = np.asarray(value, object)
    except (ValueError, TypeError, RuntimeError):
        return None
    kinds = set(map(type, cells.flat)) - {type(None)}
    if cells.size not in (1, *cells.shape[:1]) or not all(
        issubclass(k, str | bytes) for k in kinds
    ):
        return None
    return as_text(cells.reshape(-1)) if kinds else None
