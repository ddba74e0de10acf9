"""The JSON object in which an export keeps its labels and `info`, for `load` to read back.

The caller holds the buffers' locks.
"""

import json
from collections.abc import Collection, Mapping

import numpy as np

from replaybank._casting import Ids
from replaybank._formats.dataset import LabelValues
from replaybank._formats.writers.layout import Rules, as_plain_numbers, renamed
from replaybank._formats.writers.steps import ExportedSteps, OutputArray, widest
from replaybank._nested import Fields
from replaybank._store.labels import SOURCE_EPISODE
from replaybank._store.schema import Spec
from replaybank._store.store import Store

_MOST_BYTES = 64 << 20  # Arrow also keeps it in base64, and opens no file with 100 MB of that
_FEWEST_BYTES_A_VALUE = 3
_TOO_LARGE = "since labels and info may take 64 MB of JSON; a checkpoint holds more, with save"


def note_of(
    stores: Mapping[str, Store],
    steps: ExportedSteps,
    extras: Collection[str],
    rules: Rules,
    losses: list[str],
    settled: Collection[str] = (),
) -> Fields:
    """The note, empty if there is nothing to keep. `extras` are the file's extra fields.

    If not all fits, the smallest labels and entries of `info` are kept. The entries that are
    `settled` by the format itself are left out.
    """
    labels = _merged_labels(steps, losses)
    labels = renamed(labels, {name: _free_name(name, extras) for name in labels}, losses)
    info = _common_info(stores, settled, losses)
    parts = {("info", key): value for key, value in info.items()}
    for name, label in labels.items():
        if label.values.size * _FEWEST_BYTES_A_VALUE > _MOST_BYTES:
            losses.append(f"skipped the label {name!r}, {_TOO_LARGE}")
        else:
            parts["labels", name] = _entry(label)

    def note(places: Collection[tuple[str, str]]) -> Fields:
        grouped: Fields = {}
        for group, key in filter(places.__contains__, parts):
            grouped.setdefault(group, {})[key] = parts[group, key]
        return grouped

    def obstacle(places: Collection[tuple[str, str]]) -> str | None:
        if len(text := json.dumps(note(places))) > _MOST_BYTES:
            return _TOO_LARGE
        return None if rules.note_fits(text) else "for which this format has no room; HDF5 has"

    if obstacle(parts) is None:
        return note(parts)
    kept: set[tuple[str, str]] = set()
    for group, key in sorted(parts, key=lambda place: len(json.dumps(parts[place]))):
        if why := obstacle({*kept, (group, key)}):
            what = f"info[{key!r}]" if group == "info" else f"the label {key!r}"
            losses.append(f"skipped {what}, {why}")
        else:
            kept.add((group, key))
    return note(kept)


def labels_at(store: Store, ids: Ids) -> dict[str, LabelValues]:
    """The labels that any of these steps' episodes have, with an entry for each step."""
    labels = {}
    for name, column in store.labels.items():
        present = column.covers(ids)
        if present is not None and present.any():
            found = store.read(ids[present], [name])[name]
            labels[name] = LabelValues(_spread(found, present), present)
    return labels


def _spread(found: np.ndarray, present: np.ndarray) -> np.ndarray:
    values = np.zeros((len(present), *found.shape[1:]), found.dtype)
    values[present] = found
    return values


def _merged_labels(steps: ExportedSteps, losses: list[str]) -> dict[str, LabelValues]:
    """The sources' labels end to end, in forms that JSON can hold."""
    sources = [(labels_at(store, ids), np.zeros(len(ids), bool)) for store, ids in steps.firsts()]
    merged = {}
    for name in dict.fromkeys(name for labels, _ in sources for name in labels):
        if name == SOURCE_EPISODE:  # load makes it afresh, for the file that it reads
            continue
        own = [labels[name] for labels, _ in sources if name in labels]
        found = _joined(f"the label {name!r}", [values[kept] for values, kept in own], losses)
        if found is not None:
            masks = [labels[name].present if name in labels else none for labels, none in sources]
            present = np.concatenate(masks)
            merged[name] = LabelValues(_spread(found, present), present)
    return merged


def _joined(what: str, parts: list[np.ndarray], losses: list[str]) -> np.ndarray | None:
    if len({(part.shape[1:], part.dtype.kind == "U") for part in parts}) > 1:
        losses.append(f"skipped {what}, whose shape or type differs between the sources")
        return None
    if 0 in parts[0].shape[1:-1]:
        losses.append(f"skipped {what}, which is empty in a way that this format cannot express")
        return None
    if parts[0].dtype.kind == "U":
        return np.concatenate(parts)
    spec = widest(what, [Spec(part.shape[1:], part.dtype) for part in parts], losses)
    if (fitted := as_plain_numbers(spec)) != spec:
        losses.append(f"this format cannot hold {what} as {spec}; it was written as {fitted}")
    column = OutputArray((what,), fitted)
    as_complex = spec.dtype.kind == "c"
    return np.concatenate([column.values({what: p + 0j if as_complex else p}) for p in parts])


def _entry(label: LabelValues) -> Fields:
    pairs = zip(label.values.tolist(), label.present.tolist(), strict=True)
    return {
        "dtype": "str" if label.values.dtype.kind == "U" else label.values.dtype.name,
        "values": [value if present else None for value, present in pairs],
    }


def _free_name(name: str, extras: Collection[str]) -> str:
    while name in extras:  # a field that had to be renamed has taken it
        name = f"label_{name}"
    return name


def _common_info(
    stores: Mapping[str, Store], settled: Collection[str], losses: list[str]
) -> Fields:
    """What is true of every source, and all their `tasks`."""
    infos = [_json_values(store.info, losses) for store in stores.values()]
    common, differing = {}, []
    for key in dict.fromkeys(key for info in infos for key in info if key not in settled):
        given = [info[key] for info in infos if key in info]
        texts = [json.dumps(value, sort_keys=True) for value in given]
        if len(texts) == len(infos) and len(set(texts)) == 1:
            common[key] = given[0]
        elif key == "tasks" and all(isinstance(tasks, list) for tasks in given):
            common[key] = list({json.dumps(task): task for one in given for task in one}.values())
        else:
            differing.append(repr(key))
    if differing:
        losses.append(f"skipped {', '.join(differing)} of info, on which the sources do not agree")
    return common


def _json_values(info: Fields, losses: list[str]) -> Fields:
    kept = {}
    for key, value in info.items():
        try:
            kept.update(json.loads(json.dumps({key: value})))
        except (TypeError, ValueError, RecursionError) as error:
            losses.append(f"skipped info[{key!r}], which is not JSON: {error}")
    return kept
