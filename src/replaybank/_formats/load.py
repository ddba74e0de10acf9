"""`load`: opens demonstrations and offline data, and writes their steps to a buffer."""

import functools
import gc
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._arguments import one_of, truth_value, whole_number
from replaybank._casting import as_ids, as_numbers, as_rewards
from replaybank._checkpoint.checkpoint import open_saved
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._checkpoint.layout import MANIFEST, count, validating
from replaybank._errors import (
    FormatError,
    InputError,
    InputTypeError,
    MissingFileError,
    memory_advice,
    warn,
)
from replaybank._formats.arrays import shapes_agree
from replaybank._formats.camera_options import (
    announce_cache,
    checked_image_size,
    fit_shapes,
    require_memory,
    warn_of_images_in_memory,
    with_camera_options,
)
from replaybank._formats.columns import checked_columns
from replaybank._formats.dataset import Dataset, Pick, ReadOptions, StepChunk
from replaybank._formats.episode_ends import ResolvedChunk, resolve_ends
from replaybank._formats.load_checks import StepChecks
from replaybank._formats.registry import format_names, open_dataset
from replaybank._formats.row_orders import ROW_ORDERS
from replaybank._nested import Fields, Nested, dotted, map_leaves, map_named, named_leaves
from replaybank._paths import as_path
from replaybank._store.buffer import Buffer, schema_like, store_of
from replaybank._store.cameras import Cameras, Lazy
from replaybank._store.reading import field_names
from replaybank._store.schema import Schema, Spec, Steps, conform, infer_specs, require_free_name
from replaybank._store.spaces import spaces_of, time_limit_of
from replaybank._store.store import Store
from replaybank._store.writing import copy_in, schema_for

_IN_ORIGIN = ("format", "columns", "time_limit", "fields", "image_size")
_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LOG_LINES = 10.0


@memory_advice(
    "leave frames in their files with lazy=True, load less with episodes= or fields=, or keep the "
    "steps on disk with directory="
)
def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    like: Any = None,
    capacity: int | None = None,
    format: str | None = None,
    columns: Mapping[str, str | list[str] | None] | None = None,
    rows: str | None = None,
    time_limit: int | None = None,
    fields: Iterable[str] | None = None,
    episodes: Iterable[int] | slice | str | None = None,
    extras: Mapping[str, Any] | None = None,
    image_size: tuple[int, int] | Mapping[str, tuple[int, int]] | None = None,
    lazy: bool = False,
    cache: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
    threads: int | None = None,
    progress: bool = True,
    **buffer_options: Any,
) -> Buffer:
    """A buffer of the episodes in a dataset or a checkpoint. Nothing is unpickled.

    Each episode of a dataset is labelled with `source_episode`, its position in the file, with its
    `task` if the file has one, and with other text that is constant within it. What the file says
    of itself goes to `info`.

    Args:
        path: a file, a folder, the id of a local Minari dataset, or a dict of arrays.
        like: as for Buffer. An environment also supplies `time_limit`.
        capacity: without it the buffer is just large enough, and refuses further steps.
        format: told by content unless given.
        columns: from this library's field names (dotted when nested) to the file's, or to None
            to ignore what would be found by name. A list of a table's columns makes a vector.
        rows: what each row holds, in the order of time, if not what the format says:
            "obs-action-reward", "reward-obs-action" or "action-reward-obs". Where an episode's
            last row is only its final observation, "obs-action-reward+final"; where its first is
            only the reset's, "dummy+action-reward-obs".
        time_limit: a flag that does not say how an episode ended is a truncation after exactly
            this many steps, and otherwise a termination.
        fields: the file's other arrays to keep as extra fields; all by default. Names such as
            "obs.state" keep only those parts of the observations.
        episodes: positions among the file's episodes, a slice of them, or the name of a split.
        extras: extra fields to add, each with the value that it has at every step.
        image_size: the (height, width) to which cameras are resized, or a dict of those by camera.
        lazy: frames stay in their files, and are decoded when drawn. The buffer takes no steps,
            and its checkpoints hold references to the frames.
        cache: a folder in which each frame that gets decoded is kept, for any process and later
            runs. It implies `lazy`, and takes no more once it has `cache_limit` bytes.
        threads: how many decode at once; by default one for each core, up to 8.
        progress: show a bar on standard error once a read has taken two seconds, and say there how
            large a new cache will be.
        buffer_options: `frame_stack`, `compress` and `directory`, as for Buffer.

    Examples:
        >>> steps = {"obs": [0, 1], "acts": [5, 6], "rews": [0, 1], "dones": [0, 1]}
        >>> load(steps).episodes[0].terminated
        array([False,  True])
    """
    if unknown := buffer_options.keys() - inspect.signature(Buffer).parameters.keys():
        raise InputTypeError(f"load has no option {min(unknown)!r}")
    if not isinstance(path, Mapping | str | os.PathLike):
        raise InputTypeError(f"load takes a path or a dict of arrays, not {type(path).__name__}")
    source = path if isinstance(path, Mapping) else as_path("path", path)
    capacity = None if capacity is None else whole_number("capacity", capacity)
    options = read_options(format, columns, time_limit, fields, episodes, rows)
    options = with_camera_options(options, image_size, lazy, cache, cache_limit, threads)
    constants, progress = _checked_extras(extras), truth_value("progress", progress)
    if isinstance(source, Path) and is_checkpoint(source):
        _require_defaults(source, options, constants)
        reopen = functools.partial(_reopened, options)
        buffer, steps = open_saved(source, like, capacity, buffer_options, reopen)
        if store_of(buffer).cameras:
            _refuse_room(capacity, steps)
        _warn_of_evictions(buffer.capacity, steps)
    else:
        action_space = None if like is None or isinstance(like, Buffer) else spaces_of(like)[1]
        options = replace(options, time_limit=options.time_limit or time_limit_of(like))
        with _collector_paused(bool(options.lazy)), open_dataset(source, options) as dataset:
            if constants:
                dataset = replace(dataset, chunks=_with_constants(dataset.chunks, constants))
            if dataset.cameras and isinstance(source, Path):
                dataset.cameras.origin = _origin(source, options)
            buffer = _buffer_for(dataset, like, capacity, buffer_options, bool(options.lazy))
            with with_progress(dataset, progress) as watched:
                lengths = _fill(store_of(buffer), watched, options, action_space)
            _describe(buffer, dataset, lengths)
    store = store_of(buffer)
    store.sealed = capacity is None or bool(store.cameras)
    if store.cameras and options.cache:
        announce_cache(store.cameras, options.cache, progress)
    return buffer


@contextmanager
def _collector_paused(wanted: bool) -> Iterator[None]:
    """A lazy load is brief, and each collection would visit its dozen objects an episode."""
    if not (wanted and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _buffer_for(
    dataset: Dataset, like: Any, capacity: int | None, options: dict[str, Any], lazy: bool
) -> Buffer:
    size, on_disk = capacity or dataset.steps, options.get("directory") is not None
    if not (on_disk or options.get("compress") or options.get("frame_stack")):
        require_memory(dataset, size)
        if lazy:
            warn_of_images_in_memory(dataset)
    if dataset.cameras:
        _refuse_room(size, dataset.steps)
        schema = schema_like(like)
        specs = named_leaves(schema.stored) if schema else ()
        fit_shapes(dataset.cameras, {name: spec.shape for name, spec in specs})
        like = Lazy(dataset.cameras, like)
    return Buffer(size, like=like, **options)


def _refuse_room(capacity: int | None, steps: int) -> None:
    if capacity is not None and capacity > steps:
        raise InputError(
            "a buffer whose frames stay in their files takes no more steps, so leave out "
            "capacity=. Add them to a Buffer(capacity, like=that one), and draw from both with Mix"
        )


def _origin(source: Path, options: ReadOptions) -> dict[str, Any]:
    """The JSON values from which `_reopened` finds the same cameras."""
    pick: Any = options.episodes
    if isinstance(pick, slice | range):
        ends = (pick.start, pick.stop, pick.step)
        pick = {type(pick).__name__: [end if end is None else int(end) for end in ends]}
    return {
        "path": os.path.abspath(source) if source.exists() else str(source),  # or Minari's id
        "episodes": pick,
        **({"rows": options.rows.name} if options.rows else {}),
        **{name: getattr(options, name) for name in _IN_ORIGIN},
    }


def _reopened(asked: ReadOptions, origin: Any, described: dict[str, Any]) -> Cameras:
    """The cameras of a lazy buffer that was saved, from its dataset."""
    with validating(MANIFEST):
        path, pick = as_path("path", origin["path"]), origin["episodes"]
        if isinstance(pick, dict):
            pick = range(*pick["range"]) if "range" in pick else slice(*pick["slice"])
        format, columns, time_limit, fields, size = map(origin.__getitem__, _IN_ORIGIN)
        options = read_options(format, columns, time_limit, fields, pick, origin.get("rows"))
        shapes = {name: tuple(map(count, camera["shape"])) for name, camera in described.items()}
    options = replace(options.quiet(), image_size=checked_image_size(size), lazy=True)
    options = replace(options, cache=asked.cache, threads=asked.threads)
    try:
        with open_dataset(path, options) as found:
            fit_shapes(found.cameras, shapes)
            found.cameras.origin = origin
            return found.cameras
    except MissingFileError:
        raise MissingFileError(
            f"the checkpoint holds references to the frames in {path}, which does not exist. If "
            "the dataset has moved, load it with lazy=True and restore the checkpoint into that"
        ) from None


def read_options(
    format: Any, columns: Any, time_limit: Any, fields: Any, episodes: Any, rows: Any
) -> ReadOptions:
    """These arguments of `load`, checked."""
    one_of("format", format, (None, *format_names()))
    limit = None if time_limit is None else whole_number("time_limit", time_limit)
    one_of("rows", rows, (None, *ROW_ORDERS))
    pick, order = _checked_pick(episodes), ROW_ORDERS.get(rows)
    return ReadOptions(checked_columns(columns), field_names(fields), limit, pick, format, order)


def _checked_pick(episodes: Any) -> Pick:
    if isinstance(episodes, slice):
        try:
            episodes.indices(1)
        except (TypeError, ValueError) as error:
            raise InputError(f"episodes is not a valid slice: {error}") from None
    if episodes is None or isinstance(episodes, str | range | slice):
        return episodes
    if np.isscalar(episodes):
        raise InputError(
            f"episodes must be a list or a slice: [{episodes!s}] or slice({episodes!s})"
        )
    listed = sorted(episodes) if isinstance(episodes, set | frozenset) else episodes
    return tuple(as_ids(listed, "episodes").reshape(-1).tolist())


def _checked_extras(extras: Any) -> Fields:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise InputTypeError('extras must map names to values, as {"intervened": False}')
    for name, value in extras.items():
        require_free_name(name)
        infer_specs(name, value, 0)
    return {name: map_named(as_numbers, value, name) for name, value in extras.items()}


def _with_constants(chunks: Iterable[StepChunk], constants: Fields) -> Iterator[StepChunk]:
    for chunk in chunks:
        if both := chunk.extras.keys() & constants.keys():
            raise InputError(
                f"extras gives {min(both)!r}, which the file has too; to replace the file's, "
                "leave it out with fields="
            )
        repeated = functools.partial(_repeated, len(chunk))
        yield replace(chunk, extras=chunk.extras | map_leaves(repeated, constants))


def _repeated(count: int, value: np.ndarray) -> np.ndarray:
    return np.repeat(value[None], count, axis=0)


def _require_defaults(checkpoint: Path, options: ReadOptions, constants: Fields) -> None:
    given = {**vars(options), "extras": constants}
    for name, default in {**vars(ReadOptions()), "extras": {}}.items():
        if name not in ("diagnostics", "lazy", "cache", "threads") and given[name] != default:
            raise InputError(f"{checkpoint} is a checkpoint, to which {name}= does not apply")


def _describe(buffer: Buffer, dataset: Dataset, lengths: np.ndarray) -> None:
    """Labels the episodes, which have these lengths, and fills in `info`."""
    stops, fields = np.cumsum(lengths), store_of(buffer).columns
    for name, (values, present) in dataset.labels(stops - lengths).items():
        if name not in fields:
            buffer.label(stops[present] - 1, **{name: values[present]})
    buffer.info.update(dataset.info)


def _fill(store: Store, dataset: Dataset, options: ReadOptions, action_space: Nested) -> np.ndarray:
    """Writes the steps, and returns the lengths of their episodes."""
    checks, lengths = StepChecks(options.time_limit, action_space), []
    cast = conformed(dataset.chunks, store.schema, dataset.cameras)
    chunks = resolve_ends(cast, options.time_limit)
    # A chunk is written while the next is read. The last is not, so a small file starts no thread.
    with ThreadPoolExecutor(1) as writer:
        pending = None
        for chunk in chunks:
            if pending is not None:
                pending.result()
            _require_finite_rewards(chunk, dataset)
            if chunk.first_row + len(chunk) < dataset.steps:
                pending = writer.submit(_write, store, chunk)
            else:
                _write(store, chunk)
            checks.watch(chunk)
            lengths.append(chunk.lengths)
    for diagnostic in checks.found():
        options.diagnostics.add(diagnostic)
    _warn_of_evictions(store.capacity, dataset.steps)
    return np.concatenate(lengths)


def _warn_of_evictions(capacity: int, steps: int) -> None:
    if capacity < steps:
        warn(f"capacity {capacity:,} is below the {steps:,} steps; the last were kept")


def conformed(
    chunks: Iterable[StepChunk], schema: Schema | None, cameras: Cameras | None = None
) -> Iterator[StepChunk]:
    """The chunks cast to `schema`, or to the first one's, so that they compare as stored.

    The leaves of `cameras` stay references.
    """
    schema = cameras.in_ring(schema) if schema and cameras else schema
    first_row = 0
    for chunk in chunks:
        with _counting_from(first_row):
            if schema is None:
                schema = Schema(
                    infer_specs("obs", chunk.obs, 1), infer_specs("action", chunk.action, 1)
                )
            fields = {"obs": schema.obs, "next_obs": schema.obs, "action": schema.action}
            for name, specs in fields.items():
                values = _reshaped(name, getattr(chunk, name), specs)
                setattr(chunk, name, conform(name, values, specs, (len(chunk),)))
        first_row += len(chunk)
        yield chunk


def _require_finite_rewards(chunk: ResolvedChunk, dataset: Dataset) -> None:
    reward = chunk.reward
    if reward is not None and not (finite := np.isfinite(reward)).all():
        row = int(np.argmin(finite))
        raise FormatError(
            f"a reward must be finite, but is {reward[row]} in "
            f"{dataset.place(chunk.first_row + row)}; correct it, or leave it out with episodes="
        )


def _write(store: Store, chunk: ResolvedChunk) -> None:
    """Casts the rewards and extras too, so that the store has nothing left to convert."""
    reward = np.zeros(len(chunk), np.float32) if chunk.reward is None else chunk.reward
    flags = (chunk.terminated, chunk.last & ~chunk.terminated)
    with _counting_from(chunk.first_row):
        reward = as_rewards("reward", reward)
        steps = Steps(chunk.obs, chunk.action, reward, chunk.next_obs, *flags, chunk.extras)
        schema = schema_for(store, steps, 1)
        extras = conform("", chunk.extras, store.storage.in_ring(schema).extras, (len(chunk),))
        if not store.started:
            with store.lock:
                store.define(store.cameras.as_served(schema) if store.cameras else schema)
                store.name_streams([0])
        copy_in(store, steps._replace(extras=extras), 0, chunk.next_known)


@contextmanager
def _counting_from(row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        where = f" (counting from row {row})" if row else ""
        raise FormatError(f"{error}{where}") from error


def _reshaped(name: str, values: Nested, specs: Nested) -> Nested:
    """The values with axes of length 1 added or dropped to suit the specs."""
    if isinstance(specs, Spec) and isinstance(values, np.ndarray):
        if not shapes_agree(values.shape[1:], specs.shape):
            raise InputError(
                f"{name} has shape {values.shape[1:]} in the data, but {specs.shape} in like"
            )
        return values.reshape(len(values), *specs.shape)
    if isinstance(specs, dict) and isinstance(values, Mapping):
        return {
            key: _reshaped(dotted(name, key), value, specs.get(key))
            for key, value in values.items()
        }
    if isinstance(specs, tuple) and isinstance(values, Mapping):  # files have no tuples
        values = tuple(values.get(str(index)) for index in range(len(values)))
    if isinstance(specs, tuple) and isinstance(values, tuple) and len(values) == len(specs):
        return tuple(_reshaped(dotted(name, i), values[i], spec) for i, spec in enumerate(specs))
    return values


@contextmanager
def with_progress(dataset: Dataset, wanted: bool = True) -> Iterator[Dataset]:
    """The dataset with a progress bar, which appears once reading turns out to be long."""

    def counted(advance: Callable[[int], None]) -> Iterator[StepChunk]:
        for chunk in dataset.chunks:
            yield chunk
            advance(len(chunk))

    with progress_bar("reading", dataset.steps) as advance:
        yield replace(dataset, chunks=counted(advance)) if wanted else dataset


@contextmanager
def progress_bar(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function to call with each number of steps done. A bar appears if they take long."""
    due, done, bar = time.monotonic() + _QUIET_SECONDS, 0, None

    def advance(steps: int) -> None:
        nonlocal done, bar
        done += steps
        if bar is not None:
            bar.update(steps)
        elif time.monotonic() >= due and sys.stderr is not None:
            bar = stack.enter_context(_bar(doing, done, total))

    with ExitStack() as stack:
        yield advance


def _bar(doing: str, done: int, total: int) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # no thread, since callers go on to fork

    Bar.set_lock(threading.RLock())  # tqdm's own would fix multiprocessing's start method
    on_screen = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
    pause = 0.1 if on_screen else _SECONDS_BETWEEN_LOG_LINES
    style = {"unit": " steps", "unit_scale": True, "leave": False, "mininterval": pause}
    return Bar(desc=doing, initial=done, total=total, **style)
