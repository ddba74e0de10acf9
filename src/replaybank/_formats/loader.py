"""Fills a buffer from any format's runs of steps."""

from collections.abc import Mapping

import numpy as np

from replaybank._errors import FormatError, InputError
from replaybank._formats.dataset import Dataset, Ending, Run
from replaybank._formats.doubts import Doubts
from replaybank._formats.time_limits import TimeLimits
from replaybank._nested import Nested, dotted
from replaybank._store import writing
from replaybank._store.schema import Spec, conform, infer_specs
from replaybank._store.store import Store


def fill(
    store: Store, dataset: Dataset, time_limit: int | None, action_space: Nested | None
) -> None:
    limits, doubts = TimeLimits(time_limit), Doubts(action_space)
    with store.mistakes_muted():
        for run in dataset.runs:
            try:
                _conform_run(store, run)
                terminated = limits.terminated(run)
                reward = np.zeros(len(terminated), np.float32) if run.reward is None else run.reward
                ends = run.ending != Ending.NONE
                steps = writing.Steps(
                    run.obs, run.action, reward, run.next_obs, terminated, ends, run.extras
                )
                writing.extend(store, steps, 0, run.next_known)
            except InputError as error:
                first = store.ring.next_id
                raise FormatError(
                    f"{error}{f' (counting from row {first})' * (first > 0)}"
                ) from error
            doubts.watch(run, terminated)
        unflagged_jumps = store.ring.cuts
        store.ring.cut(None)
    limits.report()
    doubts.report(store.capacity, unflagged_jumps)


def _conform_run(store: Store, run: Run) -> None:
    """Casts first, since the store compares observations as stored."""
    schema, rows = store.schema, (len(run.ending),)
    obs = schema.obs if schema else infer_specs("obs", run.obs, 1)
    action = schema.action if schema else infer_specs("action", run.action, 1)
    run.obs = conform("obs", _reshaped("obs", run.obs, obs), obs, rows)
    run.next_obs = conform("next_obs", _reshaped("next_obs", run.next_obs, obs), obs, rows)
    run.action = conform("action", _reshaped("action", run.action, action), action, rows)


def _reshaped(name: str, values: Nested, specs: Nested) -> Nested:
    """Adds or drops axes of length 1, on which files and spaces often disagree."""
    if isinstance(specs, Spec) and isinstance(values, np.ndarray):
        own, wanted = ([n for n in shape if n != 1] for shape in (values.shape[1:], specs.shape))
        if own != wanted:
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
