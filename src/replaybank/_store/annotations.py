"""Annotations: fields that are derived after their steps were written."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from replaybank._batch import Batch
from replaybank._callbacks import call_back
from replaybank._casting import INT64, Ids, as_ids, as_numbers
from replaybank._errors import InputError, memory_advice
from replaybank._nested import Nested, leaves, map_leaves, map_named
from replaybank._store.backing import ScratchFile
from replaybank._store.columns import Column
from replaybank._store.schema import Spec, infer_specs, require_free_name

if TYPE_CHECKING:
    from replaybank._store.store import Store

STAMP = Spec((), INT64)  # one more than the number of the step or episode that a slot is for


class Slots:
    """`count` values, each stamped with its owner's number, in memory or in files in `folder`."""

    def __init__(self, specs: Nested, count: int, folder: Path | None) -> None:
        self.specs, self.count, self._folder = specs, count, folder
        self.slot_bytes = sum(spec.nbytes for spec in (*leaves(specs), STAMP))
        self._files: list[ScratchFile] = []
        self.values, self._stamps = map_leaves(self._allocate, (specs, STAMP))

    def have(self, slots: Ids, owners: Ids) -> np.ndarray:
        """Which of these owners have a value. A slot may lie beyond the last."""
        found: np.ndarray = self._stamps.take(slots, mode="clip") == owners + 1
        return found

    def take(self, slots: Ids) -> Nested:
        return map_leaves(lambda array: array.take(slots, axis=0), self.values)

    def put(self, slots: Ids, owners: Ids, values: Nested) -> None:
        map_leaves(lambda array, rows: array.__setitem__(slots, rows), self.values, values)
        self._stamps[slots] = owners + 1

    def copy_to(self, larger: "Slots") -> None:
        used = np.flatnonzero(self._stamps)
        larger.put(used, self._stamps[used] - 1, self.take(used))

    def discard(self) -> None:
        """Give back whatever space would outlive this object."""

    def _allocate(self, spec: Spec) -> np.ndarray:
        shape = (self.count, *spec.shape)
        if self._folder is None or spec.nbytes == 0:
            return np.zeros(shape, spec.dtype)
        self._files.append(ScratchFile(self._folder, "annotation"))
        return self._files[-1].array(shape, spec.dtype)


class Annotation(Column):
    """A column with a slot for each step, stamped with the step's id."""

    updatable = True

    def __init__(self, name: str, slots: Slots) -> None:
        super().__init__(name, slots.specs)
        self.slots, self.step_bytes = slots, slots.slot_bytes

    def keys(self, ids: Ids) -> tuple[Ids, Ids]:
        """These steps' slots, and the owners that those must be stamped with."""
        return ids % self.slots.count, ids

    def covers(self, ids: Ids) -> np.ndarray:
        return self.slots.have(*self.keys(ids))

    def write(self, ids: Ids, values: Nested) -> None:
        self.slots.put(*self.keys(ids), values)

    def fetch(self, ids: Ids) -> Nested:
        (slots, owners), padding = self.keys(ids), ids < 0
        present = self.slots.have(slots, owners) | padding
        if not present.all():
            raise InputError(self._lacking(ids[~present][0]))
        values = self.slots.take(slots)
        for rows in leaves(values) if padding.any() else ():
            rows[padding] = rows.dtype.type()
        return values

    def _lacking(self, step: int) -> str:
        return (
            f"step {step} has no {self.name!r}: it was added since, or was not among the ids of "
            "the last annotate, which replaces the whole field. Fill it in with "
            f"update(ids, {self.name}=...), annotate again, remove it with "
            f"annotate({self.name!r}, None), or for rows of one step draw only those that have it "
            f"with where=Has({self.name!r})"
        )


@memory_advice("annotate with a function, which is given a chunk at a time")
def annotate(store: "Store", name: str, values: Any, ids: Any) -> None:
    """Buffer.annotate. The new annotation takes the old one's place only once it is complete."""
    require_free_name(name)
    if store.schema is not None and name in store.schema.extras:
        raise InputError(f"{name!r} is an extra field; change it with update(ids, {name}=...)")
    if values is None:
        store.set_annotation(name, None)
        return
    annotation = None
    with store.lock:
        history, ids = store.history, _annotated_ids(store, name, values, ids)
    try:
        for part, rows in _pieces(store, name, values, ids, history):
            if annotation is None:
                annotation = store.new_annotation(name, infer_specs(name, rows, 1))
            annotation.write(part, annotation.conform(rows, part.shape))
        if annotation is None:
            raise InputError(f"there are no steps to annotate with {name!r}")
        with store.lock:
            store.require_history(history)
            complete, annotation = annotation, None
            store.set_annotation(name, complete, ids)
    finally:
        if annotation is not None:
            annotation.slots.discard()


def _annotated_ids(store: "Store", name: str, values: Any, ids: Any) -> Ids:
    if ids is None:
        if not callable(values):
            cure = "pass its steps' ids=, or annotate with a function"
            store.alignment.require(f"the array for {name!r}", values, store.size, cure)
        return store.held_ids()
    store.alignment.require_same_history(ids)
    chosen = as_ids(ids).copy()
    if chosen.ndim != 1 or (np.diff(chosen) <= 0).any():
        raise InputError("ids must be one-dimensional and rising, as buffer.ids is")
    store.ring.require_issued(chosen)
    return chosen


def _pieces(
    store: "Store", name: str, values: Any, ids: Ids, history: int
) -> Iterator[tuple[Ids, Nested]]:
    """Ids and their values, oldest first, so that of ids that share a slot the held one wins."""
    if callable(values):
        for chunk in store.chunks(ids, history):
            chunk_ids = chunk["id"].copy()
            result = map_named(
                as_numbers, call_back(f"{name!r} annotation", values, Batch(chunk)), name
            )
            if any(np.isnan(leaf).any() for leaf in leaves(result)):
                raise InputError(f"the {name!r} annotation function gave NaN")
            yield chunk_ids, result
    elif len(ids):
        yield ids, values
