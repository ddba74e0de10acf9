"""A camera: its sources, the references that stand for their frames, and its description."""

import contextlib
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._frames.cache import entry_bytes
from replaybank._frames.sources import Size, Source, digest, explained, frame_name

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
        """JSON values that are equal if references give the same frames, wherever the files are."""
        files = {}
        for file in dict.fromkeys(source.file for source in self.sources):
            try:
                files[file.name] = {"bytes": file.size, "fingerprint": file.fingerprint()}
            except (OSError, FormatError) as error:
                raise explained(repr(file.name), error) from error
        rows = [(source.file.name, source.settings()) for source in self.sources]
        return {
            "shape": list(self.shape),
            "dtype": self.dtype.name,
            "files": files,
            "rows": digest(repr(rows).encode()),
        }

    def require_same(self, saved: Any) -> None:
        """Raises unless this is the camera that gave the description."""
        if (own := self.describe()) == saved:
            return
        saved = saved if isinstance(saved, dict) else {}
        files = saved["files"] if isinstance(saved.get("files"), dict) else {}
        changed = (n for n in [*files, *own["files"]] if files.get(n) != own["files"].get(n))
        if (name := next(changed, None)) is not None:
            cause = f"the file {name!r} {'has changed' if name in own['files'] else 'is missing'}"
        elif (saved.get("shape"), saved.get("dtype")) != (own["shape"], own["dtype"]):
            cause = f"its frames had the shape {saved.get('shape')}, and now have {own['shape']}"
        else:
            cause = "its episodes or their timestamps have changed"
        raise FormatError(f"the camera {self.name!r} is not the one that was saved: {cause}")
