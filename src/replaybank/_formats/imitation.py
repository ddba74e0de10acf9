"""The imitation package's .npz: trajectories laid end to end, each with its final observation."""

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.columns import find_columns
from replaybank._formats.dataset import Dataset, Ending, ReadOptions
from replaybank._formats.flat import count_steps, read_runs, require_rows
from replaybank._formats.flat_ends import read_flags
from replaybank._nested import Fields

_PER_EPISODE = ("indices", "terminal")


def is_imitation(arrays: Fields) -> bool:
    return arrays.keys() >= {"obs", "acts", *_PER_EPISODE}


def read_imitation(arrays: Fields, options: ReadOptions) -> Dataset:
    for name in _PER_EPISODE:
        if len(getattr(arrays.get(name), "shape", ())) != 1:
            raise FormatError(f"an imitation file needs {name!r}, a list of numbers")
    per_step = {name: array for name, array in arrays.items() if name not in _PER_EPISODE}
    columns = find_columns(per_step, options.columns)
    steps = count_steps(columns)
    splits = arrays["indices"][:]
    stops = np.append(splits, steps)
    if (splits.size and splits.dtype.kind not in "iu") or (np.diff(stops, prepend=0) <= 0).any():
        raise FormatError(f"'indices' must be increasing integers between 1 and {steps - 1}")
    because = f"there are {steps:,} actions in {len(stops):,} episodes"
    require_rows(columns, {"terminal": arrays["terminal"]}, len(stops), because)
    require_rows(columns, {"obs": columns.roles["obs"]}, steps + len(stops), because)
    # Its rollout collector sets `terminal` on every finished episode, timeouts included.
    done = read_flags("terminal", arrays["terminal"])
    ending = np.zeros(steps, np.int8)
    ending[stops.astype(np.int64) - 1] = np.where(done, Ending.DONE, Ending.TRUNCATED)
    return Dataset(steps, read_runs(columns, columns.extras(steps, options.fields), ending, True))
