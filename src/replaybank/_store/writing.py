"""Converts the writes that the ring declines, and offers them again or says what is wrong.

The ring takes only values that are already as stored, so it needs no messages, and this path need
not be fast.
"""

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
    return _write(store, schema, [name], lambda: store.ring.add(*steps, name))


def add_vector(store: Store, given: Steps, streams: Any, where: Any) -> Ids:
    """Buffer.add_vector, for a call that the ring has declined."""
    count = _count_rows(given.reward)
    names = _stream_names(streams, count)
    if where is not None:
        mask = require_shape("where", _as_mask(where), (count,))
        names = [name for name, wanted in zip(names, mask, strict=True) if wanted]
        given = _rows_under(mask, given)
    schema, steps = _converted(store, given, (len(names),))
    known = None
    if steps.next_obs is None:
        steps, known = steps._replace(next_obs=steps.obs), np.zeros(len(names), bool)
    if not names:
        return np.empty(0, np.int64)
    return _write(store, schema, names, lambda: store.ring.add_vector(*steps, known, names))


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
    count = _count_rows(given.reward)
    if count == 0 and not any(as_numbers("obs", leaf).size for leaf in leaves(given.obs)):
        return np.empty(0, np.int64)
    schema, steps = _converted(store, given, (count,), in_sequence=True)
    if steps.next_obs is None:
        next_known = ~(steps.terminated | steps.truncated)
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
            store.name_streams(streams)
            result = offer()
        if not isinstance(result, Declined):
            return result
        if result in _REFUSALS:
            raise InputError(_REFUSALS[result])
        return None

    return store.limiter.wait_for(attempt, lambda: "to add, but too few samples were drawn")


def _converted(
    store: Store, given: Steps, leading: tuple[int, ...], in_sequence: bool = False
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
        next_obs = conform("next_obs", next_obs, schema.obs, leading)
    terminated = require_shape("terminated", as_flags("terminated", given.terminated), leading)
    truncated = require_shape("truncated", as_flags("truncated", given.truncated), leading)
    extras = conform("", given.extras, schema.extras, leading)
    if next_obs is None:
        ends = terminated | truncated
        if not (ends[-1:] if in_sequence else ends).all():
            raise InputError(
                "next_obs=None says that an episode's final observation is unknown, so "
                f"{'the last' if in_sequence else 'the'} step must be terminated or truncated"
            )
    return schema, Steps(obs, action, reward, next_obs, terminated, truncated, extras)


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


def _count_rows(reward: Any) -> int:
    shape = as_numbers("reward", reward).shape
    if len(shape) != 1:
        raise InputError(f"reward must have one entry for each step, but has shape {shape}")
    return int(shape[0])


def _as_mask(where: Any) -> np.ndarray:
    mask = as_numbers("where", where)
    if mask.dtype.kind != "b":
        raise InputTypeError(f"where must be a mask of booleans, not {mask.dtype}")
    return mask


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
