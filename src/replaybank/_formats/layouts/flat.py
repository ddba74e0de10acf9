"""Files with a row for each step: D4RL, SQIL-style dicts, stable-baselines' GAIL files and kin.

OGBench has D4RL's names, but its flagged row is a trajectory's final observation, and no step.
"""

from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import OPEN_IT_YOURSELF, part_of, shape_of
from replaybank._formats.columns import END_ROLES, find_columns
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import episode_bounds
from replaybank._formats.episodes import EpisodeList, StepRows
from replaybank._nested import Fields

_D4RL_NAMES = {"observations", "actions", "terminals"}
_OGBENCH_EXTRAS = {"qpos", "qvel", "button_states"}


def matches(container: Container, options: ReadOptions) -> bool:
    return container.kind is not None


def read(container: Container, options: ReadOptions) -> StepRows:
    if container.kind == "npy" and not options.columns:
        raise FormatError(
            f"it is a single .npy array, with no names for its parts; name its columns, as in "
            f'columns={{"obs": "array[0:2]", "action": "array[2]"}}, or {OPEN_IT_YOURSELF}'
        )
    is_d4rl = container.kind == "hdf5" and container.arrays.keys() >= _D4RL_NAMES
    return StepRows(find_columns(container.arrays, options), format="d4rl" if is_d4rl else None)


def is_ogbench(container: Container, options: ReadOptions) -> bool:
    """Whether it is OGBench's. A flat file can have the same names, so a guess is reported."""
    if options.format is not None:
        return container.kind is not None
    if container.kind is None or options.columns.keys() & END_ROLES:
        return False
    arrays = container.arrays
    if _is_compact(arrays):
        return True
    if container.kind != "npz":
        return False
    if not _D4RL_NAMES <= set(arrays) <= _D4RL_NAMES | _OGBENCH_EXTRAS or not _has_even_rows(
        arrays
    ):
        return False
    if not np.all(arrays["terminals"][arrays["terminals"].shape[0] - 1 :]):
        return False
    if _OGBENCH_EXTRAS & set(arrays):
        return True
    lengths = np.diff(episode_bounds("terminals", arrays["terminals"]))
    likely = bool(len(lengths) > 1 and lengths.min() == lengths.max() > 1)
    readings = [
        "OGBench's, where a flagged row is only a final observation",
        "a flat file, where a flagged row is a last step",
    ]
    taken, other = readings if likely else reversed(readings)
    cure = "flat" if likely else "ogbench"
    options.diagnostics.report(
        "ambiguous-layout", f"it was read as {taken}", f'if it is {other}, pass format="{cure}"'
    )
    return likely


def read_ogbench(container: Container, options: ReadOptions) -> EpisodeList:
    arrays = container.arrays
    if not set(arrays) >= _D4RL_NAMES or not _has_even_rows(arrays):
        raise FormatError("an OGBench file needs observations, actions and terminals, equally long")
    compact = _is_compact(arrays)
    finals = arrays["valids"][:] == 0 if compact else arrays["terminals"]
    bounds = episode_bounds("terminals", finals)
    per_row = {
        name: member
        for name, member in arrays.items()
        if shape_of(getattr(member, "rows", member))[:1] == (bounds[-1],)
    }
    if not (compact and "masks" in arrays):  # which then says how each flagged step ends
        del per_row["terminals"]

    def episode(at: int) -> Fields:
        start, stop = bounds[at : at + 2]
        steps = stop if options.rows else stop - 1  # or that order says what the last row is
        return {
            name: part_of(array, start, stop if name == "observations" else steps)
            for name, array in per_row.items()
        }

    return EpisodeList(
        range(len(bounds) - 1), episode, {"obs": "observations", "action": "actions"}
    )


def _is_compact(arrays: Fields) -> bool:
    """Whether OGBench's loader has flagged each last step too, and marked final rows not valid."""
    if not {*_D4RL_NAMES, "valids"} <= set(arrays) or "next_observations" in arrays:
        return False
    if not _has_even_rows(arrays) or shape_of(arrays["valids"]) != shape_of(arrays["terminals"]):
        return False
    final = arrays["valids"][:].reshape(-1) == 0
    flagged = final | np.append(final[1:], True)
    return bool(final[-1]) and np.array_equal(arrays["terminals"][:].reshape(-1), flagged)


def _has_even_rows(arrays: Any) -> bool:
    shapes = {name: shape_of(arrays[name]) for name in _D4RL_NAMES}
    rows = {shape[:1] for shape in shapes.values()}
    return len(rows) == 1 and rows.isdisjoint({(), (0,)}) and shapes["terminals"][1:] in ((), (1,))
