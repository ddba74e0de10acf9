"""The rows of the Sequence and Episode views: fields along time, with a mask."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._native import Random, follow
from replaybank._nested import Fields, leaves, take_rows
from replaybank._sampling.revision import Revision, Windows
from replaybank._sampling.rewards import stored_overwrite
from replaybank._sampling.rows import Rows, RowSettings
from replaybank._sampling.views import Episode, Sequence
from replaybank._store.episodes import extent_reader
from replaybank._store.reading import Reader

_OBSERVATIONS = ("obs", "next_obs")


class _Form(NamedTuple):
    windows_of: Callable[[Ids], Ids]  # (rows, time), with -1 for padding
    drawn: int = 0
    repeats_edges: bool = False
    obs_steps: int | None = None


def sequence_rows(view: Sequence, settings: RowSettings) -> Rows:
    def windows_of(ids: Ids) -> Ids:
        ahead = follow(settings.store.ring, ids, view.length, False)[0]
        if view.burn_in == 0:
            return ahead
        return np.concatenate([settings.timeline.preceding(ids, view.burn_in), ahead], axis=1)

    return _rows(_Form(windows_of, view.burn_in, view.pad == "edge", view.obs_steps), settings)


def episode_rows(_: Episode, settings: RowSettings) -> Rows:
    extents = extent_reader(settings.store)

    def windows_of(ids: Ids) -> Ids:
        starts, lengths = extents(ids)
        return follow(settings.store.ring, starts, int(lengths.max(initial=1)), False)[0]

    return _rows(_Form(windows_of), settings)


def _rows(form: _Form, settings: RowSettings) -> Rows:
    return (_RevisedRows if settings.has_callbacks else _StoredRows)(form, settings)


def _names(settings: RowSettings) -> tuple[str, ...]:
    return settings.names if settings.fields is not None else (*settings.names, "next_known")


def _with_edges(places: Ids) -> Ids:
    """Padding replaced by the nearest real step. Along a row, real entries only increase."""
    places = np.maximum.accumulate(places, axis=1)
    first = np.where(places < 0, places[:, -1:], places).min(axis=1, keepdims=True)
    filled: Ids = np.maximum(places, first)
    return filled


class _StoredRows:
    """With no callbacks, steps are gathered straight into place."""

    def __init__(self, form: _Form, settings: RowSettings) -> None:
        self._form = form
        names = _names(settings)
        apart = [name for name in names if name.partition(".")[0] in _OBSERVATIONS]
        apart = apart if form.obs_steps is not None else []
        self._read_leading = Reader(settings.store, apart).read if apart else None
        self._read = Reader(settings.store, [name for name in names if name not in apart]).read
        self._overwrite = stored_overwrite(settings.store, settings.reward)

    def fetch(self, ids: Ids, _: Random) -> Fields:
        step_ids = self._form.windows_of(ids)
        sources = _with_edges(step_ids) if self._form.repeats_edges else step_ids
        fields = self._read(sources, sources)
        if self._read_leading:
            leading = sources[:, : self._form.obs_steps].copy()
            fields = {**self._read_leading(leading, leading), **fields}
        if self._overwrite and "reward" in fields:
            self._overwrite(fields["reward"], sources)
            fields["reward"][sources < 0] = 0
        fields["mask"], fields["step_id"] = step_ids >= 0, step_ids
        return fields

    def finish(self, fetched: Fields) -> Fields:
        return fetched


class _RevisedRows:
    def __init__(self, form: _Form, settings: RowSettings) -> None:
        self._form = form
        self._nesting = Reader(settings.store, _names(settings)).nesting
        self._revision = Revision(settings, form.drawn)

    def fetch(self, ids: Ids, random: Random) -> Windows:
        return self._revision.fetch(ids, self._form.windows_of(ids), random)

    def finish(self, windows: Windows) -> Fields:
        self._revision.revise(windows)
        mask = windows.places >= 0
        places = _with_edges(windows.places) if self._form.repeats_edges else windows.places
        fields = {}
        for name, wanted in self._nesting.items():
            own = places[:, : self._form.obs_steps] if name in _OBSERVATIONS else places
            fields[name] = take_rows(wanted, windows.steps[name], own)
            for leaf in leaves(fields[name]):
                leaf[own < 0] = 0
        fields["mask"], fields["step_id"] = mask, np.where(mask, windows.step_ids, -1)
        if windows.relabeled is not None:
            fields["relabeled"] = windows.relabeled
        return fields
