"""Opens demonstrations and offline data."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from replaybank._arguments import one_of, truth_value, whole_number
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import InputError, InputTypeError
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.loader import fill
from replaybank._formats.part_names import checked_columns
from replaybank._formats.picking import checked_pick
from replaybank._formats.progress import with_progress
from replaybank._formats.saved_buffer import load_saved
from replaybank._formats.sources import FORMATS, open_dataset
from replaybank._paths import as_path
from replaybank._store.buffer import Buffer
from replaybank._store.reading import field_names
from replaybank._store.spaces import spaces_of, time_limit_of


def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    like: Any = None,
    capacity: int | None = None,
    format: str | None = None,
    columns: Mapping[str, str | list[str] | None] | None = None,
    time_limit: int | None = None,
    fields: Iterable[str] | None = None,
    episodes: Iterable[int] | slice | str | None = None,
    progress: bool = True,
    **buffer_options: Any,
) -> Buffer:
    """A buffer of the episodes in a dataset or a checkpoint. Nothing is unpickled.

    Args:
        path: a file, a folder, the id of a local Minari dataset, or a dict of arrays.
        like: as for Buffer. An environment also supplies `time_limit`.
        capacity: without it the buffer is just large enough, and refuses further steps.
        format: told by content unless given.
        columns: from this library's field names (dotted when nested) to the file's, or to None
            to ignore what would be found by name. A list of a table's columns makes a vector.
        time_limit: a flag that does not say how an episode ended is a truncation after exactly
            this many steps, and otherwise a termination.
        fields: the file's other arrays to keep as extra fields; all by default. Names such as
            "obs.state" keep only those parts of the observations.
        episodes: positions among the file's episodes, a slice of them, or the name of a split.
        progress: show a bar on standard error once a read has taken two seconds.
        buffer_options: `frame_stack`, `compress` and `directory`, as for Buffer.

    >>> steps = {"obs": [0, 1], "acts": [5, 6], "rews": [0, 1], "next_obs": [1, 2], "dones": [0, 1]}
    >>> load(steps).episodes[0].terminated
    array([False,  True])
    """
    one_of("format", format, (None, *FORMATS))
    for option in buffer_options.keys() - inspect.signature(Buffer).parameters.keys():
        raise InputTypeError(f"load has no option {option!r}")
    if not isinstance(path, Mapping | str | os.PathLike):
        raise InputTypeError(f"load takes a path or a dict of arrays, not {type(path).__name__}")
    source = path if isinstance(path, Mapping) else as_path("path", path)
    capacity = None if capacity is None else whole_number("capacity", capacity)
    limit = None if time_limit is None else whole_number("time_limit", time_limit)
    options = ReadOptions(
        checked_columns(columns), field_names(fields), limit, checked_pick(episodes), format
    )
    if isinstance(source, Path) and is_checkpoint(source):
        _require_defaults(source, options)
        buffer = load_saved(source, like, capacity, buffer_options)
    else:
        action_space = None if like is None or isinstance(like, Buffer) else spaces_of(like)[1]
        options = replace(options, time_limit=limit or time_limit_of(like))
        with open_dataset(source, options) as dataset:
            buffer = Buffer(capacity or dataset.steps, like=like, **buffer_options)
            with with_progress(dataset, truth_value("progress", progress)) as watched:
                fill(buffer._store, watched, options.time_limit, action_space)
    buffer._store.ring.sealed = capacity is None
    return buffer


def _require_defaults(checkpoint: Path, options: ReadOptions) -> None:
    for name, default in vars(ReadOptions()).items():
        if name != "diagnostics" and getattr(options, name) != default:
            raise InputError(f"{checkpoint} is a checkpoint, to which {name}= does not apply")
