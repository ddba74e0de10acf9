"""The careful path of a write.

The ring takes values that are already as stored, and declines everything else. What it declines
comes here, to be converted and offered again, or refused with the reason.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replaybank._casting import Ids, as_flags, as_numbers, as_rewards, pick_rows, require_shape
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Fields, Nested, leaves, map_leaves
from replaybank._store.schema import STEP_FIELDS, Schema, conform, infer_specs, require_free_name
from replaybank._store.store import Store
from replaybank._store.streams import Stream, as_stream

_Result = TypeVar("_Result")


class Steps(NamedTuple):
    """The values of a write, in the order in which the ring takes them."""

    obs: Nested
    action: Nested
    reward: Any
    next_obs: Nested
    terminated: Any
    truncated: Any
    extras: Fields

    @classmethod
    def from_fields(cls, fields: Fields, extra_names: Iterable[str]) -> "Steps":
        extras = {name: fields[name] for name in extra_names}
        return cls._make((*(fields[name] for name in STEP_FIELDS), extras))


def add(store: Store, given: Steps, stream: Any) -> int:
    name = as_stream(stream)
    schema, steps = _checked(store, given, ())
    return _write(store, schema, given, [name], lambda: store.ring.add(*steps, name))


def add_vector(store: Store, given: Steps, streams: Any, where: Any) -> Ids:
    count = _count_rows(given.reward)
    names = _stream_names(streams, count)
    chosen = given
    if where is not None:
        mask = require_shape("where", _as_mask(where), (count,))
        names = [name for name, wanted in zip(names, mask, strict=True) if wanted]
        chosen = _rows_of(given, mask)
    schema, steps = _checked(store, chosen, (len(names),))
    known = None
    if steps.next_obs is None:
        steps, known = steps._replace(next_obs=steps.obs), np.zeros(len(names), bool)
    if not names:
        return np.empty(0, np.int64)
    return _write(
        store, schema, given, names, lambda: store.ring.add_vector(*steps, known, names, None)
    )


def extend(store: Store, given: Steps, stream: Any, next_known: np.ndarray | None = None) -> Ids:
    name = as_stream(stream)
    count = _count_rows(given.reward)
    if count == 0 and not any(np.size(leaf) for leaf in leaves(given.obs)):
        return np.empty(0, np.int64)
    schema, steps = _checked(store, given, (count,), in_sequence=True)
    if steps.next_obs is None:
        next_known = ~(steps.terminated | steps.truncated)
        steps = steps._replace(next_obs=map_leaves(lambda obs: np.roll(obs, -1, 0), steps.obs))
    return _write(store, schema, given, [name], lambda: store.ring.extend(*steps, next_known, name))


def _write(
    store: Store,
    schema: Schema,
    given: Steps,
    streams: Iterable[Stream],
    offer: Callable[[], _Result | None],
) -> _Result:
    for _ in store.pacer.attempts(lambda: "to add, but too few samples were drawn"):
        with store.ring:
            if not store.ring.admits_write:
                continue
            if not store.started and schema is not store.schema:
                store.define(schema)
            store.name_streams(streams)
            if _same_arrays(given.obs, given.next_obs):
                store.ring.note_aliasing()
            result = offer()
            break
    if result is None:
        raise InputError("the step does not fit the fields that another writer has just fixed")
    return result


def _checked(
    store: Store, given: Steps, leading: tuple[int, ...], in_sequence: bool = False
) -> tuple[Schema, Steps]:
    if store.ring.sealed:
        raise InputError(
            "this buffer is exactly as large as its data, so each new step would evict one; "
            "to add steps, load it with a capacity="
        )
    schema = _schema_for(store, given, len(leading))
    blind = given.next_obs is None
    steps = Steps(
        conform("obs", given.obs, schema.obs, leading),
        conform("action", given.action, schema.action, leading),
        require_shape("reward", as_rewards("reward", given.reward), leading),
        None if blind else conform("next_obs", given.next_obs, schema.obs, leading),
        require_shape("terminated", as_flags("terminated", given.terminated), leading),
        require_shape("truncated", as_flags("truncated", given.truncated), leading),
        conform("", given.extras, schema.extras, leading),
    )
    if blind:
        ends = steps.terminated | steps.truncated
        if not (ends[-1:] if in_sequence else ends).all():
            raise InputError(
                "next_obs=None says that an episode's final observation is unknown, so "
                f"{'the last' if in_sequence else 'the'} step must be terminated or truncated"
            )
    return schema, steps


def _schema_for(store: Store, given: Steps, leading_axes: int) -> Schema:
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
    if isinstance(streams, str) or not isinstance(streams, Iterable):
        raise InputTypeError(f"streams must be a list of names, not {streams!r}")
    names = [as_stream(name) for name in streams]
    if len(names) != count:
        raise InputError(f"streams has {len(names)} names for {count} steps")
    if len(set(names)) != count:
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"streams names {repeated!r} twice; use extend for consecutive steps")
    return names


def _rows_of(given: Steps, mask: np.ndarray) -> Steps:
    """The other rows may hold anything, such as a filler step's NaN."""
    pairs = zip((*Steps._fields[:-1], ""), given, strict=True)
    return Steps._make(
        None if value is None else pick_rows(name, value, mask) for name, value in pairs
    )


def _same_arrays(obs: Nested, next_obs: Nested) -> bool:
    if next_obs is None:
        return False
    if obs is next_obs and isinstance(obs, dict | list):
        return True
    pairs = list(zip(leaves(obs), leaves(next_obs), strict=False))
    return bool(pairs) and all(a is b and np.ndim(a) > 0 and np.size(a) > 0 for a, b in pairs)
