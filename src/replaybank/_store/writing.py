"""Converts the writes that the ring declines, and offers them again or says what is wrong.

The ring takes only values that are already as stored, so it needs no messages, and this path need
not be fast.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replaybank._arguments import as_list
from replaybank._casting import Ids, as_flags, as_numbers, as_rewards, pick_rows, require_shape
from replaybank._errors import InputError, InputTypeError
from replaybank._native import Declined
from replaybank._nested import Nested, leaves, map_leaves
from replaybank._store.schema import Schema, Steps, conform, infer_specs, require_free_name
from replaybank._store.store import Store
from replaybank._store.streams import Stream, as_stream

_Ids = TypeVar("_Ids")
_REFUSALS = {
    Declined.SEALED: "this buffer is exactly as large as its data, so each new step would evict "
    "one; to add steps, load it with a capacity=",
    Declined.NEEDS_CONVERTING: "the step does not fit the fields that another writer just fixed",
}
_LAZY = (
    "this buffer's frames stay in their files, so it takes no steps; add them to a "
    "Buffer(capacity, like=this one), and draw from both with Mix"
)


def add(store: Store, given: Steps, stream: Any) -> int:
    """Buffer.add, for a call that the ring has declined."""
    name = as_stream(stream)
    schema, steps = _converted(store, given, ())
    if steps.next_obs is None:
        _require_ends(steps.terminated | steps.truncated, "the step")
    return _write(store, schema, [name], lambda: store.ring.add(*steps, name))


def add_vector(
    store: Store, given: Steps, streams: Any, where: Any, next_known: Any, rollout: bool = False
) -> Ids:
    """Buffer.add_vector, for a call that the ring has declined, and Buffer.extend_vector."""
    shape = _shape_of_rows(given.reward, rollout)
    names = _stream_names(streams, shape[-1])
    known = None if next_known is None else _as_mask("next_known", next_known, shape)
    if where is None:
        mask, leading, names = np.ones(shape, bool), shape, names * math.prod(shape[:-1])
    else:
        mask = _as_mask("where", where, shape)
        names = [names[column] for column in mask.nonzero()[-1].tolist()]
        given, leading = _rows_under(mask, given), (len(names),)
        known = None if known is None else known[mask]
    schema, steps = _converted(store, given, leading, known)
    if len(leading) > 1:
        steps, known = _flattened(steps), None if known is None else known.ravel()
    if steps.next_obs is None:
        steps, known = _leading_to_following_rows(steps, np.atleast_2d(mask), known)
    elif known is not None and not (closed := known | steps.terminated | steps.truncated).all():
        raise InputError(
            f"next_known{np.argwhere(mask)[closed.argmin()].tolist()} says that an episode's final "
            "observation is unknown, so that step must be terminated or truncated"
        )
    added = add_rows(store, schema, steps, names, known) if names else np.empty(0, np.int64)
    if not rollout:
        return added
    ids = np.full(shape, -1, np.int64)
    ids[mask] = added
    return ids


def add_rows(
    store: Store, schema: Schema, steps: Steps, streams: list[Stream], known: np.ndarray | None
) -> Ids:
    """Add steps that are as stored, in one write. Each names its stream, and names may repeat."""
    return _write(store, schema, streams, lambda: store.ring.add_vector(*steps, known, streams))


def extend(
    store: Store,
    given: Steps,
    stream: Any,
    next_known: np.ndarray | None = None,
    limited: bool = True,
) -> Ids:
    """Buffer.extend. Unless `limited`, the rate limit neither delays the steps nor counts them."""
    ids = store.ring.extend(*given, next_known, stream, limited)
    if not isinstance(ids, Declined):
        return ids
    name = as_stream(stream)
    (count,) = _shape_of_rows(given.reward, False)
    if count == 0 and not any(as_numbers("obs", leaf).size for leaf in leaves(given.obs)):
        return np.empty(0, np.int64)
    schema, steps = _converted(store, given, (count,))
    if steps.next_obs is None:
        next_known = ~(steps.terminated | steps.truncated)
        _require_ends(~next_known[-1:], "the last step")
        steps = steps._replace(next_obs=map_leaves(lambda obs: np.roll(obs, -1, 0), steps.obs))
    return _write(
        store, schema, [name], lambda: store.ring.extend(*steps, next_known, name, limited)
    )


def copy_in(store: Store, steps: Steps, stream: Stream, next_known: np.ndarray | None) -> Ids:
    """As `extend`, for steps from a file or another buffer: with no warnings and no rate limit."""
    with store.warnings_muted():
        return extend(store, steps, stream, next_known, limited=False)


def _write(
    store: Store, schema: Schema, streams: list[Stream], offer: Callable[[], _Ids | Declined]
) -> _Ids:
    def attempt() -> _Ids | None:
        with store.lock:
            if not store.started and schema is not store.schema:
                store.define(schema)
            store.name_streams(dict.fromkeys(streams))
            result = offer()
        if not isinstance(result, Declined):
            return result
        if result in _REFUSALS:
            raise InputError(_REFUSALS[result])
        return None

    return store.limiter.wait_for(attempt, lambda: "to add, but too few samples were drawn")


def _converted(
    store: Store, given: Steps, leading: tuple[int, ...], next_known: np.ndarray | None = None
) -> tuple[Schema, Steps]:
    """The steps exactly as they will be stored, and the schema that says how."""
    if store.sealed:  # no conversion would help
        raise InputError(_LAZY if store.cameras else _REFUSALS[Declined.SEALED])
    schema = schema_for(store, given, len(leading))
    obs = conform("obs", given.obs, schema.obs, leading)
    action = conform("action", given.action, schema.action, leading)
    reward = require_shape("reward", as_rewards("reward", given.reward), leading)
    next_obs = given.next_obs
    if _same_arrays(given.obs, next_obs):
        next_obs = obs  # still the same after converting, so that the ring warns of it
    elif next_obs is not None:
        try:
            next_obs = conform("next_obs", next_obs, schema.obs, leading)
        except InputError:  # perhaps only for a row that may hold anything
            if next_known is None:
                raise
            next_obs = _known_rows_over(obs, next_obs, next_known, schema)
    terminated = require_shape("terminated", as_flags("terminated", given.terminated), leading)
    truncated = require_shape("truncated", as_flags("truncated", given.truncated), leading)
    extras = conform("", given.extras, schema.extras, leading)
    return schema, Steps(obs, action, reward, next_obs, terminated, truncated, extras)


def _known_rows_over(obs: Nested, next_obs: Nested, known: np.ndarray, schema: Schema) -> Nested:
    """`next_obs` as stored, with `obs` in the rows that are not known."""

    def filled(leaf: np.ndarray, rows: np.ndarray) -> np.ndarray:
        (leaf := leaf.copy())[known] = rows
        return leaf

    picked = pick_rows("next_obs", next_obs, known, schema.obs)
    return map_leaves(filled, obs, conform("next_obs", picked, schema.obs, (int(known.sum()),)))


def _flattened(steps: Steps) -> Steps:
    """A rollout's steps along one axis, time by time."""
    rows = steps.reward.size
    flat = Steps._make(
        None if value is None else map_leaves(lambda a: a.reshape(rows, *a.shape[2:]), value)
        for value in steps
    )
    return flat._replace(next_obs=flat.obs) if steps.next_obs is steps.obs else flat


def _leading_to_following_rows(
    steps: Steps, mask: np.ndarray, said_known: np.ndarray | None
) -> tuple[Steps, np.ndarray]:
    """Fills in next_obs=None for the steps that a (time, stream) mask has picked."""
    places = np.full((len(mask) + 1, mask.shape[1]), -1)
    places[:-1][mask] = np.arange(len(steps.reward))
    following, ends = places[1:][mask], steps.terminated | steps.truncated
    _require_ends(ends[following < 0], "each stream's last step" if len(mask) > 1 else "the step")
    if said_known is not None and (said_known == ends).any():
        raise InputError("with next_obs=None the flags say what is known; leave out next_known")
    return steps._replace(next_obs=map_leaves(lambda obs: obs[following], steps.obs)), ~ends


def _require_ends(ends: np.ndarray, which: str) -> None:
    if not ends.all():
        raise InputError(
            "next_obs=None says that an episode's final observation is unknown, so "
            f"{which} must be terminated or truncated"
        )


def schema_for(store: Store, given: Steps, leading_axes: int) -> Schema:
    """The buffer's schema, or the one that this first write would give it."""
    if store.started and store.schema is not None:
        return store.schema
    like = store.like
    extras = {}
    for name, value in given.extras.items():
        require_free_name(name)
        inherited = like is not None and name in like.extras
        extras[name] = (
            like.extras[name] if like and inherited else infer_specs(name, value, leading_axes)
        )
    if like is not None:
        return Schema(like.obs, like.action, extras)
    obs = infer_specs("obs", given.obs, leading_axes)
    return Schema(obs, infer_specs("action", given.action, leading_axes), extras)


def _shape_of_rows(reward: Any, rollout: bool) -> tuple[int, ...]:
    shape: tuple[int, ...] = as_numbers("reward", reward).shape
    if len(shape) != 1 + rollout:
        each = "time and stream" if rollout else "step"
        raise InputError(f"reward must have one entry for each {each}, but has shape {shape}")
    return shape


def _as_mask(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    mask = as_numbers(name, value)
    if mask.dtype.kind != "b":
        raise InputTypeError(f"{name} must be a mask of booleans, not {mask.dtype}")
    return np.ascontiguousarray(require_shape(name, mask, shape))


def _stream_names(streams: Any, count: int) -> list[Stream]:
    if streams is None:
        return list(range(count))
    if (given := as_list(streams)) is None:
        raise InputTypeError(f"streams must be a list of names, not {streams!r}")
    names = [as_stream(name) for name in given]
    if len(names) != count:
        raise InputError(f"streams has {len(names)} names for {count} steps")
    if len(set(names)) != count:
        repeated = Counter(names).most_common(1)[0][0]
        raise InputError(f"streams names {repeated!r} twice; use extend for consecutive steps")
    return names


def _rows_under(mask: np.ndarray, given: Steps) -> Steps:
    """The steps that the mask picks. The others may hold anything, such as a filler step's NaN."""
    pairs = zip((*Steps._fields[:-1], ""), given, strict=True)
    picked = Steps._make(
        None if value is None else pick_rows(name, value, mask) for name, value in pairs
    )
    aliased = _same_arrays(given.obs, given.next_obs)
    return picked._replace(next_obs=picked.obs) if aliased else picked


def _same_arrays(obs: Nested, next_obs: Nested) -> bool:
    if next_obs is None:
        return False
    if obs is next_obs and isinstance(obs, dict | list):
        return True
    pairs = list(zip(leaves(obs), leaves(next_obs), strict=False))
    return bool(pairs) and all(a is b and np.ndim(a) > 0 and 0 not in np.shape(a) for a, b in pairs)
