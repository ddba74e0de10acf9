"""Zarr folders and zips, versions 2 and 3, through the zarr package."""

import functools
import math
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from replaybank._casting import NUMERIC_KINDS
from replaybank._errors import FormatError
from replaybank._formats.arrays import Forwards, Unreadable, as_text
from replaybank._formats.containers.files import (
    MOST_METADATA_BYTES,
    beyond_limits,
    nest_by_slashes,
    reporting_damage,
)
from replaybank._formats.containers.metadata import parse_json
from replaybank._formats.containers.stored_rows import ZarrRows, chunk_keys
from replaybank._formats.diagnostics import Diagnostics
from replaybank._frames import File, ImageRows, Source
from replaybank._nested import Fields
from replaybank._optional import require

_DESCRIPTIONS = (".zarray", "zarr.json")
_NOT_CHUNKS = (*_DESCRIPTIONS, ".zattrs", ".zgroup")
# An array names its codecs, and one of those on offer unpickles.
_SAFE_CODECS = frozenset(
    (
        *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta", "packbits"),
        *("bytes", "transpose", "sharding_indexed", "crc32", "crc32c", "adler32", "fletcher32"),
        *("astype", "bitround", "quantize", "fixedscaleoffset", "vlen-utf8"),
    )
)
_reading = functools.partial(reporting_damage, (Exception,))  # each codec has errors of its own


def is_zarr_folder(folder: Path) -> bool:
    marks = (".zgroup", "zarr.json", "meta/episode_ends")
    return any((folder / mark).exists() for mark in marks)


@contextmanager
def open_zarr(path: Path, diagnostics: Diagnostics) -> Iterator[Fields]:
    storage = require("zarr.storage", extra="zarr", purpose="reading zarr")
    root: Path | zipfile.Path
    with ExitStack() as stack:
        with _reading("the zarr store"):
            if path.is_dir():
                store, root = storage.LocalStore(path, read_only=True), path
                files = (file for file in path.rglob("*") if file.is_file())
                sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                store, root = storage.ZipStore(path, mode="r"), zipfile.Path(archive)
                stack.callback(lambda: hasattr(store, "_zf") and store.close())
                sizes = {e.filename: e.file_size for e in archive.infolist() if not e.is_dir()}
            members = _members(_Store(store, path, sizes, diagnostics), root)
        if not members:
            raise FormatError(
                "it looks like a zarr store but describes no arrays; copy it again with its "
                "hidden files (.zarray, .zgroup)"
            )
        yield nest_by_slashes(members)


class _Store(NamedTuple):
    opened: Any
    path: Path
    sizes: dict[str, int]  # of its files
    diagnostics: Diagnostics


def _members(store: _Store, root: Any) -> dict[str, Any]:
    sizes = store.sizes
    chunks: Counter[str] = Counter()  # by each folder above them
    for file in map(PurePosixPath, sizes):
        if file.name not in _NOT_CHUNKS:
            chunks.update(map(str, file.parents))
    members, total = {}, sum(sizes.values())
    for file in sorted(PurePosixPath(name) for name in sizes if name.endswith(_DESCRIPTIONS)):
        if sizes[str(file)] > MOST_METADATA_BYTES:
            raise FormatError(f"{str(file)!r} is over the limit of {MOST_METADATA_BYTES >> 20} MiB")
        description = parse_json(repr(str(file)), (root / str(file)).read_bytes())
        if "shape" in description and (name := str(file.parent)) != ".":
            members[name] = _member(store, name, description, chunks[name], total)
    return members


def _member(store: _Store, name: str, description: Any, chunks: int, store_bytes: int) -> Any:
    if unsafe := set(_codecs(description)) - _SAFE_CODECS:
        return Unreadable(f"is encoded with {min(unsafe)!r}, which is never run")
    zarr = require("zarr", extra="zarr", purpose="reading zarr")
    with _reading(f"the array {name!r}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about codecs outside the specification
        version = description.get("zarr_format")
        array = zarr.open_array(store.opened, path=name, mode="r", zarr_format=version)
    # NumPy 1 has no type for strings of any length, so Zarr gives them as objects.
    is_utf8 = type(array.metadata.dtype).__name__ == "VariableLengthUTF8"
    is_text = (array.dtype.kind in "SUT" or is_utf8) and array.ndim == 1
    if array.dtype.kind not in NUMERIC_KINDS and not is_text:
        return Unreadable(f"holds {array.dtype}, not numbers")
    if not array.shape:
        return np.empty(())
    block = array.shards or array.chunks
    for shape in (array.shape, block):
        if refusal := beyond_limits(shape, array.dtype, store_bytes):
            return refusal
    expected = math.prod(-(-size // step) for size, step in zip(array.shape, block, strict=True))
    if expected > max(1000, 100 * chunks):
        return Unreadable(f"has only {chunks:,} of its {expected:,} chunks; fetch it again")
    rows = _Array(store, name, array, expected - chunks)
    forwards = Forwards(rows, lambda row: row - row % array.chunks[0])
    return as_text(forwards) if is_text else forwards


def _codecs(node: Any, listed: bool = False) -> Iterator[str]:
    """The codecs that a description names anywhere, as inside a shard's configuration."""
    if isinstance(node, list):
        for item in node:
            yield from _codecs(item, listed)
    elif isinstance(node, dict):
        if listed:
            yield from (str(node[k]).removeprefix("numcodecs.") for k in {"id", "name"} & {*node})
            inner = node.get("configuration")
            if isinstance(inner, dict) and "id" in inner:
                yield str(inner["id"])
        for key in node.keys() - {"attributes"}:
            yield from _codecs(
                node[key], key in ("compressor", "filters", "codecs", "index_codecs")
            )
    elif listed and node is not None:
        yield str(node)


class _Array:
    """Reads whole chunks and keeps the last of them, so that each is unpacked once."""

    def __init__(self, store: _Store, name: str, array: Any, missing_chunks: int) -> None:
        self._store, self._name, self._array, self._missing = store, name, array, missing_chunks
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype[Any] = array.dtype
        self._first, self._kept = 0, np.empty((0, *self.shape[1:]), self.dtype)

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        self._report_missing()
        file, read = self._reading_later
        style = {"chunk": self._array.chunks[0], "encoded": False, "depth": depth}
        return ImageRows(file, episode, read, start, stop, member=self._name, **style), slice(None)

    @functools.cached_property
    def _reading_later(self) -> tuple[File, ZarrRows]:
        path, name, array = self._store.path.absolute(), self._name, self._array
        keys = chunk_keys(array, 0, self.shape[0])
        absent = frozenset(key for key in keys if f"{name}/{key}" not in self._store.sizes)
        file = File(path / name, name) if path.is_dir() else File(path)
        return file, ZarrRows(path, name, array.metadata.zarr_format, file, absent)

    def _report_missing(self) -> None:
        if self._missing > 0:
            self._store.diagnostics.report(
                "missing-chunks",
                f"{self._missing:,} chunks of {self._name!r} are absent, and were read as "
                f"{self._array.fill_value}",
                "unless it was written with Zarr 3, which leaves out such chunks on purpose, the "
                "copy is incomplete; fetch it again",
            )
            self._missing = 0

    def __getitem__(self, rows: slice) -> np.ndarray:
        self._report_missing()
        start, stop, _ = rows.indices(self.shape[0])
        step, after = self._array.chunks[0], self._first + len(self._kept)
        if not self._first <= start <= after:
            self._first = after = start - start % step
            self._kept = self._kept[:0]
        if stop > after:
            with _reading(f"the array {self._name!r}"):
                more = self._array[after : stop + -stop % step]
            keep_from = min(start, after)
            self._kept = np.concatenate([self._kept[keep_from - self._first :], more])
            self._first = keep_from
        return self._kept[start - self._first : stop - self._first]
