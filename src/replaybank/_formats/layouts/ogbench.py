"""OGBench: D4RL's names, but a flagged row is a trajectory's final observation, and no step."""

from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import View, shape_of
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodic import Episode, read_episodes
from replaybank._formats.findings import report
from replaybank._formats.flat_ends import episode_bounds
from replaybank._formats.picking import picked
from replaybank._nested import Fields

_NEEDED, _OPTIONAL = {"observations", "actions", "terminals"}, {"qpos", "qvel", "button_states"}


def is_ogbench(arrays: Any) -> bool:
    """A flat file without rewards can have the same three names, so a guess is reported."""
    if not _NEEDED <= set(arrays) <= _NEEDED | _OPTIONAL or not _has_even_rows(arrays):
        return False
    if not np.all(arrays["terminals"][arrays["terminals"].shape[0] - 1 :]):
        return False
    if _OPTIONAL & set(arrays):
        return True
    lengths = np.diff(episode_bounds("terminals", arrays["terminals"]))
    likely = bool(len(lengths) > 1 and lengths.min() == lengths.max() > 1)
    readings = [
        "OGBench's, where a flagged row is only a final observation",
        "a flat file, where a flagged row is a last step",
    ]
    taken, other = readings if likely else reversed(readings)
    cure = "flat" if likely else "ogbench"
    report("ambiguous-layout", f"it was read as {taken}", f'if it is {other}, pass format="{cure}"')
    return likely


def read_ogbench(arrays: Fields, options: ReadOptions) -> Dataset:
    if not set(arrays) >= _NEEDED or not _has_even_rows(arrays):
        raise FormatError("an OGBench file needs observations, actions and terminals, equally long")
    bounds = episode_bounds("terminals", arrays["terminals"])
    per_row = {name: own for name, own in arrays.items() if shape_of(own)[:1] == (bounds[-1],)}
    del per_row["terminals"]
    episodes = []
    for at in picked(options.episodes, len(bounds) - 1):
        start, stop = bounds[at : at + 2]
        rows = {
            name: View(own, start, stop - (name != "observations")) for name, own in per_row.items()
        }
        episodes.append(Episode(str(at), rows))
    return read_episodes(episodes, options)


def _has_even_rows(arrays: Any) -> bool:
    shapes = {name: shape_of(arrays[name]) for name in _NEEDED}
    rows = {shape[:1] for shape in shapes.values()}
    return len(rows) == 1 and rows.isdisjoint({(), (0,)}) and shapes["terminals"][1:] in ((), (1,))
