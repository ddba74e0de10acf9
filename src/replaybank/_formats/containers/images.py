"""Rows of JPEG, PNG or TIFF bytes, and episodes of videos, as lazy arrays of pixels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from replaybank._errors import FormatError, MissingExtraError
from replaybank._formats.arrays import (
    Array,
    Encoded,
    RowDecoder,
    Unavailable,
    mapped,
    release,
    shapes_agree,
)
from replaybank._frames import (
    Camera,
    Clip,
    FrameReader,
    Request,
    Source,
    decode_image,
    is_encoded_image,
)

_Given = TypeVar("_Given")
_Made = TypeVar("_Made")
_ROWS_TO_FIND_AN_IMAGE = 1000


def starts_with_image(encoded: Array) -> bool:
    first = encoded[:1]
    release(encoded)
    return len(first) > 0 and is_encoded_image(first[0])


def as_images(name: str, member: Any) -> Any:
    """A member as images, if it holds any. Hugging Face keeps their bytes beside a path."""
    if isinstance(member, dict) and member.keys() == {"bytes", "path"}:
        images = as_images(name, member["bytes"])
        return member if images is member["bytes"] else images
    if not isinstance(member, Encoded) or not starts_with_image(member.rows):
        return member
    return or_unavailable(lambda: decoded(name, member.rows))


def or_unavailable(make: Callable[[], Any], kind: str = "skipped-observation") -> Any:
    """What `make` returns, or why not, so that a camera that cannot be read is left out."""
    try:
        return make()
    except MissingExtraError as error:
        return Unavailable(f"cannot be read, since {error}")
    except FormatError as error:
        return Unavailable(f"cannot be read, since {error}", kind)


def first_sound(make: Callable[[_Given], _Made], candidates: Iterable[_Given]) -> _Made:
    """What `make` gives for the first candidate that is not damaged, or else the first error."""
    failure = None
    for candidate in candidates:
        try:
            return make(candidate)
        except FormatError as error:
            failure = failure or error
    raise failure or FormatError("it is empty")


def decoded(name: str, encoded: Array, like: np.ndarray | None = None) -> Array:
    """Rows of bytes as images of the shape and dtype of `like`, or else of the first sound one."""
    if like is None:
        like = first_sound(
            lambda row: decode_image(encoded[row : row + 1][0], f"the first image in {name!r}"),
            range(min(encoded.shape[0], _ROWS_TO_FIND_AN_IMAGE)),
        )
        release(encoded)
    return mapped(encoded, _Images(name, like.shape, like.dtype))


@dataclass(frozen=True)
class _Images(RowDecoder):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape), self.dtype)
        for index, row in enumerate(rows):
            image = decode_image(row, f"an image in {self.name!r}")
            if not shapes_agree(image.shape, self.shape) or image.dtype != self.dtype:
                raise FormatError(
                    f"{self.name!r} should have {self.dtype} images of shape {self.shape}, but one "
                    f"is {image.dtype} of shape {image.shape}; leave it out with fields="
                )
            images[index] = image.reshape(self.shape)
        return images


class VideoFrames:
    """An episode's frames in a video, which the camera `like` has the shape of."""

    __slots__ = ("_clip", "_like", "dtype", "shape")
    is_encoded = True

    def __init__(self, clip: Clip, like: Camera) -> None:
        self._clip, self._like = clip, like
        self.shape, self.dtype = (clip.length, *like.shape), like.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return FrameReader().read([Request(self._like, self._like.add(self._clip)[rows])])[0]

    def frames(self, episode: Any, start: int, stop: int, depth: Any) -> tuple[Source, slice]:
        return self._clip.unblended() if depth else self._clip, slice(start, stop)
