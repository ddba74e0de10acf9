"""HDF5 files, through h5py. Nothing that lies in another file is read."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._casting import NUMERIC_KINDS
from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT, Encoded, Text, Unreadable, as_text, lone_text
from replaybank._formats.containers.files import MOST_MEMBERS, beyond_limits, reporting_damage
from replaybank._formats.containers.stored_rows import Hdf5File, PlainRows
from replaybank._frames import File, ImageRows, Source, is_encoded_image
from replaybank._nested import Nested
from replaybank._optional import require
from replaybank._store.schema import MOST_NESTING

_ELSEWHERE = Unreadable("is a link to another file, which is not followed")
_CHUNK_CACHE_BYTES = 32 << 20  # for each dataset being read, so that a chunk is unpacked once
_ROWS_WORTH_NOT_ZEROING, _FEWEST_IMAGE_BYTES = 10_000, 60
# Numbers and whole documents, which every episode has, and which take time to read.
_NO_LABEL = re.compile(r"id|seed|total_steps|rewards_.*|num_samples|model_file|ep_meta")
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)
_reading = functools.partial(reporting_damage, _DAMAGE)


@contextmanager
def open_hdf5(path: Path) -> Iterator["Group"]:
    h5py = require("h5py", extra="hdf5", purpose="reading HDF5")
    with _reading("the HDF5 file"):
        file = h5py.File(path, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES)
    with file:
        yield Group(_File(h5py, file, path), file, ())


class Group(Mapping[str, Any]):
    """An HDF5 group. Its Groups, Arrays and Unreadables are looked at only when asked for."""

    def __init__(self, file: "_File", group: Any, above: tuple[Any, ...]) -> None:
        self._file, self._group, self._above = file, group, above
        with _reading("the HDF5 file"):
            file.count(len(group))
            if len(above) > MOST_NESTING or group.id in above:
                raise FormatError(f"its groups go over {MOST_NESTING} deep")
            self._names = {str(name): name for name in group}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        key, file = self._names[name], self._file
        with _reading("the HDF5 file"):
            node = file.resolve(self._group, key)
            if isinstance(node, file.h5py.Group):
                return Group(file, node, (*self._above, self._group.id))
            return file.array(node)

    def attribute(self, name: str, of: str | None = None) -> Any:
        """An attribute of the group, or of one of its members."""
        with _reading(f"the attribute {name!r}"):
            node = self._group if of is None else self._file.resolve(self._group, self._names[of])
            return _plain(getattr(node, "attrs", {}).get(name))

    def attribute_names(self) -> list[str]:
        with _reading("the attributes"):
            return [name for name in self._group.attrs if isinstance(name, str)]

    def values_of(self, name: str) -> list[Any]:
        """A small dataset's text or numbers, which no Array would give."""
        with _reading(f"the dataset {name!r}"):
            node = self._file.resolve(self._group, self._names[name])
            if not self._file.is_local(node) or (node.size or 0) > MOST_MEMBERS:
                raise FormatError(f"{name!r} is not a short list of values in this file")
            if beyond_limits((node.size or 0,), node.dtype, self._file.size):
                raise FormatError(f"{name!r} declares more than the file can hold")
            return [_plain(value) for value in np.ravel(node[()])]


def whole(member: Any) -> Nested:
    """A member with all the groups beneath it opened, as nested dicts."""
    if isinstance(member, Group):
        return {name: whole(child) for name, child in member.items()}
    return member


def attribute(member: Any, name: str) -> Any:
    """A group's attribute, or None if it or its container has none."""
    return member.attribute(name) if isinstance(member, Group) else None


def text_attributes(member: Any) -> Iterator[tuple[str, Text]]:
    """A group's attributes that could be labels. One that cannot be read is none."""
    with suppress(FormatError):
        for name in member.attribute_names() if isinstance(member, Group) else ():
            value = None if _NO_LABEL.fullmatch(name) else member.attribute(name)
            if isinstance(value, str) and len(value) <= LONGEST_TEXT:
                yield name, lone_text(value)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else None


class _File:
    def __init__(self, h5py: Any, root: Any, path: Path) -> None:
        self.h5py, self.root, self.size = h5py, root, path.stat().st_size
        self._path, self._seen = path, 0

    @functools.cached_property
    def for_frames(self) -> tuple[File, Hdf5File, bool]:
        """The file as cameras know and read it, and whether OpenCV wrote its JPEGs, as ALOHA's."""
        file = File(self._path)
        has_lengths = self.root.get("compress_len", getlink=True) is not None
        with _reading("the attribute 'compress'"):
            is_alohas = has_lengths or _plain(self.root.attrs.get("compress")) == 1
        return file, Hdf5File(file.path), is_alohas

    def count(self, members: int) -> None:
        """Raises once more members were seen than the file can hold, as when links repeat them."""
        self._seen += members
        if self._seen > min(MOST_MEMBERS, max(1000, self.size // 8)):
            raise FormatError(
                f"its groups hold over {MOST_MEMBERS:,} members, or more than its size allows"
            )

    def resolve(self, group: Any, name: str) -> Any:
        """Follows soft links a part at a time, since one could pass through an external link."""
        node, parts, hops = group, [name], 0
        while parts and isinstance(node, self.h5py.Group):
            part = parts.pop(0)
            link = node.get(part, getlink=True)
            if isinstance(link, self.h5py.HardLink):
                node = node[part]
            elif isinstance(link, self.h5py.SoftLink) and (hops := hops + 1) <= MOST_NESTING:
                node = self.root if link.path.startswith("/") else node
                parts[:0] = [part for part in link.path.split("/") if part not in ("", ".")]
            else:
                return _ELSEWHERE if isinstance(link, self.h5py.ExternalLink) else None
        return None if parts else node

    def is_local(self, node: Any) -> bool:
        return isinstance(node, self.h5py.Dataset) and not (node.is_virtual or node.external)

    def array(self, node: Any) -> Any:
        if not self.is_local(node):
            elsewhere = node is _ELSEWHERE or isinstance(node, self.h5py.Dataset)
            return _ELSEWHERE if elsewhere else Unreadable("is not an array")
        is_text = self.h5py.check_string_dtype(node.dtype) is not None
        if is_text and node.shape == () and node.dtype.itemsize <= LONGEST_TEXT:
            return lone_text(node[()])
        if not node.shape:  # a lone value, or none at all
            is_number = node.shape is not None and node.dtype.kind in NUMERIC_KINDS
            return np.asarray(node[()] if is_number else 0)
        if refusal := beyond_limits(node.shape, node.dtype, self.size):
            return refusal
        if _holds_padded_images(node):
            return Encoded("holds images as bytes", _Dataset(self, node, as_bytes=True))
        if node.dtype.kind in NUMERIC_KINDS:
            return _Dataset(self, node)
        if is_text and node.shape[1:] in ((), (1,)):
            return as_text(_Dataset(self, node))
        reason = "holds text or ragged values, not numbers"
        if node.ndim == 1 and self.h5py.check_vlen_dtype(node.dtype) == np.uint8:
            return Encoded(reason, _Dataset(self, node))
        return Unreadable(reason)


def _holds_padded_images(node: Any) -> bool:
    """Whether each row is an image file, filled up to the longest one's length."""
    if node.dtype == np.uint8 and node.ndim == 2 and node.shape[1] > _FEWEST_IMAGE_BYTES:
        return node.shape[0] > 0 and all(map(is_encoded_image, node[:2, :8]))
    is_bytes = node.dtype.kind in "SV" and node.dtype.itemsize > _FEWEST_IMAGE_BYTES
    return (
        is_bytes and node.ndim == 1 and node.shape[0] > 0 and all(map(is_encoded_image, node[:2]))
    )


class _Dataset:
    """An HDF5 dataset that holds no handle until it is read, as a file can have a million."""

    def __init__(self, file: _File, dataset: Any, as_bytes: bool = False) -> None:
        self._file, self._name, self._open, self._as_bytes = file, dataset.name, None, as_bytes
        self.shape: tuple[int, ...] = dataset.shape[:1] if as_bytes else dataset.shape
        self.dtype: np.dtype[Any] = np.dtype(object) if as_bytes else dataset.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _reading(f"the dataset {self._name!r}"):
            if (dataset := self._open) is None:
                dataset = self._open = self._file.root[self._name]
            start, stop, _ = rows.indices(self.shape[0])
            if self._as_bytes:
                return np.fromiter(map(bytes, dataset[rows]), object)
            if stop - start < _ROWS_WORTH_NOT_ZEROING or dataset.id.get_offset() is None:
                return np.asarray(dataset[rows])
            # The rows lie in one piece, so every byte will be written.
            values = np.empty((stop - start, *self.shape[1:]), self.dtype)
            dataset.read_direct(values, np.s_[start:stop])
            return values

    def release(self) -> None:
        self._open = None

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        (file, _, bgr), (read, chunk) = self._file.for_frames, self._reading_later
        encoded = self.dtype.hasobject
        style = {"chunk": chunk, "encoded": encoded, "bgr": bgr and encoded, "depth": depth}
        return ImageRows(file, episode, read, start, stop, member=self._name, **style), slice(None)

    @functools.cached_property
    def _reading_later(self) -> tuple[Any, int]:
        """A function that reads any rows, and how many rows are unpacked together."""
        file, later, _ = self._file.for_frames
        with _reading(f"the dataset {self._name!r}"):
            dataset = self._file.root[self._name]
            offset, dtype = dataset.id.get_offset(), dataset.dtype
            is_plain = dataset.id.get_type().equal(self._file.h5py.h5t.py_create(dtype))
            if (
                offset is not None
                and is_plain
                and not dtype.hasobject
                and dataset.id.get_storage_size()
            ):
                return PlainRows(file.path, offset, dataset.shape[1:], dtype), 1
            is_packed = dataset.id.get_create_plist().get_nfilters() > 0
            return functools.partial(later.rows, self._name), dataset.chunks[0] if is_packed else 1
