"""Opens demonstrations and offline data."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from replaybank._arguments import one_of, whole_number
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import FormatError, InputError, InputTypeError
from replaybank._formats.arrays import arrays_of_dict
from replaybank._formats.columns import checked_columns
from replaybank._formats.containers import open_arrays
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.flat import read_flat
from replaybank._formats.imitation import is_imitation, read_imitation
from replaybank._formats.loader import fill
from replaybank._formats.saved_buffer import load_saved
from replaybank._nested import Fields
from replaybank._paths import as_path
from replaybank._store.buffer import Buffer
from replaybank._store.reading import field_names
from replaybank._store.spaces import spaces_of, time_limit_of


def _read_any(arrays: Fields, options: ReadOptions) -> Dataset:
    return (read_imitation if is_imitation(arrays) else read_flat)(arrays, options)


_READERS: dict[str | None, Callable[[Fields, ReadOptions], Dataset]] = {
    None: _read_any,
    "flat": read_flat,
    "d4rl": read_flat,
    "npz": _read_any,
    "imitation": read_imitation,
}


def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    like: Any = None,
    capacity: int | None = None,
    format: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    time_limit: int | None = None,
    fields: Iterable[str] | None = None,
    **buffer_options: Any,
) -> Buffer:
    """A buffer of the episodes in a file, a dict of arrays or a checkpoint. Nothing is unpickled.

    Args:
        like: as for Buffer. An environment also supplies `time_limit`.
        capacity: without it the buffer is just large enough, and refuses further steps.
        format: told by content unless given.
        columns: from this library's field names (dotted when nested) to the file's, or to None
            to ignore what would be found by name.
        time_limit: a flag that does not say how an episode ended is a truncation after exactly
            this many steps, and otherwise a termination.
        fields: the file's other arrays to keep as extra fields; all by default.
        buffer_options: `frame_stack`, `compress` and `directory`, as for Buffer.

    >>> steps = {"obs": [0, 1], "acts": [5, 6], "rews": [0, 1], "next_obs": [1, 2], "dones": [0, 1]}
    >>> load(steps).episodes[0].terminated
    array([False,  True])
    """
    one_of("format", format, _READERS)
    for option in buffer_options.keys() - inspect.signature(Buffer).parameters.keys():
        raise InputTypeError(f"load has no option {option!r}")
    if not isinstance(path, Mapping | str | os.PathLike):
        raise InputTypeError(f"load takes a path or a dict of arrays, not {type(path).__name__}")
    if capacity is not None:
        capacity = whole_number("capacity", capacity)
    action_space = None if like is None or isinstance(like, Buffer) else spaces_of(like)[1]
    limit = time_limit_of(like) if time_limit is None else whole_number("time_limit", time_limit)
    options = ReadOptions(checked_columns(columns), field_names(fields), limit)
    if not isinstance(path, Mapping) and is_checkpoint(as_path("path", path)):
        for name, given in {
            "format": format,
            "columns": columns,
            "time_limit": time_limit,
            "fields": fields,
        }.items():
            if given is not None:
                raise InputError(
                    f"{os.fspath(path)} is a checkpoint, to which {name}= does not apply"
                )
        buffer = load_saved(as_path("path", path), like, capacity, buffer_options)
        buffer._store.ring.sealed = capacity is None
        return buffer
    try:
        with (
            nullcontext(arrays_of_dict(path))
            if isinstance(path, Mapping)
            else open_arrays(as_path("path", path))
        ) as arrays:
            dataset = _READERS[format](arrays, options)
            buffer = Buffer(capacity or dataset.steps, like=like, **buffer_options)
            fill(buffer._store, dataset, limit, action_space)
    except FormatError as error:
        source = "the dict of arrays" if isinstance(path, Mapping) else os.fspath(path)
        raise FormatError(f"cannot load {source}: {error}") from error.__cause__
    buffer._store.ring.sealed = capacity is None
    return buffer
