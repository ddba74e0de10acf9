"""A run of consecutive ids as arrays that stand alone and never go out of date.

Each observation is stored once: a step's next_obs is the obs of its episode's next step in the
chunk, and each episode's last step there has a row of its own at the end of the observations.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaybank._casting import BOOL, FLOAT32, Ids, as_rewards
from replaybank._checkpoint.frames import from_frames, to_frames
from replaybank._checkpoint.parts import Arrays
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves
from replaybank._store.reading import Reader
from replaybank._store.schema import Schema, Spec
from replaybank._store.stacking import Stack
from replaybank._store.store import Store
from replaybank._store.streams import Stream, as_stream
from replaybank._store.writing import Steps

_FLAGS = ("terminated", "truncated", "next_known")


class SavedSteps(NamedTuple):
    steps: Steps
    next_known: np.ndarray
    serials: Ids
    times: Ids
    streams: list[Stream]
    stream_places: Ids  # each step's, in `streams`


def array_names(field: str, specs: Nested) -> list[str]:
    """Numbered, so that any keys give distinct and harmless names."""
    names = (name for name, _ in named_leaves(specs, field))
    return [f"{n}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)[:80]}" for n, name in enumerate(names)]


def named_arrays(field: str, values: Nested) -> Arrays:
    return dict(zip(array_names(field, values), leaves(values), strict=True))


def nested_arrays(field: str, specs: Nested, arrays: Arrays, rows: int) -> Nested:
    """The reverse of named_arrays, checked against the specs."""
    names = iter(array_names(field, specs))
    return map_leaves(lambda spec: checked(arrays, next(names), spec, rows), specs)


def checked(arrays: Arrays, name: str, spec: Spec, rows: int) -> np.ndarray:
    array = arrays[name]
    if (array.dtype, array.shape) != (spec.dtype, (rows, *spec.shape)):
        raise ValueError(f"{name} should be {rows} rows of {spec}")
    return np.ascontiguousarray(array)


def written_specs(schema: Schema) -> Fields:
    """The fields that Buffer.update can change."""
    return {"reward": Spec((), FLOAT32), **schema.extras}


def copy_out(store: Store, ids: Ids) -> tuple[Fields, Fields, Ids]:
    """The steps, their episodes' last steps among them, and each step's place among those.

    This is all that needs the lock.
    """
    assert store.schema is not None
    names = ("obs", "action", *written_specs(store.schema), "episode")
    steps = Reader(store, names).read(ids, ids)
    _, from_end, places = np.unique(steps["episode"][::-1], return_index=True, return_inverse=True)
    last_ids = ids[::-1][from_end]
    lasts = Reader(store, ("next_obs", "episode", "t", "stream", *_FLAGS)).read(last_ids, last_ids)
    return steps, lasts, places[::-1]


def to_arrays(
    steps: Fields, lasts: Fields, places: Ids, schema: Schema, stacks: list[Stack]
) -> Arrays:
    streams, stream_places = stream_table(lasts["stream"].tolist())
    arrays = {
        "episode_of_step": places.astype(np.min_scalar_type(len(lasts["t"]))),
        "episode_number": lasts["episode"],
        "episode_last_t": lasts["t"],
        "episode_stream": stream_places,
        "streams": streams,
        **{f"episode_{flag}": lasts[flag] for flag in _FLAGS},
        **named_arrays("steps", {name: steps[name] for name in ("action", *written_specs(schema))}),
    }
    earlier = np.full(len(places) + len(lasts["t"]), -1)
    earlier[_next_rows(places, np.argsort(places, kind="stable"))] = np.arange(len(places))
    pairs = zip(leaves(steps.pop("obs")), leaves(lasts.pop("next_obs")), strict=True)
    for name, pair, stack in zip(array_names("obs", schema.obs), pairs, stacks, strict=True):
        arrays[name] = np.concatenate(pair)
        if stack.frames > 1 and arrays[name].size:
            arrays[name], arrays[f"{name}-index"] = to_frames(arrays[name], stack, earlier)
            arrays[f"{name}-axis"] = np.array(stack.axis)
    return arrays


def from_arrays(arrays: Arrays, schema: Schema, rows: int) -> SavedSteps:
    """Raises ValueError, KeyError or IndexError if the arrays are not a chunk of that schema."""
    episodes = len(arrays["episode_number"])
    places = arrays["episode_of_step"].astype(np.int64, casting="safe")
    counts = np.bincount(np.minimum(places, episodes), minlength=episodes)
    if places.shape != (rows,) or len(counts) != episodes or not counts.all():
        raise ValueError("its steps and episodes do not match")
    order = np.argsort(places, kind="stable")
    next_rows = _next_rows(places, order)
    for name, spec in zip(array_names("obs", schema.obs), leaves(schema.obs), strict=True):
        if f"{name}-index" in arrays:
            index = arrays[f"{name}-index"]
            if index.size * arrays[name][0].nbytes != (rows + episodes) * spec.nbytes:
                raise ValueError(f"the frames of {name} do not make up its observations")
            arrays[name] = from_frames(arrays[name], index, int(arrays[f"{name}-axis"]))
    observations = nested_arrays("obs", schema.obs, arrays, rows + episodes)
    values = nested_arrays(
        "steps", {"action": schema.action, **written_specs(schema)}, arrays, rows
    )
    is_last = next_rows >= rows
    terminated, truncated, known = (
        checked(arrays, f"episode_{flag}", Spec((), BOOL), episodes)[places] for flag in _FLAGS
    )
    steps = Steps(
        map_leaves(lambda leaf: leaf[:rows], observations),
        values.pop("action"),
        as_rewards("reward", values.pop("reward")),
        map_leaves(lambda leaf: leaf[next_rows], observations),
        terminated & is_last,
        (truncated | ~known) & is_last,
        values,
    )
    times = np.empty(rows, np.int64)
    last_times = counted(arrays, "episode_last_t", episodes, least=counts - 1)
    times[order] = np.arange(rows) + (last_times + 1 - counts.cumsum())[places[order]]
    streams = stream_names(arrays["streams"])
    stream_places = counted(arrays, "episode_stream", episodes, most=len(streams) - 1)[places]
    serials = counted(arrays, "episode_number", episodes)[places]
    return SavedSteps(steps, known | ~is_last, serials, times, streams, stream_places)


def counted(arrays: Arrays, name: str, rows: int, least: int | Ids = 0, most: int = 2**51) -> Ids:
    numbers = checked(arrays, name, Spec((), np.dtype(np.int64)), rows)
    if ((numbers < least) | (numbers > most)).any():
        raise ValueError(f"{name} is out of range")
    return numbers


def stream_table(names: Iterable[Stream]) -> tuple[np.ndarray, Ids]:
    """The distinct names as JSON, which tells 1 from "1", and each name's place among them."""
    distinct: dict[Stream, int] = {}
    places = np.array([distinct.setdefault(name, len(distinct)) for name in names], np.int64)
    return np.array([json.dumps(name) for name in distinct], np.bytes_), places


def stream_names(table: np.ndarray) -> list[Stream]:
    return [as_stream(json.loads(name)) for name in table.tolist()]


def _next_rows(places: Ids, order: Ids) -> Ids:
    """For each step, the row of the observations that is its next_obs. `order` sorts `places`."""
    ordered = places[order]
    goes_on = np.append(ordered[1:] == ordered[:-1], False)
    next_rows = np.empty(len(places), np.int64)
    next_rows[order] = np.where(goes_on, np.roll(order, -1), len(places) + ordered)
    return next_rows
