"""Turns what a layout hands over into chunks of steps, a few megabytes each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank._formats import episode_ends
from replaybank._formats.arrays import chunk_slices, rows_of, taken
from replaybank._formats.cameras import CameraFinder
from replaybank._formats.columns import Columns, role_of
from replaybank._formats.dataset import Dataset, ReadOptions, StepChunk, picked
from replaybank._formats.episode_ends import Ends
from replaybank._formats.episodes import EpisodeList, ListedEpisodes, StepRows, line_up
from replaybank._formats.labels import Labeller, as_info, read_note
from replaybank._formats.load_checks import report_overlooked
from replaybank._formats.row_orders import STEPS
from replaybank._nested import Fields, Nested, find_path, map_leaves
from replaybank._store.labels import SOURCE_EPISODE


def read_steps(
    format: str, contents: EpisodeList | StepRows, options: ReadOptions, note: Any = None
) -> Dataset:
    """The dataset of the episodes and fields that the options ask for. `note` is an export's."""
    pick = options.episodes
    if isinstance(contents, EpisodeList):
        contents, pick = line_up(contents, options), None
    columns, outline, listing = contents.columns, contents.outline, contents.listing
    note = read_note(contents.note or note, options.diagnostics)
    order = options.rows or contents.rows
    ends = episode_ends.find_ends(columns, outline, order, options)
    report_overlooked(columns, ends, options)
    if order != STEPS:
        columns, ends = episode_ends.shift_rows(columns, ends, order, contents.states, options)
    label_names = (SOURCE_EPISODE, *(listing.labels if listing else ()), *note.labels)
    extras, extra_names = columns.extras(len(ends.ending), options, label_names)
    ends, next_known = episode_ends.cut_at_unknown_successors(columns, ends)
    if pick is not None and outline is None and not ends.last[:-1].any():
        ends = episode_ends.cut_at_jumps(columns, ends)
    stops = np.flatnonzero(ends.last) + 1
    if listing and outline:
        rows = ends.firsts if columns.origin is None else columns.origin[ends.firsts]
        listing = listing.take(np.searchsorted(np.cumsum(outline.lengths), rows, "right"))
    else:
        listing = ListedEpisodes(np.arange(len(stops)), range(len(stops)), {})
    if pick is not None:
        listing = listing.take(np.array(picked(pick, len(stops), {})))
        steps, states = _picked_rows(listing.positions, stops, ends)
        columns, extras = columns.take(steps, states), taken(extras, steps, len(next_known))
        ends, next_known = Ends(ends.ending[steps], ends.finals[steps]), next_known[steps]
    file_names = {**columns.file_names, **extra_names}
    finder = CameraFinder(ends, file_names, listing, options)
    chunks = _chunks(*finder.arrays(columns, extras), ends, next_known)
    info = (
        contents.info(_of_fields_read(file_names, columns))
        if callable(contents.info)
        else contents.info
    )
    by_jumps = len(stops) == 1 and pick is None and outline is None
    labeller = Labeller(columns, None if by_jumps else ends.firsts, listing, note, extras, options)
    return Dataset(
        contents.format or format,
        len(next_known),
        map(_with_scalar_integers, chunks) if "episode_start" in columns.roles else chunks,
        contents.details,
        file_names,
        columns.place,
        as_info(info, only_known=True) if note.info is None else as_info(note.info),
        labeller.labels,
        finder.cameras,
        finder.left_in_memory,
        finder.bytes_to_spare,
        order,
    )


def _of_fields_read(file_names: dict[str, str], columns: Columns) -> dict[str, str]:
    """The names, less those of the parts of the observations that were left out."""
    return {
        ours: theirs
        for ours, theirs in file_names.items()
        if role_of(ours) != "obs" or find_path(columns.roles, ours) is not None
    }


def _picked_rows(
    positions: np.ndarray, stops: np.ndarray, ends: Ends
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the picked episodes' steps, and of their observations, final ones included."""

    def rows(stops: np.ndarray) -> np.ndarray:
        lengths = np.diff(stops, prepend=0)[positions]
        shifts = np.repeat(stops[positions] - np.cumsum(lengths), lengths)
        return np.asarray(np.arange(len(shifts)) + shifts)

    steps, finals = rows(stops), ends.finals[stops - 1]
    return steps, rows(stops + np.cumsum(finals)) if finals.any() else steps


def _chunks(
    roles: Fields, extras: Fields, ends: Ends, next_known: np.ndarray
) -> Iterator[StepChunk]:
    steps_with_finals = np.flatnonzero(ends.finals)
    for rows in chunk_slices((roles, extras), 0, len(next_known)):
        first = rows.start + int(np.searchsorted(steps_with_finals, rows.start))
        has_successor = "next_obs" not in roles and bool(next_known[rows.stop - 1])
        states, places = _states(roles["obs"], first, ends.finals[rows], has_successor)
        if "next_obs" in roles:
            next_obs = rows_of(roles["next_obs"], rows)
        else:
            if not has_successor:  # the last row stands in for its own unknown successor
                states = map_leaves(lambda leaf: np.concatenate([leaf, leaf[-1:]]), states)
            next_obs = rows_of(rows_of(states, slice(1, None)), places)
        yield StepChunk(
            rows_of(states, places),
            rows_of(roles["action"], rows),
            roles["reward"][rows].reshape(-1) if "reward" in roles else None,
            next_obs,
            next_known[rows],
            ends.ending[rows],
            rows_of(extras, rows),
        )


def _states(
    obs: Nested, first: int, finals: np.ndarray, with_successor: bool
) -> tuple[Nested, slice | np.ndarray]:
    """A chunk's rows of observations, final ones included, and each step's place among them."""
    steps, inner_finals = len(finals), int(np.count_nonzero(finals[:-1]))
    states = rows_of(obs, slice(first, first + steps + inner_finals + with_successor))
    return states, np.arange(steps) + np.cumsum(finals) - finals if inner_finals else slice(steps)


def _with_scalar_integers(chunk: StepChunk) -> StepChunk:
    """Unwraps discrete observations and actions, which stable-baselines saves with width 1."""

    def scalar(array: np.ndarray) -> np.ndarray:
        return array[:, 0] if array.shape[1:] == (1,) and array.dtype.kind in "iu" else array

    values = map_leaves(scalar, (chunk.obs, chunk.action, chunk.next_obs))
    chunk.obs, chunk.action, chunk.next_obs = values
    return chunk
