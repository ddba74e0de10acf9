"""What a file says of each episode: its position, its text, and the labels that an export noted."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT, Array, Taken, Text
from replaybank._formats.columns import Columns, free_name, names_a_task
from replaybank._formats.containers.metadata import parse_json
from replaybank._formats.dataset import Label, ReadOptions
from replaybank._formats.diagnostics import Diagnostics
from replaybank._store.labels import SOURCE_EPISODE, TABLE_FIELDS

_ROWS_AT_ONCE = 1 << 14
_RULE = f"text becomes a label if each episode has one value, of up to {LONGEST_TEXT:,} characters"


def label_of(values: Any) -> Label:
    """A label that every episode has."""
    return Label(np.asarray(values), np.ones(len(values), bool))


def labels_of(
    columns: Columns,
    firsts: np.ndarray,
    positions: np.ndarray,
    count: int,
    own: Mapping[str, Label],
    fields: Collection[str],
    options: ReadOptions,
) -> dict[str, Label]:
    """The labels of the episodes that start at these rows.

    They are at `positions` among the file's `count`, and `own` has the format's labels for them.
    A name that one of the extra `fields` has stays that field's.
    """
    labels = {SOURCE_EPISODE: label_of(positions), **own}
    tasks = []
    for name, text in columns.texts.items():
        if name in own:
            continue
        values = _by_episode(text, columns, firsts, positions, count)
        if values is None and not text.is_incidental:
            options.diagnostics.report("skipped", f"skipped {name!r}, which {text.reason}", _RULE)
        elif values is not None and any(values):
            taken = {*fields, *labels, *TABLE_FIELDS}
            diagnostics = Diagnostics(quiet=True) if text.is_incidental else options.diagnostics
            ours = free_name(name.replace(".", "_"), taken, diagnostics)
            labels[ours] = label_of(values.astype(str))
            tasks += [labels[ours]] if names_a_task(name) else []
    if tasks:
        labels.setdefault("task", tasks[0])
    return {name: label for name, label in labels.items() if name not in fields}


def _by_episode(
    text: Text, columns: Columns, firsts: np.ndarray, positions: np.ndarray, count: int
) -> np.ndarray | None:
    """Each episode's string, or None unless each has one that is short enough."""
    rows, origin = text.rows, columns.origin
    if rows.shape[0] == 1:
        values = np.repeat(rows[:], len(firsts))
    elif rows.shape[0] == columns.rows_in_file:
        values = _constants(rows if origin is None else Taken(rows, origin), firsts)
    elif rows.shape[0] == count:
        values = rows[:][positions]
    else:
        return None
    return None if values is None or max(map(len, values)) > LONGEST_TEXT else values


def _constants(rows: Array, firsts: np.ndarray) -> Any:
    values = np.empty(len(firsts), object)
    for start in range(0, rows.shape[0], _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        low, high = np.searchsorted(firsts, (start, start + len(part)))
        values[low:high] = part[firsts[low:high] - start]
        episodes = np.searchsorted(firsts, np.arange(start, start + len(part)), "right") - 1
        if (part != values[episodes]).any():
            return None
    return values


def read_note(text: Any, diagnostics: Diagnostics) -> dict[str, Any]:
    """An export's note, whose damage is no reason to refuse the steps."""
    try:
        return {} if text is None else parse_json("its note of labels", text)
    except FormatError as error:
        diagnostics.report("skipped", f"skipped the labels and info, since {error}")
        return {}


def noted_labels(
    note: Mapping[str, Any], positions: np.ndarray, count: int, diagnostics: Diagnostics
) -> dict[str, Label]:
    """The labels that an export of `count` episodes noted, for those at these positions."""
    labels: dict[str, Label] = {}
    noted = note.get("labels")
    for name, entry in noted.items() if isinstance(noted, dict) else ():
        try:
            label = _noted_label(entry, positions, count)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            diagnostics.report("skipped", f"skipped the label {name!r}, since {error}")
            continue
        if label.present.any():
            taken = {*labels, *TABLE_FIELDS, SOURCE_EPISODE}
            labels[free_name(name, taken, diagnostics)] = label
    return labels


def _noted_label(entry: Any, positions: np.ndarray, count: int) -> Label:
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
    return Label(values, present)


def as_info(said: Any, only_known: bool = False) -> dict[str, Any]:
    """What a file says, with None for numbers that JSON lacks."""
    pairs = said.items() if isinstance(said, Mapping) else ()
    known = {key: value for key, value in pairs if value is not None or not only_known}
    try:
        info: dict[str, Any] = json.loads(json.dumps(known), parse_constant=lambda _: None)
    except RecursionError:
        raise FormatError("its metadata is nested too deep") from None
    return info
