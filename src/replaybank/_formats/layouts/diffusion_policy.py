"""Diffusion Policy's replay buffer: `data/<key>` arrays, and `meta/episode_ends`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import shape_of
from replaybank._formats.columns import find_columns
from replaybank._formats.dataset import Dataset, Outline, ReadOptions
from replaybank._formats.flat import count_steps, read_columns
from replaybank._formats.part_names import has_usual_name, with_defaults
from replaybank._nested import Fields

_TELLS_THE_FUTURE = re.compile(r"^next_|action|reward|success", re.I)


def is_diffusion_policy(root: Mapping[str, Any]) -> bool:
    groups = [root.get("data"), root.get("meta")]
    return all(isinstance(own, Mapping) for own in groups) and "episode_ends" in root["meta"]


def read_diffusion_policy(root: Fields, options: ReadOptions) -> Dataset:
    """Its keys are free, so all that play no other part make up the observations."""
    data, ends = root["data"], root["meta"]["episode_ends"]
    given = {
        ours: theirs and theirs.removeprefix("data/") for ours, theirs in options.columns.items()
    }
    options = replace(options, columns=given)
    if not any(has_usual_name(name, "obs") for name in data):
        options = with_defaults(options, _observations(data, options))
    columns = find_columns(data, options)
    steps = count_steps(columns)
    is_list = len(shape_of(ends)) == 1 and ends.dtype.kind in "iu" and ends.shape[0] <= steps
    lengths = np.diff(ends[:].astype(np.int64), prepend=0) if is_list else np.empty(0)
    if ((lengths < 0) | (lengths > steps)).any() or lengths.sum() != steps:
        raise FormatError(
            f"'meta/episode_ends' must be integers that rise to {steps:,}, the number of actions; "
            "fetch it again"
        )
    lengths = lengths[lengths > 0]
    return read_columns(columns, options, Outline(lengths, np.zeros(len(lengths), bool)))


def _observations(data: Fields, options: ReadOptions) -> dict[str, str]:
    free = [n for n in data if not has_usual_name(n) and not _TELLS_THE_FUTURE.search(n)]
    names = {f"obs.{name.replace('.', '_')}": name for name in free}
    if not options.columns and all(f"next_{name}" in data for name in free):
        names |= {f"next_{ours}": f"next_{theirs}" for ours, theirs in names.items()}
    return names
