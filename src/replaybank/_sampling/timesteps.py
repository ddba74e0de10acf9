"""The view whose elements are observations, each with the action and reward that led to it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from replaybank._arguments import one_of, truth_value, whole_number
from replaybank._casting import Ids
from replaybank._errors import InputError
from replaybank._native import End, Random, timesteps
from replaybank._nested import Fields, get_at, leaf_paths, leaves
from replaybank._sampling.rows import Read, RowOptions, Rows, require_free
from replaybank._sampling.selectors import Rule
from replaybank._sampling.views import View
from replaybank._store.placement import Placement, copy_with

_FLAGS = ("is_first", "is_last", "is_terminal", "obs_known")
# The fields of a step that these rows lack, and what stands for each.
_REPLACED = {
    "next_obs": "the next element's obs",
    "terminated": "is_terminal",
    "truncated": "is_last & ~is_terminal",
    "next_known": "obs_known",
}


@dataclass(frozen=True)
class Timesteps(View):
    """`length` observations from the drawn step's on, with the `action` and `reward` before each.

    An episode of T steps is T + 1 elements: the first has zeros for `action` and `reward`, and the
    last is the final observation. Fields are `(batch, time, ...)`, with `is_first`, `is_last`,
    `is_terminal`, `obs_known` and `mask`. Extra fields and `step_id` are those of the step that
    starts at the element, and zeros and -1 at a final observation. A step whose predecessor has
    been evicted is not drawn.

    Args:
        across_episodes: a row runs on into its stream's later episodes, so that ends are seen as
            often as they occur. Labels then have an entry for each element.
        pad: None draws only steps with `length` elements available; "zeros" and "edge" draw the
            others too, and pad.
    """

    length: int
    across_episodes: bool = False
    pad: Literal["zeros", "edge"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))
        across = truth_value("across_episodes", self.across_episodes)
        object.__setattr__(self, "across_episodes", across)
        one_of("pad", self.pad, (None, "zeros", "edge"))

    def _rule(self) -> Rule:
        if self.pad is not None:
            return Rule(needs_previous=True)
        if self.across_episodes:
            return Rule(needs_previous=True, run=self.length)
        ended = dict.fromkeys(End, max(self.length - 2, 0))
        return Rule({**ended, End.OPEN: self.length - 1}, needs_previous=True)

    def _needs(self) -> str:
        start = "a step that starts its episode or whose predecessor is still held"
        if self.pad is not None:
            return start
        within = "stream" if self.across_episodes else "episode"
        return f"{start}, with {self.length} elements of its {within} from there on (or pass pad=)"

    def _layout(self) -> dict[str, Any]:
        return {"view": "Timesteps"}

    def _check(self, options: RowOptions) -> None:
        if options.goals is not None:
            raise InputError(
                "Timesteps cannot take hindsight=, since a new goal can end an episode before a "
                "row's first element; write relabelled episodes with add_hindsight"
            )
        for name in options.fields or ():
            if (field := name.partition(".")[0]) in _REPLACED:
                raise InputError(f"Timesteps has no {field!r}; use {_REPLACED[field]}")
        require_free(options, *_FLAGS, by="Timesteps")
        for name in options.filtered if self.across_episodes else ():
            if name in options.store.labels:
                raise InputError(
                    "with across_episodes, rows would run on into episodes that where= excludes "
                    f"by the label {name!r}; draw from a subset, or pad rows instead"
                )

    def _rows(self, options: RowOptions) -> Rows:
        self._check(options)
        return TimestepRows(self, options)


class TimestepRows(Rows):
    """Reads each element's fields from the step that starts there, or from the one that led there.

    The latter are the row's steps for `steps_of` and `assemble`, and so for `reward=`.
    """

    def __init__(self, view: Timesteps, options: RowOptions) -> None:
        store, self._view, self._timeline = options.store, view, options.timeline
        labels = options.labels if view.across_episodes else ()
        names = [name for name in (*options.names, *labels) if name not in _REPLACED]
        super().__init__(options, store.reader(names))
        if labels:
            self.labels = None
        self.unfinished = self.unfinished or view.pad == "edge"
        leading = [name for name in names if name.partition(".")[0] in ("action", "reward")]
        of_episode = [name for name in names if name in ("episode", "stream", "t", *labels)]
        self._leading = store.reader(leading)
        self._of_episode = store.reader(of_episode) if of_episode else None
        self._own = store.reader(name for name in names if name not in leading + of_episode)
        numbers = store.schema.numbers if store.schema else {}
        obs_paths = [path for path in leaf_paths(self._own.specs) if path[0] == "obs"]
        self._obs_leaves = [(get_at(numbers, path), path) for path in obs_paths]

    def placing(self, into: Placement) -> Rows:
        if len(into.rows) < into.size:  # final observations and edges are written by row number
            return self
        return copy_with(self, reader=self.reader.placing(into), _own=self._own.placing(into))

    def steps_of(self, ids: Ids) -> Ids:
        return timesteps(self._timeline, ids, self._view.length, self._view.across_episodes)[1]

    def assemble(self, step_ids: Ids, places: Ids, read: Read) -> Fields:
        return read(self._leading, places, places)

    def fetch(self, ids: Ids, random: Random) -> Any:
        step_ids, previous, first, last, terminal, known, mask, places, records = timesteps(
            self._timeline, ids, self._view.length, self._view.across_episodes
        )
        fields = self._own.fetch(step_ids, step_ids)
        for number, path in self._obs_leaves:  # the final observations
            self.store.read_tails(number, records, get_at(fields, path), places)
        fields.update(self.assemble(previous, previous, self.read_stored))
        if self._of_episode:
            owners = np.where(last, previous, step_ids)
            fields.update(self._of_episode.fetch(owners, owners))
            if "t" in fields:
                fields["t"] += last
        fields["is_first"], fields["is_last"], fields["is_terminal"] = first, last, terminal
        fields["obs_known"], fields["mask"], fields["step_id"] = known, mask, step_ids
        return (fields, self.copier.fetch(ids, previous, random)) if self.copier else fields

    def finish(self, fetched: Any) -> Fields:
        fields = fetched
        if self.copier:  # for a reward function
            fields, copies = fetched
            self.copier.finish(copies)
            if "reward" in fields:
                fields["reward"][copies.places >= 0] = copies.steps["reward"]
        if self._view.pad == "edge":
            _repeat_edges(fields)
        return self.reader.finish(fields)


def _repeat_edges(fields: Fields) -> None:
    """Fill each row's padding with its last real element."""
    rows, columns = (~fields["mask"]).nonzero()
    edges = fields["mask"].sum(axis=1)[rows] - 1
    for name in fields.keys() - {"mask", "step_id"}:
        for leaf in leaves(fields[name]):
            leaf[rows, columns] = leaf[rows, edges]
