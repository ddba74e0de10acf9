"""What a file says of each episode: its position, its text, and the labels that an export noted."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT, Array, Taken
from replaybank._formats.columns import Columns, free_name, names_a_task
from replaybank._formats.containers.metadata import parse_json
from replaybank._formats.dataset import LabelValues, ReadOptions
from replaybank._formats.diagnostics import Diagnostics
from replaybank._formats.episodes import ListedEpisodes
from replaybank._store.labels import SOURCE_EPISODE, TABLE_FIELDS

_ROWS_AT_ONCE = 1 << 14
_RULE = f"text becomes a label if each episode has one value, of up to {LONGEST_TEXT:,} characters"


def label_of(values: Any) -> LabelValues:
    """A label that every episode has."""
    return LabelValues(np.asarray(values), np.ones(len(values), bool))


class Note(NamedTuple):
    """What an export wrote beside its steps, unchecked."""

    labels: dict[str, Any]
    info: Any


@dataclass
class Labeller:
    """Gives the labels of the episodes that were read. An extra field keeps its name to itself."""

    columns: Columns
    starts: np.ndarray | None  # the first rows of the listed episodes; None if only jumps end them
    listing: ListedEpisodes
    note: Note
    extras: Collection[str]
    options: ReadOptions

    def labels(self, firsts: np.ndarray) -> dict[str, LabelValues]:
        """Dataset.labels. Jumps may have cut a listed episode into several."""
        if self.starts is None:
            listing = ListedEpisodes(np.arange(len(firsts)), range(len(firsts)), {})
        else:
            listing = self.listing.take(np.searchsorted(self.starts, firsts, "right") - 1)
        labels = {SOURCE_EPISODE: label_of(listing.positions), **listing.labels}
        labels |= _noted_labels(self.note, listing, self.options.diagnostics)
        stated = labels.keys() - {SOURCE_EPISODE}
        texts = {name: text for name, text in self.columns.texts.items() if name not in stated}
        tasks = []
        for name, text in texts.items():
            diagnostics = (
                Diagnostics(quiet=True) if text.is_incidental else self.options.diagnostics
            )
            values = self._by_episode(text.rows, firsts, listing)
            if values is None or max(map(len, values)) > LONGEST_TEXT:
                diagnostics.report("skipped", f"skipped {name!r}, which {text.reason}", _RULE)
            elif any(values):
                taken = {*self.extras, *labels, *TABLE_FIELDS}
                ours = free_name(name.replace(".", "_"), taken, diagnostics)
                labels[ours] = label_of(values.astype(str))
                tasks += [labels[ours]] if names_a_task(name) else []
        if tasks:
            labels.setdefault("task", tasks[0])
        return {name: label for name, label in labels.items() if name not in self.extras}

    def _by_episode(
        self, rows: Array, firsts: np.ndarray, listing: ListedEpisodes
    ) -> np.ndarray | None:
        """Each episode's string, given one for the file, each step or each episode."""
        if rows.shape[0] == 1:
            return np.repeat(rows[:], len(firsts))
        if rows.shape[0] == self.columns.rows_in_file:
            origin = self.columns.origin
            return _constants(rows if origin is None else Taken(rows, origin), firsts)
        return rows[:][listing.positions] if rows.shape[0] == len(listing.ids) else None


def _constants(rows: Array, firsts: np.ndarray) -> np.ndarray | None:
    """The value of each episode, or None if any has several."""
    values = np.empty(len(firsts), object)
    for start in range(0, rows.shape[0], _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        low, high = np.searchsorted(firsts, (start, start + len(part)))
        values[low:high] = part[firsts[low:high] - start]
        episodes = np.searchsorted(firsts, np.arange(start, start + len(part)), "right") - 1
        if (part != values[episodes]).any():
            return None
    return values


def read_note(text: Any, diagnostics: Diagnostics) -> Note:
    """An export's note, whose damage is no reason to refuse the steps."""
    try:
        note = {} if text is None else parse_json("its note of labels", text)
    except FormatError as error:
        note = {}
        diagnostics.report("skipped", f"skipped the labels and info, since {error}")
    labels = note.get("labels")
    return Note(labels if isinstance(labels, dict) else {}, note.get("info"))


def _noted_labels(
    note: Note, listing: ListedEpisodes, diagnostics: Diagnostics
) -> dict[str, LabelValues]:
    labels: dict[str, LabelValues] = {}
    for name, entry in note.labels.items():
        try:
            label = _noted_label(entry, listing.positions, len(listing.ids))
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            diagnostics.report("skipped", f"skipped the label {name!r}, since {error}")
            continue
        if label.present.any():
            labels[free_name(name, {*labels, *TABLE_FIELDS, SOURCE_EPISODE}, diagnostics)] = label
    return labels


def _noted_label(entry: Any, positions: np.ndarray, count: int) -> LabelValues:
    every, dtype = entry["values"], np.dtype(str(entry["dtype"]))
    if len(every) != count:
        raise ValueError(f"it is for {len(every):,} episodes, and {count:,} were found")
    if dtype.kind not in "biufU" or dtype.itemsize > 8 or dtype.shape:
        raise ValueError(f"it has the dtype {dtype}")
    picked = [every[position] for position in positions.tolist()]
    present = np.array([value is not None for value in picked])
    known = np.array([value for value in picked if value is not None], dtype)
    values = np.zeros((len(picked), *known.shape[1:]), known.dtype)
    values[present] = known
    return LabelValues(values, present)


def as_info(said: Any, only_known: bool = False) -> dict[str, Any]:
    """What a file says, with None for numbers that JSON lacks."""
    pairs = said.items() if isinstance(said, Mapping) else ()
    known = {key: value for key, value in pairs if value is not None or not only_known}
    try:
        info: dict[str, Any] = json.loads(json.dumps(known), parse_constant=lambda _: None)
    except RecursionError:
        raise FormatError("its metadata is nested too deep") from None
    return info
