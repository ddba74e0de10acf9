"""Fills a buffer from any format's runs of steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from replaybank._errors import FormatError, InputError, warn
from replaybank._formats.bounds import fits
from replaybank._formats.dataset import Dataset, Ending, Run
from replaybank._formats.doubts import Doubts
from replaybank._formats.findings import report
from replaybank._formats.stretches import Stretch, stretches_of
from replaybank._formats.time_limits import TimeLimits
from replaybank._nested import Nested, dotted
from replaybank._store import writing
from replaybank._store.schema import Schema, Spec, conform, infer_specs
from replaybank._store.store import Store


def fill(
    store: Store, dataset: Dataset, time_limit: int | None, action_space: Nested | None
) -> None:
    limits = TimeLimits(time_limit)
    doubts = Doubts(limits, action_space)
    # A run is written while the next is read. The last is not, so a small file starts no thread.
    with store.mistakes_muted(), ThreadPoolExecutor(1) as writer:
        written: Callable[[], object] = bool
        for stretch in stretches_of(conformed(dataset.runs, store.schema), limits):
            written()
            _require_finite_rewards(stretch, dataset)
            if stretch.first_row + len(stretch.last) < dataset.steps:
                written = writer.submit(_write, store, stretch).result
            else:
                _write(store, stretch)
            doubts.watch(stretch)
        written()
        store.ring.cut(None)
    for doubt in doubts.found():
        report(doubt.kind, doubt.message, doubt.advice)
    warn_of_evictions(store.capacity, dataset.steps)


def warn_of_evictions(capacity: int, steps: int) -> None:
    if capacity < steps:
        warn(f"capacity {capacity:,} is below the {steps:,} steps; the last were kept")


def conformed(runs: Iterable[Run], schema: Schema | None) -> Iterator[Run]:
    """Cast to `schema`, or to the first run's, since the store compares observations as stored."""
    first_row = 0
    for run in runs:
        rows = (len(run.ending),)
        with _counting_from(first_row):
            if schema is None:
                schema = Schema(
                    infer_specs("obs", run.obs, 1), infer_specs("action", run.action, 1)
                )
            obs, action = schema.obs, schema.action
            run.obs = conform("obs", _reshaped("obs", run.obs, obs), obs, rows)
            run.next_obs = conform("next_obs", _reshaped("next_obs", run.next_obs, obs), obs, rows)
            run.action = conform("action", _reshaped("action", run.action, action), action, rows)
        first_row += len(run.ending)
        yield run


def _require_finite_rewards(stretch: Stretch, dataset: Dataset) -> None:
    reward = stretch.run.reward
    if reward is not None and not (finite := np.isfinite(reward)).all():
        row = int(np.argmin(finite))
        raise FormatError(
            f"a reward must be finite, but is {reward[row]} in "
            f"{dataset.place(stretch.first_row + row)}; correct it, or leave it out with episodes="
        )


def _write(store: Store, stretch: Stretch) -> None:
    run = stretch.run
    reward = np.zeros(len(run.ending), np.float32) if run.reward is None else run.reward
    flags = (stretch.terminated, run.ending != Ending.NONE)
    steps = writing.Steps(run.obs, run.action, reward, run.next_obs, *flags, run.extras)
    with _counting_from(stretch.first_row):
        writing.extend(store, steps, 0, run.next_known)


@contextmanager
def _counting_from(row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FormatError(f"{error}{f' (counting from row {row})' * (row > 0)}") from error


def _reshaped(name: str, values: Nested, specs: Nested) -> Nested:
    """Adds or drops axes of length 1."""
    if isinstance(specs, Spec) and isinstance(values, np.ndarray):
        if not fits(values.shape[1:], specs.shape):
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
        return tuple(_reshaped(dotted(name, i), values[i], own) for i, own in enumerate(specs))
    return values
