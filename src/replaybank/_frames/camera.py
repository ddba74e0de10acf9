"""A camera: its sources, the references that stand for their frames, and its description."""

import contextlib
import itertools
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames.cache import entry_bytes
from replaybank._frames.sources import File, Size, Source, digest, explained, frame_name

_ROW_BITS = 32


class Camera:
    """Frames of one shape and dtype, those of `example`'s first at that size.

    A reference is a source's place, counted from 1, above a row's 32 bits. So 0 is padding.
    """

    def __init__(self, name: str, example: Source, size: Size | None = None) -> None:
        self.name, self.size = name, size and (int(size[0]), int(size[1]))
        self.sources: list[Source] = []
        try:
            (frame,) = example.decode([0], self.size)
        except Exception as error:
            raise explained(frame_name(example, 0), error) from error
        self.shape, self.dtype = frame.shape, frame.dtype.newbyteorder("=")
        self.frame_bytes, self._example = frame.nbytes, example

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Decoding imports libraries, which must not be left to threads: one would find a module
        # half imported, and a child forked meanwhile would wait for it for ever.
        with contextlib.suppress(Exception):  # a read will report it
            list(self._example.decode([0], self.size))

    def add(self, source: Source) -> np.ndarray:
        """The references of the source's rows."""
        self.sources.append(source)
        return np.arange(source.length, dtype=np.int64) + (len(self.sources) << _ROW_BITS)

    def locate(self, reference: int) -> tuple[Source, int]:
        place, row = divmod(reference, 1 << _ROW_BITS)
        if not 0 < place <= len(self.sources) or row >= self.sources[place - 1].length:
            raise FormatError(f"the camera {self.name!r} has no frame numbered {reference}")
        return self.sources[place - 1], row

    def conformed(self, frame: np.ndarray) -> np.ndarray:
        """The frame in this camera's shape, from which it may differ by axes of length 1."""
        if frame.shape == self.shape and frame.dtype == self.dtype:
            return frame
        fits = [n for n in frame.shape if n != 1] == [n for n in self.shape if n != 1]
        if not fits or frame.dtype.newbyteorder("=") != self.dtype:
            resize = "" if fits or self.size else "give them one size with image_size=, or "
            raise FormatError(
                f"{self.name!r} should have {self.dtype} images of shape {self.shape}, but this is "
                f"{frame.dtype} of shape {frame.shape}; {resize}leave it out with fields="
            )
        return frame.reshape(self.shape).astype(self.dtype)

    @property
    def cache_bytes(self) -> int:
        """The size of its part of a full cache."""
        return sum(source.length for source in self.sources) * entry_bytes(self.frame_bytes)

    def describe(self) -> dict[str, Any]:
        """JSON values that identify the frames behind its references, wherever the files are."""
        places: dict[File, int] = {}
        rows = [(places.setdefault(s.file, len(places)), s.settings()) for s in self.sources]
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "files": [{"name": file.name, "fingerprint": _fingerprint(file)} for file in places],
            "rows": digest(repr(rows).encode()),
        }

    def require_same(self, saved: Any) -> None:
        """Raises unless this is the camera that gave the description. Files may be renamed."""
        own = self.describe()
        try:
            cause = _difference(saved, own)
        except (LookupError, TypeError):
            cause = "its description is damaged"
        if cause:
            raise FormatError(f"the camera {self.name!r} is not the one that was saved: {cause}")


def _fingerprint(file: File) -> str:
    try:
        return file.fingerprint()
    except (OSError, FormatError) as error:
        raise explained(repr(file.name), error) from error


def _difference(saved: Any, own: dict[str, Any]) -> str | None:
    for before, now in itertools.zip_longest(saved["files"], own["files"]):
        if before is None:
            return f"the file {now['name']!r} is new"
        if now is None or before["fingerprint"] != now["fingerprint"]:
            is_there = len(own["files"]) >= len(saved["files"])
            return f"the file {before['name']!r} {'has changed' if is_there else 'is missing'}"
    if (saved["shape"], saved["dtype"]) != (own["shape"], own["dtype"]):
        return f"its frames had the shape {saved['shape']}, and now have {own['shape']}"
    return None if saved["rows"] == own["rows"] else "its episodes or their timestamps have changed"
