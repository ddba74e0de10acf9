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
from replaybank._formats.containers.container import Container
from replaybank._formats.containers.metadata import inside, read_json
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Outline, last_steps, read_flags
from replaybank._formats.episodes import EpisodeList, StepRows
from replaybank._nested import Fields

_NAMES = {"obs": "obs", "action": "acts", "reward": "rews", "done": "dones"}
_PER_EPISODE = ("indices", "terminal")


def is_file(container: Container, options: ReadOptions) -> bool:
    return all(name in container.members for name in ("obs", "acts", *_PER_EPISODE))


def read_file(container: Container, options: ReadOptions) -> StepRows:
    """Reads the .npz, which has the trajectories laid end to end."""
    arrays = container.arrays
    for name in _PER_EPISODE:
        if len(shape_of(arrays.get(name))) != 1:
            raise FormatError(f"an imitation file needs {name!r}, a list of numbers")
    per_step = {name: array for name, array in arrays.items() if name not in _PER_EPISODE}
    columns = find_columns(per_step, options, _NAMES)
    steps = columns.count_steps()
    splits = arrays["indices"][:]
    whole_numbers = splits.size == 0 or splits.dtype.kind in "iu"
    lengths = np.diff(splits.astype(np.int64), prepend=0, append=steps) if whole_numbers else None
    if lengths is None or (lengths <= 0).any() or (splits > steps).any():
        raise FormatError(f"'indices' must be increasing integers between 1 and {steps - 1}")
    because = f"there are {steps:,} actions in {len(lengths):,} episodes"
    columns.require_rows({"terminal": arrays["terminal"]}, len(lengths), because)
    if options.columns.keys().isdisjoint(("done", "terminated")):
        columns.roles["done"] = last_steps(lengths, read_flags("terminal", arrays["terminal"]))
        columns.file_names["done"] = "terminal"
    return StepRows(columns, Outline(lengths, finals=True))


def is_folder(container: Container, options: ReadOptions) -> bool:
    shards = _shards(container.folder)
    return bool(shards) and {"obs", "acts", "terminal"} <= set(ArrowFile(shards[0]).schema.names)


def read_folder(container: Container, options: ReadOptions) -> EpisodeList:
    """Reads the Arrow shards, which have a row for each trajectory."""
    rows = [row for shard in _shards(container.folder) for row in _rows(ArrowFile(shard))]
    return EpisodeList(
        range(len(rows)), lambda at: _arrays(*rows[at]), _NAMES, finals_expected=True
    )


def _shards(folder: Path | None) -> list[Path]:
    """The files of a folder that Hugging Face's `datasets` saved; none for anything else."""
    if folder is None or not (folder / "state.json").is_file():
        return []
    listed = read_json(folder / "state.json").get("_data_files")
    entries = listed if isinstance(listed, list) else []
    return [inside(folder, entry.get("filename")) for entry in entries if isinstance(entry, dict)]


def _rows(file: ArrowFile) -> Iterator[tuple[ArrowFile, dict[str, Any]]]:
    """Each row's cells, which stay in the mapped file until they are read."""
    names = file.schema.names
    for batch in zip(*map(file.batches, names), strict=True):
        for row in range(len(batch[0])):
            yield file, {name: part[row : row + 1] for name, part in zip(names, batch, strict=True)}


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
