"""The arguments of `load` that bear on cameras, and what `load` checks and says because of them."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaybank._arguments import as_list, truth_value, whole_number
from replaybank._errors import InputError, InputTypeError, OutOfMemoryError, warn
from replaybank._formats.arrays import shapes_agree
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._frames import Cache, Size
from replaybank._paths import as_path
from replaybank._store.backing import available_memory
from replaybank._store.cameras import Cameras
from replaybank._store.storage import in_units

_LONGEST_SIDE, _MOST_THREADS = 8192, 1024


def with_camera_options(
    options: ReadOptions, image_size: Any, lazy: Any, cache: Any, cache_limit: Any, threads: Any
) -> ReadOptions:
    """The options with these arguments of `load`, checked."""
    if cache_limit is not None:
        if cache is None:
            raise InputError("cache_limit needs cache=, the folder that it limits")
        cache_limit = whole_number("cache_limit", cache_limit, 0, 2**62)
    if cache is not None:
        folder = as_path("cache", cache)
        if folder.exists() and not folder.is_dir():
            raise InputError(f"cache must be a folder, but {folder} is a file")
        cache = Cache(folder, cache_limit)
    return replace(
        options,
        image_size=checked_image_size(image_size),
        lazy=truth_value("lazy", lazy) or cache is not None,
        cache=cache,
        threads=None if threads is None else whole_number("threads", threads, 1, _MOST_THREADS),
    )


def checked_image_size(image_size: Any) -> Size | dict[str, Size] | None:
    def checked(size: Any) -> Size:
        sides = None if isinstance(size, set | Mapping) else as_list(size)
        if sides is None or len(sides) != 2:
            raise InputTypeError(
                f"image_size must be (height, width), or a dict of those by camera, not {size!r}"
            )
        height, width = (whole_number("image_size", side, 1, _LONGEST_SIDE) for side in sides)
        return height, width

    if isinstance(image_size, Mapping):
        return {str(name): checked(size) for name, size in image_size.items()}
    return None if image_size is None else checked(image_size)


def fit_shapes(cameras: Cameras, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Adds or drops axes of length 1, so that the frames have these shapes."""
    for name, shape in shapes.items():
        if name in cameras and shapes_agree(cameras[name].shape, shape):
            cameras[name].shape = shape


def require_memory(dataset: Dataset, steps: int) -> None:
    """Raise, before any is decoded, if frames that could stay in their files will not fit."""
    needed = dataset.lazy_bytes * min(steps, dataset.steps)
    if needed and needed > (free := available_memory()):
        raise OutOfMemoryError(
            f"the frames need {in_units(needed)} of memory, but {in_units(free)} is free; leave "
            "them in their files with lazy=True, or make them smaller with image_size="
        )


def warn_of_images_in_memory(dataset: Dataset) -> None:
    if names := dataset.images_in_memory:
        warn(
            f"{', '.join(map(repr, names))} cannot stay in the file, and will be loaded whole. "
            "Only videos, encoded images and whole arrays with a row a step in HDF5 or zarr can; "
            "for the others, see compress= and directory="
        )


def announce_cache(cameras: Cameras, cache: Cache, aloud: bool) -> None:
    """Says how much of the cache these cameras will take, and warns if its disk lacks the room."""
    size, folder = cameras.cache_bytes, cache.folder
    cache.expect(size)
    if aloud and sys.stderr is not None:
        is_capped = cache.limit is not None and cache.limit < size
        capped = f", of which cache_limit= allows {in_units(cache.limit or 0)}" * is_capped
        print(
            f"A full cache of frames in {folder} takes {in_units(size)}{capped}.", file=sys.stderr
        )
