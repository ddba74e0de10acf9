"""Labels: values that belong to whole episodes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaybank._casting import Ids, as_ids, as_numbers, cast
from replaybank._errors import InputError, InputTypeError, memory_advice, warn
from replaybank._native import Quantity, Ring
from replaybank._nested import Nested
from replaybank._store.annotations import Annotation, Slots
from replaybank._store.columns import episode_gather
from replaybank._store.schema import Spec, infer_specs, require_free_name

if TYPE_CHECKING:
    from replaybank._store.store import Store

TABLE_FIELDS = ("first_id", "length", "reward_sum", "terminated")
SOURCE_EPISODE = "source_episode"  # which `load` gives every episode

_FEWEST_SLOTS = _FEWEST_CHARACTERS = 16


class Label(Annotation):
    """A column with a slot for each episode's record, stamped with the episode's number.

    So it goes when the record does. It has only as many slots, and text only as many characters, as
    have been needed; a larger Label takes its place when more are.
    """

    updatable = False

    def __init__(self, name: str, slots: Slots, ring: Ring) -> None:
        super().__init__(name, slots)
        self.step_bytes = 0
        self._episodes_of = episode_gather(ring, Quantity.RECORD, Quantity.EPISODE)

    def keys(self, ids: Ids) -> tuple[Ids, Ids]:
        records, serials = self._episodes_of(ids)
        return records, serials

    def differs(self, records: Ids, serials: Ids, rows: np.ndarray) -> np.ndarray:
        """Which of these episodes would change by getting those values."""
        same = (self.slots.take(records) == rows).all(axis=tuple(range(1, rows.ndim)))
        differs: np.ndarray = ~(same & self.slots.have(records, serials))
        return differs

    def _lacking(self, step: int) -> str:
        return (
            f"the episode of step {step} has no {self.name!r}. Give it one with "
            f"label({step}, {self.name}=...), or draw only those that have, with "
            f"where=Has({self.name!r})"
        )


@memory_advice("keep large values outside the buffer, and label episodes with an index to them")
def label(store: "Store", ids: Any, labels: Mapping[str, Any]) -> int:
    """Buffer.label. Every value is checked, and has room, before any is written."""
    if not labels:
        raise InputError('label needs a value to write, as in label(ids, task="stack the cups")')
    given, shape, history = as_ids(ids), as_numbers("ids", ids).shape, store.history
    arrays = {name: _rows(name, value, shape) for name, value in labels.items()}
    with store.lock:
        store.require_history(history)
        for alignment in (store.alignment, store.episode_alignment):
            alignment.require_same_history(ids)
        store.ring.require_issued(given[given != -1])
        held = given.reshape(-1) >= store.first_id
        steps = given.reshape(-1)[held]
        rows = {name: _conformed(store, name, array[held]) for name, array in arrays.items()}
        records, serials, lasts = store.episode_keys(steps)
        _warn_of_conflicts(records, steps, rows)
        if len(steps):
            columns = {name: with_room(store, name, rows[name], records) for name in rows}
            for name, column in columns.items():
                store.changes.note(name, lasts[column.differs(records, serials, rows[name])])
                column.slots.put(records, serials, rows[name])
                if column is not store.labels.get(name):
                    store.set_column(name, column)
    return len(steps)


def with_room(store: "Store", name: str, rows: np.ndarray, records: Ids) -> Label:
    """The label, or if it cannot take these rows a larger copy, for `Store.set_column`."""
    old, slots = store.labels.get(name), max(_FEWEST_SLOTS, int(records.max(initial=0)) + 1)
    dtype = rows.dtype
    if dtype.kind == "U":
        dtype = np.dtype(f"U{_power_of_two(max(_FEWEST_CHARACTERS, dtype.itemsize // 4))}")
    if old is not None:
        slots, dtype = max(slots, old.slots.count), np.result_type(dtype, old.specs.dtype)
        if (slots, dtype) == (old.slots.count, old.specs.dtype):
            return old
    new = store.new_slots(name, Spec(rows.shape[1:], dtype), _power_of_two(slots))
    if old is not None:
        old.slots.copy_to(new)
    return Label(name, new, store.ring)


def require_label_name(name: Any, fields: Mapping[str, Nested]) -> None:
    """Raise unless a label can have this name, beside these extra fields and annotations."""
    require_free_name(name)
    if name in TABLE_FIELDS:
        raise InputError(f"a label cannot be called {name!r}, which the episode table has already")
    if name in fields:
        raise InputError(
            f"{name!r} is a field with a value for each step; change it with "
            f"update(ids, {name}=...), or give the label another name"
        )


def as_text_or_numbers(name: str, value: Any) -> np.ndarray:
    """An array of numbers, flags or text, from any framework's array, a list or a scalar."""
    if value is None or isinstance(value, Mapping):
        raise InputTypeError(
            f"{name} must be a number, a flag, an array or a string, not {value!r}"
        )
    try:
        return as_numbers(name, value)
    except InputTypeError:
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            return np.asarray(value)
        items = np.asarray(value, object)
        if any(isinstance(item, bytes) for item in items.flat):
            raise InputTypeError(f"{name} holds bytes; decode them, to give it text") from None
        is_text = [isinstance(item, str) for item in items.flat]
        if not any(is_text) and items.size:
            raise
    if not all(is_text):
        other = items.flat[is_text.index(False)]
        raise InputTypeError(f"{name} has both text and {other!r:.60}; it must be one or the other")
    texts = ["".join(item) for item in items.flat]  # plain, even from an enum
    if any(text.endswith("\0") for text in texts):
        raise InputError(f"{name} ends with a null character, which NumPy's strings cannot hold")
    return np.array(texts, str).reshape(items.shape)


def _rows(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The values for ids of this shape, one to a row."""
    array = as_text_or_numbers(f"the label {name!r}", value)
    if array.ndim == 0:
        array = np.broadcast_to(array, shape)
    if array.shape[: len(shape)] != shape:
        raise InputError(
            f"the label {name!r} needs a value for each id, so a shape that starts with {shape}, "
            f"not {array.shape}. To give one episode an array, pass one id"
        )
    return array.reshape(int(np.prod(shape)), *array.shape[len(shape) :])


def _conformed(store: "Store", name: str, rows: np.ndarray) -> np.ndarray:
    """The rows in the label's shape and dtype, which its first value fixes. Text has any length."""
    require_label_name(name, {**(store.schema.extras if store.schema else {}), **store.annotations})
    is_text, old = rows.dtype.kind == "U", store.labels.get(name)
    if old is None:
        return rows if is_text else cast(name, rows, infer_specs(name, rows, 1).dtype)
    spec, cure = old.specs, f"annotate({name!r}, None) removes it from every episode"
    if rows.shape[1:] != spec.shape:
        raise InputError(f"the label {name!r} has shape {spec.shape}, not {rows.shape[1:]}; {cure}")
    if len(rows) and is_text != (spec.dtype.kind == "U"):
        held, given = ("numbers", "text") if is_text else ("text", "numbers")
        raise InputTypeError(f"the label {name!r} holds {held}, not {given}; {cure}")
    return rows if is_text or not len(rows) else cast(f"the label {name!r}", rows, spec.dtype)


def _warn_of_conflicts(records: Ids, steps: Ids, rows: Mapping[str, np.ndarray]) -> None:
    """An episode's ids and one array of their length would otherwise pass for a value each."""
    if len(records) < 2:
        return
    order = np.argsort(records, kind="stable")
    twice = (np.diff(records[order]) == 0) & (np.diff(steps[order]) != 0)
    for name, values in rows.items():
        first, second = values[order[:-1][twice]], values[order[1:][twice]]
        if not np.array_equal(first, second, equal_nan=values.dtype.kind in "fc"):
            warn(
                f"steps of one episode were given different values of {name!r}, and the last was "
                "kept. To give one episode an array, pass one id; for a value a step, use annotate"
            )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
