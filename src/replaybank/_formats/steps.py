"""Turns what a layout hands over into chunks of steps, a few megabytes each."""

from collections.abc import Iterator

import numpy as np

from replaybank._formats import episode_ends
from replaybank._formats.arrays import chunk_slices, rows_of
from replaybank._formats.dataset import Dataset, Pick, ReadOptions, StepChunk, picked
from replaybank._formats.episode_ends import Ends
from replaybank._formats.episodes import EpisodeList, StepRows, line_up
from replaybank._formats.load_checks import report_overlooked
from replaybank._nested import Fields, Nested, map_leaves

Span = tuple[int, int]


def read_steps(format: str, contents: EpisodeList | StepRows, options: ReadOptions) -> Dataset:
    """The dataset of the episodes and fields that the options ask for."""
    pick = options.episodes
    if isinstance(contents, EpisodeList):
        contents, pick = line_up(contents, options), None
    columns = contents.columns
    ends = episode_ends.find_ends(columns, contents.outline, options)
    report_overlooked(columns, ends, options)
    if options.after_action:
        columns, ends = episode_ends.drop_first_rows(columns, ends, options)
    extras, extra_names = columns.extras(len(ends.ending), options)
    ends, next_known = episode_ends.cut_at_unknown_successors(columns, ends)
    if pick is not None and contents.outline is None:
        ends = episode_ends.cut_at_jumps(columns, ends)
    spans = _picked_spans(pick, ends)
    chunks = _chunks(columns.roles, extras, ends, next_known, spans)
    return Dataset(
        contents.format or format,
        sum(stop - start for start, stop in spans),
        map(_with_scalar_integers, chunks) if "episode_start" in columns.roles else chunks,
        contents.details,
        {**columns.file_names, **extra_names},
        lambda step: columns.place(_row_among(spans, step)),
    )


def _picked_spans(pick: Pick, ends: Ends) -> list[Span]:
    """The ranges of rows of the picked episodes, neighbours merged."""
    if pick is None:
        return [(0, len(ends.ending))]
    bounds = np.append(0, np.flatnonzero(ends.last) + 1).tolist()
    spans: list[Span] = []
    for position in picked(pick, len(bounds) - 1, {}):
        start = bounds[position]
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        spans.append((start, bounds[position + 1]))
    return spans


def _row_among(spans: list[Span], step: int) -> int:
    """The row that comes `step` rows after the first, when these ranges are read in turn."""
    for start, stop in spans:
        if step < stop - start:
            break
        step -= stop - start
    return start + step


def _chunks(
    roles: Fields, extras: Fields, ends: Ends, next_known: np.ndarray, spans: list[Span]
) -> Iterator[StepChunk]:
    steps_with_finals = np.flatnonzero(ends.finals)
    for rows in (rows for span in spans for rows in chunk_slices((roles, extras), *span)):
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
