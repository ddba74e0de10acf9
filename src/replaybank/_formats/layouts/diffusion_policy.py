"""Diffusion Policy's replay buffer: `data/<key>` arrays, and `meta/episode_ends`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import shape_of
from replaybank._formats.columns import find_columns, loose_observations
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.episode_ends import Outline
from replaybank._formats.episodes import StepRows


def matches(container: Container, options: ReadOptions) -> bool:
    data, meta = container.arrays.get("data"), container.arrays.get("meta")
    return isinstance(data, Mapping) and isinstance(meta, Mapping) and "episode_ends" in meta


def read(container: Container, options: ReadOptions) -> StepRows:
    data, ends = container.arrays["data"], container.arrays["meta"]["episode_ends"]
    given = {
        ours: theirs and theirs.removeprefix("data/") for ours, theirs in options.columns.items()
    }
    options = replace(options, columns=given)
    columns = find_columns(data, options, loose_observations(data, options))
    steps = columns.count_steps()
    is_list = len(shape_of(ends)) == 1 and ends.dtype.kind in "iu" and ends.shape[0] <= steps
    lengths = np.diff(ends[:].astype(np.int64), prepend=0) if is_list else np.empty(0)
    if ((lengths < 0) | (lengths > steps)).any() or lengths.sum() != steps:
        raise FormatError(
            f"'meta/episode_ends' must be integers that rise to {steps:,}, the number of actions; "
            "fetch it again"
        )
    return StepRows(columns, Outline(lengths[lengths > 0], finals=False))
