"""The imitation package's trajectories, each with its final observation.

Its rollout collector sets `terminal` on every finished episode, timeouts included, so that flag is
passed on as `dones`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Block, Unreadable, flag_on_last, shape_of
from replaybank._formats.columns import find_columns
from replaybank._formats.containers.arrow import ArrowFile, as_numpy, element_dtype, list_depth
from replaybank._formats.containers.metadata import inside, read_json
from replaybank._formats.dataset import Dataset, Outline, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.flat import count_steps, read_columns, require_rows
from replaybank._formats.flat_ends import last_steps, read_flags
from replaybank._formats.picking import picked
from replaybank._nested import Fields

_PER_EPISODE = ("indices", "terminal")


def is_imitation(arrays: Any) -> bool:
    return all(name in arrays for name in ("obs", "acts", *_PER_EPISODE))


def read_imitation(arrays: Fields, options: ReadOptions) -> Dataset:
    """The .npz, with trajectories laid end to end."""
    for name in _PER_EPISODE:
        if len(shape_of(arrays.get(name))) != 1:
            raise FormatError(f"an imitation file needs {name!r}, a list of numbers")
    per_step = {name: array for name, array in arrays.items() if name not in _PER_EPISODE}
    columns = find_columns(per_step, options)
    steps = count_steps(columns)
    splits = arrays["indices"][:]
    whole_numbers = splits.size == 0 or splits.dtype.kind in "iu"
    lengths = np.diff(splits.astype(np.int64), prepend=0, append=steps) if whole_numbers else None
    if lengths is None or (lengths <= 0).any() or (splits > steps).any():
        raise FormatError(f"'indices' must be increasing integers between 1 and {steps - 1}")
    because = f"there are {steps:,} actions in {len(lengths):,} episodes"
    require_rows(columns, {"terminal": arrays["terminal"]}, len(lengths), because)
    if options.columns.keys().isdisjoint(("done", "terminated")):
        columns.roles["done"] = last_steps(lengths, read_flags("terminal", arrays["terminal"]))
        columns.file_names["done"] = "terminal"
    return read_columns(columns, options, Outline(lengths, np.ones(len(lengths), bool)))


def shards_of(folder: Path) -> list[Path]:
    """The files of a folder that Hugging Face's `datasets` saved; none for another folder."""
    if not (folder / "state.json").is_file():
        return []
    listed = read_json(folder / "state.json").get("_data_files")
    entries = listed if isinstance(listed, list) else []
    return [inside(folder, entry.get("filename")) for entry in entries if isinstance(entry, dict)]


def is_imitation_folder(folder: Path) -> bool:
    shards = shards_of(folder)
    return bool(shards) and {"obs", "acts", "terminal"} <= set(ArrowFile(shards[0]).schema.names)


def read_imitation_folder(folder: Path, options: ReadOptions) -> Dataset:
    """Arrow shards, with a row for each trajectory."""
    rows = [row for shard in shards_of(folder) for row in _rows(ArrowFile(shard))]
    chosen = picked(options.episodes, len(rows))
    return read_episodes([Episode(str(at), _arrays(*rows[at])) for at in chosen], options, True)


def _rows(file: ArrowFile) -> Iterator[tuple[ArrowFile, dict[str, Any]]]:
    """The cells stay in the mapped file until they are read."""
    names = file.schema.names
    for batch in zip(*map(file.batches, names), strict=True):
        for row in range(len(batch[0])):
            yield file, {name: own[row : row + 1] for name, own in zip(names, batch, strict=True)}


def _arrays(file: ArrowFile, cells: dict[str, Any]) -> Fields:
    with file.reading():
        arrays = {name: _array(cell) for name, cell in cells.items() if name != "terminal"}
        done = "terminal" in cells and cells["terminal"].to_pylist() == [True]
    steps = shape_of(arrays.get("acts"))[:1]
    return {**arrays, "dones": flag_on_last(steps[0], done)} if steps else arrays


def _array(cell: Any) -> Any:
    if element_dtype(cell.type) is None:  # `infos` are jsonpickle strings
        return Unreadable("holds text, which is never decoded")
    values = as_numpy(cell)
    if values is None:
        return Unreadable("holds lists of unequal length")
    if not list_depth(cell.type):
        return np.empty(())
    return Block(values.shape[1:], values.dtype, lambda: np.asarray(as_numpy(cell))[0])
