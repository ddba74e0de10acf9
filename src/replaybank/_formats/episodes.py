"""What a layout hands over: its episodes if it keeps them apart, and otherwise its rows."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import (
    Array,
    Block,
    Encoded,
    Joined,
    Mismatched,
    RowRange,
    Text,
    Unavailable,
    Unreadable,
    chunk_slices,
    shape_of,
)
from replaybank._formats.columns import Columns, Names, find_columns, role_of
from replaybank._formats.dataset import LabelValues, ReadOptions, Splits, picked
from replaybank._formats.episode_ends import Outline
from replaybank._formats.row_orders import STEPS, RowOrder
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves

_NOT_PER_STEP = np.empty(())
_NO_TEXT = np.array([""], object)
_MOST_LISTED = 20


@dataclass(frozen=True)
class EpisodeList:
    """A dataset whose episodes each have their own arrays. Only the picked ones are opened.

    An episode's arrays are equally long, but its observations may have one more row, the final one.
    """

    ids: Sequence[str | int]  # what messages call the episodes
    arrays: Callable[[int], Fields]  # the nested lazy arrays of the episode at a position
    # The format's names for our fields, or a function that finds them from an episode's arrays.
    names: Names | Callable[[Fields], Names] = field(default_factory=dict)
    splits: Splits = field(default_factory=dict)
    finals_expected: bool = False  # whether to warn even if no episode has its final observation
    details: Mapping[str, Any] = field(default_factory=dict)  # as in Dataset
    # JSON values for Buffer.info, or a function of the file's names for our fields that has them.
    info: Mapping[str, Any] | Callable[[Names], Mapping[str, Any]] = field(default_factory=dict)
    # The format's own labels, each a function of the positions of the episodes that are read.
    labels: Mapping[str, Callable[[np.ndarray], LabelValues | None]] = field(default_factory=dict)
    note: Any = None  # an export's JSON, unless the container has it
    rows: RowOrder = STEPS
    states: Collection[str] = ()  # the other arrays that go with the observation, not the action
    format: str | None = None  # as in StepRows
    must_agree: bool = False  # whether a field that differs between episodes is an error
    may_hold_more: bool = False  # as in Outline


class ListedEpisodes(NamedTuple):
    """Some of a file's episodes: their positions among all its `ids`, and the format's labels."""

    positions: np.ndarray
    ids: Sequence[str | int]
    labels: Mapping[str, LabelValues]

    def take(self, rows: np.ndarray) -> "ListedEpisodes":
        labels = {
            name: LabelValues(*(part[rows] for part in both)) for name, both in self.labels.items()
        }
        return ListedEpisodes(self.positions[rows], self.ids, labels)


@dataclass(frozen=True)
class StepRows:
    """A dataset whose arrays run through all its episodes, with a row for each step."""

    columns: Columns
    outline: Outline | None = None  # without one, the columns must show where episodes end
    details: Mapping[str, Any] = field(default_factory=dict)
    format: str | None = None  # a more exact name than the registry's
    note: Any = None
    info: Mapping[str, Any] | Callable[[Names], Mapping[str, Any]] = field(default_factory=dict)
    listing: ListedEpisodes | None = None  # the outline's episodes, if picked from a list
    rows: RowOrder = STEPS
    states: Collection[str] = ()  # as in EpisodeList


def line_up(episodes: EpisodeList, options: ReadOptions) -> StepRows:
    """The picked episodes end to end, with their outline, so that one chunk can hold many."""
    positions = picked(options.episodes, len(episodes.ids), episodes.splits)
    ids = [str(episodes.ids[at]) for at in positions]
    arrays = [episodes.arrays(at) for at in positions]
    names = episodes.names(arrays[0]) if callable(episodes.names) else episodes.names
    columns = find_columns(joined(arrays, ids, episodes.must_agree), options, names)
    lengths = _checked_lengths(columns, ids)
    kept = lengths > 0
    if not kept.all():
        count, first = np.sum(~kept), ids[int(np.argmin(kept))]
        message = f"skipped {count:,} episodes with no steps, as {first!r}"
        options.diagnostics.report("skipped-episodes", message)
    finals = kept & _has_finals(columns.roles["obs"], lengths)
    lacking = np.flatnonzero(kept & ~finals)
    is_shifted = (options.rows or episodes.rows) != STEPS  # which makes last rows final ones
    if lacking.size and not is_shifted and (episodes.finals_expected or finals.any()):
        options.diagnostics.report(
            "missing-final-observation",
            f"{lacking.size:,} episodes lack their final observation, the first being "
            f"{ids[lacking[0]]!r}; their last steps have an unknown successor",
        )

    def per_step(array: Any) -> Any:
        if isinstance(array, Text):
            return _text_per_step(array, lengths)
        if isinstance(array, Mismatched):
            at, rows = array.example
            return array if rows - lengths[at] in (0, 1) else _NOT_PER_STEP
        if not isinstance(array, Joined):
            return array
        fits = np.isin(array.lengths - lengths, (0, 1))
        if fits.all():
            return _resized(array, lengths)
        return _misfit(array, fits, lengths, ids) if episodes.must_agree else _NOT_PER_STEP

    def place(row: int) -> str:
        at = int(np.searchsorted(np.cumsum(lengths), row, "right"))
        return f"row {row - lengths[:at].sum():,} of the episode {ids[at]!r}"

    obs = map_leaves(lambda array: _resized(array, lengths + finals), columns.roles["obs"])
    roles, others = {**columns.roles, "obs": obs}, map_leaves(per_step, columns.others)
    texts = {name: per_step(text) for name, text in columns.texts.items()}
    columns = replace(columns, roles=roles, others=others, place=place, texts=texts)
    outline = Outline(lengths[kept], finals[kept], episodes.may_hold_more)
    found = np.array(positions)[kept]
    labels = {name: label for name, get in episodes.labels.items() if (label := get(found))}
    listing = ListedEpisodes(found, episodes.ids, labels)
    shared = ("details", "format", "note", "info", "rows", "states")
    return StepRows(columns, outline, listing=listing, **{k: getattr(episodes, k) for k in shared})


def listed(episodes: Sequence[Any]) -> str:
    """Some episodes, for a message."""
    more = len(episodes) - _MOST_LISTED
    names = ", ".join(map(str, episodes[:_MOST_LISTED])) + (f" and {more:,} more" * (more > 0))
    return f"the episode{'s' * (len(episodes) > 1)} {names}"


def joined(members: list[Any], ids: list[str], must_agree: bool) -> Nested:
    """One member of every episode as one; None stands for an episode that lacks it."""
    shapes = set(map(shape_of, members))
    if all(shape and shape[0] for shape in shapes) and len({shape[1:] for shape in shapes}) == 1:
        return Joined(members)  # the usual case, in one pass over what can be many episodes
    if all(isinstance(member, Mapping) for member in members):
        keys = dict.fromkeys(key for member in members for key in member)
        return {key: joined([m.get(key) for m in members], ids, must_agree) for key in keys}
    if texts := [member for member in members if isinstance(member, Text)]:
        rows = [member.rows if isinstance(member, Text) else _NO_TEXT for member in members]
        return replace(texts[0], rows=Joined(rows))
    if all(isinstance(member, Encoded) for member in members):
        return replace(members[0], rows=Joined([member.rows for member in members]))
    if lacking := [at for at, member in enumerate(members) if isinstance(member, Unavailable)]:
        first = members[lacking[0]]
        return replace(first, reason=f"{first.reason}, in {listed([ids[at] for at in lacking])}")
    if must_agree and (mismatch := _mismatch(members, ids)):
        return mismatch
    for member, episode in zip(members, ids, strict=True):
        if isinstance(member, Unreadable):
            return member
        if member is None:
            return Unreadable(f"is missing from the episode {episode!r}")
    if not any(map(shape_of, members)) and not any(isinstance(m, Mapping) for m in members):
        return _NOT_PER_STEP
    usual = max(members, key=lambda member: shape_of(member)[:1] not in ((), (0,)))
    parts = []
    for member, episode in zip(members, ids, strict=True):
        shape = shape_of(member)
        if shape[:1] != (0,) and (not shape or shape[1:] != shape_of(usual)[1:]):
            return Unreadable(f"changes its shape in the episode {episode!r}")
        parts.append(member if shape[0] else RowRange(usual, 0, 0))
    return Joined(parts)


def _mismatch(members: list[Any], ids: list[str]) -> Mismatched | None:
    """How the episodes that are not like most differ in a member, if any with rows do."""

    def form(member: Any) -> str:
        if isinstance(member, Encoded | Mapping):
            return "is encoded" if isinstance(member, Encoded) else "is a group"
        if member is None or isinstance(member, Unreadable):
            return getattr(member, "reason", "is missing")
        return f"has rows of shape {member.shape[1:]}" if member.shape else "is a single value"

    rows = {
        at: max((shape_of(getattr(leaf, "rows", leaf))[:1] for leaf in leaves(member)), default=())
        for at, member in enumerate(members)
    }
    forms = {at: form(member) for at, member in enumerate(members) if rows[at] != (0,)}
    counts, example = Counter(forms.values()).most_common(), max(rows, key=rows.__getitem__)
    if len(counts) < 2 or not rows[example]:
        return None
    (usual, _), (odd, _) = counts[:2]
    where = listed([repr(ids[at]) for at in forms if forms[at] == odd])
    return Mismatched(f"{odd} in {where}, but {usual} in others", (example, rows[example][0]))


def _misfit(array: Joined, fits: np.ndarray, lengths: np.ndarray, ids: list[str]) -> Any:
    """What stands for an array that lacks a row for each step. Settings are passed over."""
    at, varies = int(np.argmin(fits)), array.lengths.min() < array.lengths.max()
    reason = (
        f"has {array.lengths[at]:,} rows in the episode {ids[at]!r}, but there are "
        f"{lengths[at]:,} actions"
    )
    if varies and fits.mean() >= 0.5:
        return Mismatched(reason, (at, int(array.lengths[at])))
    return Unreadable(reason) if varies or len(array.shape) > 2 else _NOT_PER_STEP


def _text_per_step(text: Text, lengths: np.ndarray) -> Text:
    """The text with a row for each step, given one row or about as many in each episode."""
    assert isinstance(text.rows, Joined)
    held = text.rows.lengths
    if not ((held == 1) | np.isin(held - lengths, (0, 1))).all():
        return replace(text, rows=_NO_TEXT[:0])

    def stretched(part: Array, length: int) -> Array:
        if part.shape[0] >= length:
            return RowRange(part, 0, length)
        return Block((length,), part.dtype, lambda: np.repeat(part[:], length))

    return replace(text, rows=Joined(list(map(stretched, text.rows.parts, lengths.tolist()))))


def _checked_lengths(columns: Columns, ids: list[str]) -> np.ndarray:
    """Each episode's number of actions, which its other fields must match."""
    needed = list(named_leaves({**columns.roles, **columns.named_extras}))
    for name, array in needed:
        if not isinstance(array, Joined):
            raise FormatError(f"{columns.label(name)} is a single value, with no rows")
    lengths: np.ndarray = leaves(columns.roles["action"])[0].lengths
    for name, array in needed:
        spare = (0, 1) if role_of(name) == "obs" else (0,)
        if (wrong := np.flatnonzero(~np.isin(array.lengths - lengths, spare))).size:
            at = wrong[0]
            raise FormatError(
                f"{columns.label(name)} has {array.lengths[at]:,} rows in the episode "
                f"{ids[at]!r}, but there are {lengths[at]:,} actions; leave it out with episodes="
            )
    return lengths


def _has_finals(obs: Nested, lengths: np.ndarray) -> np.ndarray:
    """Whether each episode has a final row. A part that never changes, as a goal, needs none."""
    longer = np.array([array.lengths > lengths for array in leaves(obs)])
    finals = np.asarray(longer.any(axis=0))
    for array, has_final in zip(leaves(obs), longer, strict=True):
        for at in np.flatnonzero(finals & ~has_final & (lengths > 0)):
            finals[at] = lengths[at] > 1 and _is_constant(array, *array.span(int(at)))
    return finals


def _is_constant(array: Array, start: int, stop: int) -> bool:
    first = array[start : start + 1]
    return all((array[rows] == first).all() for rows in chunk_slices(array, start, stop))


def _resized(array: Joined, lengths: np.ndarray) -> Joined:
    """The array with each part cut to its length, or with its last row repeated."""
    if np.array_equal(array.lengths, lengths):
        return array
    parts: list[Array] = []
    for part, length in zip(array.parts, lengths.tolist(), strict=True):
        rows = part.shape[0]
        parts.append(RowRange(part, 0, min(length, rows)))
        if length > rows:
            parts.append(RowRange(part, rows - 1, rows))
    return Joined(parts)
