"""Changes to steps already written: annotating them, and writing values back."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from replaybank._batch import Batch
from replaybank._callbacks import call_back
from replaybank._casting import Ids, as_ids, as_numbers, as_rewards, pick_rows, require_shape
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, leaves, map_leaves, map_named
from replaybank._store.chunks import in_chunks
from replaybank._store.schema import conform, infer_specs, require_free_name
from replaybank._store.store import Store


def annotate(store: Store, name: str, values: Any, ids: Any) -> None:
    """The new annotation takes the old one's place only once it is complete."""
    require_free_name(name)
    if store.schema is not None and name in store.schema.extras:
        raise InputError(f"{name!r} is an extra field; change it with update(ids, {name}=...)")
    if values is None:
        store.set_annotation(name, None)
        return
    annotation = None
    try:
        for own, rows in _pieces(store, name, values, _chosen(store, name, values, ids)):
            if annotation is None:
                annotation = store.new_annotation(name, infer_specs(name, rows, 1))
            annotation.write(own, conform(name, rows, annotation.specs, own.shape))
    except BaseException:
        if annotation is not None:
            annotation.discard()
        raise
    if annotation is None:
        raise InputError(f"there are no steps to annotate with {name!r}")
    store.set_annotation(name, annotation)


def _chosen(store: Store, name: str, values: Any, ids: Any) -> Ids:
    with store.ring:
        if ids is None:
            if not callable(values):
                store.require_as_listed(name)
            return store.ids()
        chosen = as_ids(ids).copy()
        if chosen.ndim != 1 or (np.diff(chosen) <= 0).any():
            raise InputError("ids must be one-dimensional and rising, as buffer.ids is")
        store.ring.require_issued(chosen)
        return chosen


def _pieces(store: Store, name: str, values: Any, ids: Ids) -> Iterator[tuple[Ids, Nested]]:
    """Of ids that share a slot the newest is written last, and only it can be held."""
    if callable(values):
        for chunk in in_chunks(store, ids):
            chunk_ids = chunk["id"].copy()
            result = map_named(
                as_numbers, call_back(f"{name!r} annotation", values, Batch(chunk)), name
            )
            if any(np.isnan(leaf).any() for leaf in leaves(result)):
                raise InputError(f"the {name!r} annotation function gave NaN")
            yield chunk_ids, result
    elif len(ids):
        yield ids, values


def checked_update(store: Store, ids: Any, fields: Mapping[str, Any]) -> Callable[[], int]:
    """Checks an update. The function returned makes it, and gives the number of steps written."""
    if not fields:
        raise InputError("update needs a field to write, as in update(ids, reward=...)")
    given = as_ids(ids).reshape(()) if np.isscalar(ids) else as_ids(ids)
    real = given != -1
    wanted = given[real]
    store.ring.require_issued(wanted)
    rows = {
        name: _checked_rows(store, name, pick_rows(name, value, real), wanted.shape)
        for name, value in fields.items()
    }
    return lambda: write_back(store, wanted, rows)


def _checked_rows(store: Store, name: str, rows: Nested, leading: tuple[int, ...]) -> Nested:
    if name == "reward":
        return require_shape(name, as_rewards(name, rows), leading)
    specs = {key: own.specs for key, own in store.annotations.items()}
    specs.update(store.schema.extras if store.schema else {})
    if name not in specs:
        raise InputError(
            f"{name!r} cannot be updated; only {', '.join(['reward', *specs])} can. "
            "annotate adds a new field"
        )
    return conform(name, rows, specs[name], leading)


def write_back(store: Store, ids: Ids, rows: Fields) -> int:
    with store.ring:
        held = ids >= store.ring.first_id
        if not held.all():
            ids, rows = ids[held], map_leaves(lambda leaf: leaf[held], rows)
        if len(ids) == 0:
            return 0
        for name, values in rows.items():
            store.note_change(name)
            if name in store.annotations:
                store.annotations[name].write(ids, values)
                continue
            numbers = [None] if name == "reward" else leaves(store.field_numbers[name])
            for number, leaf in zip(numbers, leaves(values), strict=True):
                store.ring.overwrite(number, ids, leaf)
    return len(ids)
