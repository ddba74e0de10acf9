"""Diffusion Policy's replay buffer: `data/<key>` arrays, and `meta/episode_ends`."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import shape_of
from replaybank._formats.columns import (
    Names,
    find_columns,
    has_usual_name,
)
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Outline
from replaybank._formats.episodes import StepRows
from replaybank._nested import Fields

_TELLS_THE_FUTURE = re.compile(r"^next_|action|reward|success", re.I)


def matches(container: Container, options: ReadOptions) -> bool:
    data, meta = container.arrays.get("data"), container.arrays.get("meta")
    return isinstance(data, Mapping) and isinstance(meta, Mapping) and "episode_ends" in meta


def read(container: Container, options: ReadOptions) -> StepRows:
    data, ends = container.arrays["data"], container.arrays["meta"]["episode_ends"]
    given = {
        ours: theirs and theirs.removeprefix("data/") for ours, theirs in options.columns.items()
    }
    columns = find_columns(data, replace(options, columns=given), _names(data, options))
    steps = columns.count_steps()
    is_list = len(shape_of(ends)) == 1 and ends.dtype.kind in "iu" and ends.shape[0] <= steps
    lengths = np.diff(ends[:].astype(np.int64), prepend=0) if is_list else np.empty(0)
    if ((lengths < 0) | (lengths > steps)).any() or lengths.sum() != steps:
        raise FormatError(
            f"'meta/episode_ends' must be integers that rise to {steps:,}, the number of actions; "
            "fetch it again"
        )
    return StepRows(columns, Outline(lengths[lengths > 0], finals=False))


def _names(data: Fields, options: ReadOptions) -> Names:
    """Makes observations of all keys that play no other role, since the format names none."""
    if any(has_usual_name(name, "obs") for name in data):
        return {}
    free = [n for n in data if not has_usual_name(n) and not _TELLS_THE_FUTURE.search(n)]
    names = {f"obs.{name.replace('.', '_')}": name for name in free}
    if not options.columns and all(f"next_{name}" in data for name in free):
        names |= {f"next_{ours}": f"next_{theirs}" for ours, theirs in names.items()}
    return names
