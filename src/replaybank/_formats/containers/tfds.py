"""The features of TensorFlow Datasets: what features.json declares, and a record's lazy arrays."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable, as_text
from replaybank._formats.containers.files import MOST_ROW_BYTES, beyond_limits, reporting_damage
from replaybank._formats.containers.images import or_unavailable
from replaybank._formats.containers.metadata import parse_json
from replaybank._formats.containers.tfrecord import (
    Numbers,
    Strings,
    read_bytes,
    row_bounds,
    unpacked,
)
from replaybank._frames import File, ImageRows, Source, decode_image, is_encoded_image
from replaybank._optional import require
from replaybank._store.schema import MOST_NESTING
from replaybank._system import pread

_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_OPEN = -1  # an axis whose length is not declared
_ANY_IMAGE = (_OPEN, _OPEN, _OPEN)
_BYTES_A_ROW_TO_KEEP = 8  # noting where each row lies could take as much
_RAGGED = Unreadable("has rows of different shapes")

Example = Mapping[str, Strings | Numbers]


@dataclass(frozen=True)
class TfdsFeature:
    """A leaf of features.json."""

    path: tuple[str, ...]
    encoding: str  # "none", "bytes", "zlib" or "image"; anything else cannot be read
    dtype: str
    shape: tuple[int, ...] = ()
    sequences: int = 0  # how many it lies in; an episode's steps are one
    is_optional: bool = False
    seen: list[tuple[int, ...]] = field(default_factory=list)  # its first image's shape, once read

    @property
    def key(self) -> str:
        return "/".join(self.path)


def features_of(declared: Any) -> list[TfdsFeature]:
    """The leaves of features.json."""
    with expecting_layout("features.json"):
        return list(_leaves(declared, (), 0))


@contextmanager
def expecting_layout(name: str) -> Iterator[None]:
    """Reports a JSON file that does not have the keys and types that TFDS gives it."""
    with reporting_damage((TypeError, ValueError, AttributeError, OverflowError), repr(name)):
        try:
            yield
        except KeyError as error:
            raise FormatError(f"{name!r} lacks a key {error}; fetch it again") from None


def _leaves(node: Any, path: tuple[str, ...], sequences: int) -> Iterator[TfdsFeature]:
    if len(path) + sequences > MOST_NESTING:
        raise FormatError(f"'features.json' is nested more than {MOST_NESTING} deep")
    kind, content = _kind_and_content(node)
    if kind == "featuresdict":
        is_plain = "type" in node and "proto_cls" not in node
        for name, member in (content if is_plain else content.get("features", {})).items():
            yield from _leaves(member, (*path, name), sequences)
        return
    if kind in ("sequence", "dataset"):
        yield from _leaves(content["feature"], path, sequences + 1)
        return
    shape = content.get("shape") or ()
    lengths = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    shape = tuple(_OPEN if length is None else max(int(length), _OPEN) for length in lengths)
    if kind in ("tensor", "scalar", "audio"):
        encoding, dtype = str(content.get("encoding") or "none").lower(), str(content["dtype"])
        yield TfdsFeature(path, encoding, dtype, shape, sequences, bool(content.get("optional")))
    elif kind in ("image", "labeledimage", "video"):
        dtype, frames = str(content.get("dtype") or "uint8"), kind == "video"
        yield TfdsFeature(path, "image", dtype, shape[frames:] or _ANY_IMAGE, sequences + frames)
    elif kind in ("text", "classlabel"):
        yield TfdsFeature(path, "none", "string" if kind == "text" else "int64", (), sequences)
    else:
        yield TfdsFeature(path, kind, "", (), sequences)


def _kind_and_content(node: Any) -> tuple[str, Any]:
    """In older files a feature is a class and a content. In newer, a key names its kind."""
    if "type" in node:
        kind = node["type"].rpartition(".")[2].lower()
        return kind, parse_json("'features.json'", node["content"])
    key = next((key for key, value in node.items() if isinstance(value, dict)), None)
    if key is None:
        raise ValueError(f"a feature has only {list(node)}")
    return key.replace("_", "").lower(), node[key]


def count_rows(feature: TfdsFeature, example: Example) -> int | None:
    """The number of steps that a feature of the steps has, if that can be told."""
    values = example.get(feature.key)
    if values is None or _OPEN in feature.shape or 0 in feature.shape:
        return None
    is_flat = feature.encoding == "none"
    return _length(values) // (math.prod(feature.shape) if is_flat else 1)


def member_of(feature: TfdsFeature, example: Example, rows: int, file: File) -> Any:
    """A feature's Array or Text of so many rows, or Unreadable, or None if optional and absent.

    It raises if the record does not have what is declared.
    """
    is_text = feature.dtype == "string"
    if feature.encoding not in ("none", "bytes", "zlib", "image") or not (
        is_text or _NUMBERS.fullmatch(feature.dtype)
    ):
        return Unreadable(f"is of a kind that is not read ({feature.dtype or feature.encoding})")
    if (found := _values(feature, example, rows)) is None or isinstance(found, Unreadable):
        return found
    values, outer, shape = found
    if 0 in (*outer, *shape):
        return Unreadable("is empty")
    wants_strings = is_text or feature.encoding != "none"
    if isinstance(values, Strings) != wants_strings and _length(values):
        raise FormatError(f"{feature.key!r} does not hold {feature.dtype}, as is declared")
    if feature.encoding == "none":
        shape = _filled(shape, _length(values) // math.prod(outer))
    if _length(values) != (needed := math.prod(outer + shape * (feature.encoding == "none"))):
        raise FormatError(
            f"{feature.key!r} has {_length(values):,} values, but {needed:,} are needed for "
            f"{rows:,} rows"
        )
    if isinstance(values, Numbers):
        return _numbers(feature, values, (*outer, *shape), file)
    if is_text and not shape and is_encoded_image(values.values[0]):
        feature, shape = replace(feature, encoding="image", dtype="uint8"), _ANY_IMAGE
    elif is_text:
        texts = values.values[:1] if len(set(values.values)) == 1 else values.values
        is_plain = needed == rows
        return as_text(np.array(texts, object)) if is_plain else Unreadable("holds lists of text")
    return or_unavailable(lambda: _encoded(replace(feature, shape=shape), values, outer, file))


def _values(feature: TfdsFeature, example: Example, rows: int) -> Any:
    """The values, the lengths of the sequences that they lie in, and the shape of each."""
    key, outer, shape = feature.key, [rows], feature.shape
    has_shapes = feature.encoding in ("bytes", "zlib") and shape.count(_OPEN) > 1
    key += "/value" * has_shapes
    flat = "/ragged_flat_values" * (feature.sequences > 1)
    if (values := example.get(key + flat)) is None:
        if feature.is_optional:
            return None
        raise FormatError(f"{feature.key!r} is missing")
    for level in range(feature.sequences - 1):
        if (lengths := _repeated(example, f"{key}/ragged_row_lengths_{level}", 1)) is None:
            return _RAGGED
        outer += lengths
    if feature.sequences and feature.path[0] != "steps":  # whose own length nothing else gives
        each = abs(math.prod(outer + [*shape] * (feature.encoding == "none")))
        outer.insert(1, _length(values) // max(each, 1))
    if has_shapes:
        if (stated := _repeated(example, f"{feature.key}/shape{flat}", len(shape))) is None:
            return _RAGGED
        shape = tuple(stated)
    return values, tuple(outer), shape


def _repeated(example: Example, key: str, width: int) -> list[int] | None:
    """The lengths that a feature repeats for every row, or None if they differ."""
    numbers = example.get(key)
    if not isinstance(numbers, Numbers) or numbers.are_floats or numbers.length % width:
        return None
    rows = unpacked(numbers.packed, False).reshape(-1, width)
    return rows[0].tolist() if (rows == rows[0]).all() and rows.min() >= 0 else None


def _length(values: Strings | Numbers) -> int:
    return values.length if isinstance(values, Numbers) else len(values.values)


def _filled(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The shape with an open axis as long as it takes to hold so many values."""
    length = size // abs(math.prod(shape))
    return tuple(max(length, 1) if axis == _OPEN else axis for axis in shape)


def _numbers(feature: TfdsFeature, numbers: Numbers, shape: tuple[int, ...], file: File) -> Any:
    dtype = np.dtype(feature.dtype)
    if numbers.are_floats != (dtype.kind == "f"):
        raise FormatError(f"{feature.key!r} does not hold {feature.dtype}, as is declared")
    if refusal := beyond_limits(shape, dtype, len(numbers.packed)):
        return refusal
    piece = _Piece(feature.key, "floats" if numbers.are_floats else "integers", shape[1:], dtype)
    if numbers.start is None or len(numbers.packed) <= _BYTES_A_ROW_TO_KEEP * shape[0]:
        return piece.rows(numbers.packed)
    return _Packed(file, piece, numbers.start, row_bounds(numbers, math.prod(shape[1:])))


def _encoded(feature: TfdsFeature, strings: Strings, outer: tuple[int, ...], file: File) -> Any:
    shape, first = feature.shape, strings.values[0]
    if feature.dtype == "string":
        return Unreadable("holds encoded text")
    dtype = np.dtype(feature.dtype)
    if feature.encoding == "image":
        require("PIL.Image", extra="images", purpose="decoding images")
        if _OPEN in shape and not feature.seen:
            image = np.atleast_3d(decode_image(first, f"the first image in {feature.key!r}"))
            feature.seen.append(image.shape if shape[-1] == _OPEN else image.shape[:2] + shape[-1:])
        shape = feature.seen[0] if feature.seen else shape
    elif _OPEN in shape:
        size = len(_inflated(first, MOST_ROW_BYTES) if feature.encoding == "zlib" else first)
        shape = _filled(shape, size // dtype.itemsize)
    sizes = np.fromiter(map(len, strings.values), np.int64)
    if refusal := beyond_limits((*outer, *shape), dtype, int(sizes.sum())):
        return refusal
    spans = np.stack([strings.starts, strings.starts + sizes], -1).reshape(*outer, 2)
    return _Pieces(file, _Piece(feature.key, feature.encoding, shape, dtype), spans)


def _inflated(data: bytes, most: int) -> bytes:
    with reporting_damage((zlib.error,), "a tensor"):
        return zlib.decompressobj().decompress(data, most + 1)


@dataclass(frozen=True, slots=True)
class _Piece:
    """How some bytes of a feature turn into an array."""

    key: str
    encoding: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def rows(self, packed: bytes) -> np.ndarray:
        """Any number of rows of packed numbers. TFDS keeps all floats as float32."""
        with np.errstate(all="ignore"):
            values = unpacked(packed, self.encoding == "floats").astype(self.dtype)
        return values.reshape(-1, *self.shape)

    def __call__(self, data: bytes) -> np.ndarray:
        if self.encoding == "image":
            return self._with_channels(np.atleast_3d(decode_image(data, "its image")))
        size = math.prod(self.shape) * self.dtype.itemsize
        data = _inflated(data, size) if self.encoding == "zlib" else data
        if len(data) != size:
            raise FormatError(f"a row is not the {size:,} bytes of the shape {self.shape}")
        values = np.frombuffer(data, np.uint8)
        return (values != 0 if self.dtype == bool else values.view(self.dtype)).reshape(self.shape)

    def _with_channels(self, image: np.ndarray) -> np.ndarray:
        """The image as TensorFlow decodes it, to the declared channels and dtype."""
        channels = self.shape[-1]
        if self.dtype == np.float32 and image.dtype == np.uint8 and image.shape[2] == 4:
            return np.ascontiguousarray(image).view("<f4")  # a float's four bytes are a pixel
        if channels == 3 and image.shape[2] != 3:
            image = image[..., :3] if image.shape[2] == 4 else image[..., :1].repeat(3, 2)
        if self.dtype == np.uint16 and image.dtype == np.int32:  # as old Pillows give 16 bits
            image = image.astype(np.uint16)
        if (image.dtype, image.shape[2]) != (self.dtype, channels):
            raise FormatError(
                f"it has {image.shape[2]} channels of {image.dtype}, but {channels} of "
                f"{self.dtype} are declared"
            )
        return image


class _Stored(ABC):
    """Rows that stay in the file. They pickle, and can be read in any thread."""

    __slots__ = ("_file", "_piece", "_start", "dtype", "shape")
    shape: tuple[int, ...]

    def __init__(self, file: File, piece: _Piece, start: int, outer: tuple[int, ...]) -> None:
        self._file, self._piece, self._start = file, piece, start
        self.shape, self.dtype = (*outer, *piece.shape), piece.dtype

    @property
    def is_encoded(self) -> bool:
        return self._piece.encoding == "image" and len(self.shape) == 4

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        style = {"member": f"{self._piece.key} at {self._start}", "encoded": False, "depth": depth}
        return ImageRows(self._file, episode, self._each, start, stop, **style), slice(None)

    @abstractmethod
    def __getitem__(self, rows: slice) -> np.ndarray: ...

    def _each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        return (self[row : row + 1][0] for row in rows.tolist())


class _Packed(_Stored):
    """Rows of numbers, one after another."""

    __slots__ = ("_bounds",)

    def __init__(self, file: File, piece: _Piece, start: int, bounds: range | np.ndarray) -> None:
        super().__init__(file, piece, start, (len(bounds) - 1,))
        self._bounds = bounds

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, stop = (
            self._start + int(self._bounds[at]) for at in rows.indices(self.shape[0])[:2]
        )
        return self._piece.rows(read_bytes(self._file.path, first, max(stop, first)))


class _Pieces(_Stored):
    """Rows of images or tensors, each a string of bytes with a start and a stop in `spans`."""

    __slots__ = ("_spans",)

    def __init__(self, file: File, piece: _Piece, spans: np.ndarray) -> None:
        super().__init__(file, piece, int(spans.flat[0]), spans.shape[:-1])
        self._spans = spans

    def __getitem__(self, rows: slice) -> np.ndarray:
        spans, piece = self._spans[rows], self._piece
        values = np.empty((math.prod(spans.shape[:-1]), *piece.shape), self.dtype)
        try:
            for at, value in enumerate(self._decoded(spans)):
                if value.shape != piece.shape:
                    raise FormatError(f"an image has the shape {value.shape}, not {piece.shape}")
                values[at] = value
        except FormatError as error:
            raise FormatError(
                f"in {piece.key!r} of {self._file.name!r}, {error}; leave it out with fields="
            ) from error
        return values.reshape(len(spans), *self.shape[1:])

    def _each(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if self._spans.ndim == 2:  # an image of another size may yet be resized
            return self._decoded(self._spans[rows])
        return super()._each(rows)

    def _decoded(self, spans: np.ndarray) -> Iterator[np.ndarray]:
        with open(self._file.path, "rb", buffering=0) as file:
            for start, stop in spans.reshape(-1, 2).tolist():
                yield self._piece(pread(file.fileno(), stop - start, start))
