"""TFRecord files of `tf.Example`s, without TensorFlow.

A record is read whole once, to verify it and to note where its values lie. After that only the
bytes of the rows that are wanted are read.
"""

import functools
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames import File
from replaybank._optional import require
from replaybank._system import pread

_MOST_RECORD_BYTES = (1 << 31) - 1  # which is protobuf's own limit
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_BYTES_TO_SEEK_BY = 32
_GZIP, _LFS = b"\x1f\x8b\x08", b"version http"
# tf.Example's messages. A field is a name, a type or another message, and whether it repeats.
_MESSAGES = {
    "Strings": [("value", "TYPE_BYTES", True)],
    "Floats": [("value", "TYPE_FLOAT", True)],
    "Integers": [("value", "TYPE_INT64", True)],
    "Feature": [(name.lower(), name, False) for name in ("Strings", "Floats", "Integers")],
    "Entry": [("key", "TYPE_STRING", False), ("feature", "Feature", False)],
    "Features": [("entries", "Entry", True)],  # a map, in the order of the file
    "Example": [("features", "Features", False)],
}


class Strings(NamedTuple):
    """A feature's strings of bytes, and where each starts in the file."""

    values: list[bytes]
    starts: np.ndarray


class Numbers(NamedTuple):
    """A feature's numbers, packed, and where they start in the file unless it has them apart."""

    are_floats: bool
    length: int
    packed: bytes
    start: int | None


class Shard:
    """A file of records. Damage to one that hides where the next starts spoils the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def file(self) -> File:
        return File(self.path)

    def __len__(self) -> int:
        """The number of records, counting one at which the file is damaged."""
        bounds, damage = self._index
        return len(bounds) - (damage is None)

    def example(self, at: int) -> dict[str, Strings | Numbers]:
        """A record's features by their keys, once its checksum is verified."""
        bounds, damage = self._index
        if at + 1 >= len(bounds):
            raise FormatError(damage or f"the file ends after {len(self):,} records")
        start, stop = bounds[at] + _HEADER.size, bounds[at + 1] - _CHECKSUM.size
        data = read_bytes(self.file.path, start, stop)
        if _CHECKSUM.pack(_checksum(data)) != read_bytes(self.file.path, stop, bounds[at + 1]):
            raise FormatError("its checksum is wrong")
        try:
            example = _messages().Example.FromString(data)
        except (_messages().DecodeError, UnicodeDecodeError):
            raise FormatError("it is not a tf.Example") from None
        example.DiscardUnknownFields()
        return dict(_located(example, _Finder(data, start)))

    @functools.cached_property
    def _index(self) -> tuple[list[int], str | None]:
        """Where each whole record starts and the last one stops, and what is wrong after that."""
        bounds = [0]
        with open(self.file.path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            while bounds[-1] < size:
                header = pread(file.fileno(), _HEADER.size, bounds[-1])
                if damage := _damage_to(header, size - bounds[-1]):
                    return bounds, f"{damage}, from byte {bounds[-1]:,} on"
                bounds.append(bounds[-1] + _record_bytes(header))
        return bounds, None


def _record_bytes(header: bytes) -> int:
    return int(_HEADER.size + _HEADER.unpack(header)[0] + _CHECKSUM.size)


def _damage_to(header: bytes, bytes_left: int) -> str | None:
    if len(header) < _HEADER.size:
        return "the file is cut off"
    length, checksum = _HEADER.unpack(header)
    if _checksum(header[:8]) != checksum:
        if header.startswith(_GZIP):
            return "the file is compressed with gzip, and must be unpacked"
        if header.startswith(_LFS):
            return "the file is a Git LFS pointer, which git lfs pull replaces with the data"
        return "the checksum of a record's length is wrong"
    if length > _MOST_RECORD_BYTES:
        return f"a record declares {length:,} bytes, over the limit of 2 GiB"
    return "the file is cut off" if _record_bytes(header) > bytes_left else None


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as TFRecords store it."""
    crc: int = require("google_crc32c", extra="rlds", purpose="reading RLDS").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_bytes(path: str, start: int, stop: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(stop - start)
    if len(data) < stop - start:
        raise FormatError(f"{os.path.basename(path)!r} was cut off meanwhile; load it again")
    return data


class _Finder:
    """Finds the values of a record in its bytes, since protobuf does not say where they were.

    They come in order, so the search is brief. Any place that has the same bytes will do.
    """

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start, self._passed = data, start, 0

    def __call__(self, value: bytes) -> int | None:
        data = self._data
        at = data.find(value[:_BYTES_TO_SEEK_BY], self._passed)
        if at >= 0 and not data.startswith(value, at):
            at = data.find(value, at)
        if at < 0 and (at := data.find(value)) < 0:
            return None
        self._passed = at + len(value)
        return self._start + at


def _located(example: Any, find: _Finder) -> Iterator[tuple[str, Strings | Numbers]]:
    for entry in example.features.entries:
        feature = entry.feature
        if numbers := next((own for own in (feature.floats, feature.integers) if own.value), None):
            (packed,) = _messages().Strings.FromString(numbers.SerializeToString()).value
            are_floats = bool(feature.floats.value)
            yield entry.key, Numbers(are_floats, len(numbers.value), packed, find(packed))
        else:
            values = list(feature.strings.value)
            yield entry.key, Strings(values, np.array(list(map(find, values)), np.int64))


def unpacked(packed: bytes, are_floats: bool) -> np.ndarray:
    if are_floats:
        return np.frombuffer(packed, "<f4")
    if packed.isascii():  # so each takes one byte
        return np.frombuffer(packed, np.uint8)
    # Packed numbers are framed as one string is.
    framed = _messages().Strings(value=[packed]).SerializeToString()
    return np.array(_messages().Integers.FromString(framed).value, np.int64)


def row_bounds(numbers: Numbers, per_row: int) -> range | np.ndarray:
    """Where each row of so many numbers starts among the packed bytes, and the last one stops."""
    size = len(numbers.packed)
    if numbers.are_floats or size == numbers.length:
        return range(0, size + 1, per_row * size // numbers.length)
    last_bytes = np.flatnonzero(np.frombuffer(numbers.packed, np.uint8) < 0x80)
    return np.append(0, last_bytes[per_row - 1 :: per_row] + 1)


@functools.cache
def _messages() -> Any:
    """The classes of the messages, built here since generated code is tied to a version."""
    descriptors, pools, factory, message = (
        require(f"google.protobuf.{name}", extra="rlds", purpose="reading RLDS")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "message")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, (field, kind, repeats) in enumerate(fields, 1):
            typed = {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            described.field.add(
                name=field,
                number=number,
                label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL",
                **(typed if kind in _MESSAGES else {"type": kind}),
            )
    pool = pools.DescriptorPool()
    pool.Add(file)
    found = {name: factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}
    return SimpleNamespace(**found, DecodeError=message.DecodeError, pool=pool)
