"""Makes one batch of the rows that several shards gave."""

from collections.abc import Mapping

import numpy as np

from replaybank._casting import INT64, Ids
from replaybank._errors import InputError
from replaybank._native import interleave
from replaybank._nested import Fields, map_leaves, named_leaves
from replaybank._sampling.merging import Merger, padded_alike
from replaybank.integrations.ray._fleet import Call
from replaybank.integrations.ray._ids import IdLayout

_NUMBERED_BY_SHARD = ("id", "step_id", "episode")


class Joiner:
    def __init__(self, layout: IdLayout, ragged: bool) -> None:
        self._layout, self._ragged = layout, ragged

    def of_shards(
        self, parts: Mapping[int, Fields], calls: Mapping[int, Call], shards: Ids
    ) -> Fields:
        """Row i comes from shards[i]. The rows of a shard that gave no part are left out."""
        numbers = sorted(parts)
        places = np.full(max(int(shards.max()), numbers[-1]) + 1, -1)
        places[numbers] = range(len(numbers))
        places = places[shards]
        renumbered = [self._renumbered(parts[n], n, calls[n].life) for n in numbers]
        return self._merged(renumbered, places[places >= 0])

    def end_to_end(self, parts: list[Fields]) -> Fields:
        if len(parts) > 1:
            counts = [len(part["id"]) for part in parts]
            parts = [self._merged(parts, np.repeat(np.arange(len(parts)), counts))]
        return _trimmed(parts[0]) if self._ragged else parts[0]

    def _renumbered(self, part: Fields, shard: int, life: int) -> Fields:
        names = (name for name in _NUMBERED_BY_SHARD if name in part and part[name].dtype == INT64)
        return {**part, **{name: self._layout.joined(part[name], shard, life) for name in names}}

    def _merged(self, parts: list[Fields], places: Ids) -> Fields:
        parts = padded_alike(parts) if self._ragged else parts
        merged, complete = interleave(parts, places)
        if complete:
            return merged
        _require_same_fields(parts)
        return Merger(("a shard",) * len(parts)).merge(parts, places)


def _require_same_fields(parts: list[Fields]) -> None:
    first, *others = ({(n, leaf.shape[1:]) for n, leaf in named_leaves(own)} for own in parts)
    for other in others:
        for name, _ in sorted(first ^ other)[:1]:
            raise InputError(
                f"the shards differ in the field {name!r}; every writer must write the same "
                "fields, with the same shapes"
            )


def _trimmed(fields: Fields) -> Fields:
    """Whole episodes, padded only to the longest of these."""
    width, longest = fields["mask"].shape[1], int(fields["mask"].sum(axis=1).max())

    def trim(leaf: np.ndarray) -> np.ndarray:
        return leaf[:, :longest].copy() if leaf.shape[1:2] == (width,) else leaf

    return map_leaves(trim, fields) if longest < width else fields
