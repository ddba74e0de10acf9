"""The rows of a Transition view."""

import numpy as np

from replaybank._casting import Ids
from replaybank._native import Random, fold, fold_stored, follow
from replaybank._nested import Fields, leaves, take_rows
from replaybank._sampling.revision import Revision, Windows
from replaybank._sampling.rewards import stored_overwrite
from replaybank._sampling.rows import Rows, RowSettings
from replaybank._sampling.views import CountedTransition, Transition
from replaybank._store.reading import Reader

_NARROW = 10_000
_OF_LAST_STEP = ("next_obs", "next_action", "next_known", "terminated", "truncated")


def transition_rows(view: Transition, settings: RowSettings) -> Rows:
    if settings.has_callbacks:
        return _RevisedRows(view, settings)
    plain = type(view) is Transition and not view.one_step and settings.reward is None
    is_usual = (
        plain and view.gamma is not None and view.n_step <= _NARROW and "reward" in settings.names
    )
    return (_UsualRows if is_usual else _StoredRows)(view, settings)


def _row_names(view: Transition, settings: RowSettings) -> tuple[str, ...]:
    return settings.names if view.require_next else (*settings.names, "next_known")


class _Folding:
    def __init__(self, view: Transition, settings: RowSettings) -> None:
        self._view, self._store, self._ring = view, settings.store, settings.store.ring
        self._counts = isinstance(view, CountedTransition) and view.n_step > 1
        self._gamma = 1.0 if view.gamma is None else view.gamma
        names = _row_names(view, settings)
        self._row = Reader(settings.store, names, view.next_action)
        next_obs_names = [name for name in names if name.partition(".")[0] == "next_obs"]
        self._one_step = Reader(settings.store, (*next_obs_names, "terminated", "reward"))

    def _width(self) -> int:
        """A huge n_step means "to the episode's end", and must not size the arrays."""
        n_step = self._view.n_step
        return n_step if n_step <= _NARROW else min(n_step, self._longest_episode())

    def _longest_episode(self) -> int:
        return int(self._store.episode_table().held.max(initial=1))

    def _with_sums(self, fields: Fields, reward: np.ndarray, discount: np.ndarray) -> Fields:
        if "reward" in fields:
            fields["reward"] = reward
        if self._view.gamma is not None:
            fields["discount"] = discount
        return fields


class _StoredRows(_Folding):
    """With no callbacks, only each window's first and last step are gathered."""

    def __init__(self, view: Transition, settings: RowSettings) -> None:
        super().__init__(view, settings)
        self._read = self._row.read
        self._overwrite = stored_overwrite(settings.store, settings.reward)
        self._folds = view.gamma is not None or view.one_step

    def fetch(self, ids: Ids, _: Random) -> Fields:
        if not self._folds:
            fields = self._read(ids, ids)
            if self._overwrite and "reward" in fields:
                self._overwrite(fields["reward"], ids)
            return fields
        n_step = self._width()
        step_ids, rewards, stops = follow(self._ring, ids, n_step, True)
        if self._overwrite:
            self._overwrite(rewards, step_ids)
        lasts, reward, discount = fold(step_ids, rewards, stops, self._gamma, n_step)
        fields = self._with_sums(self._read(ids, lasts), reward, discount)
        if self._counts:
            fields["_taken"] = np.count_nonzero(step_ids >= 0, axis=1)
        if self._view.one_step:
            reward, discount = fold(step_ids, rewards, stops, self._gamma, 1)[1:]
            fields["one_step"] = self._with_sums(self._one_step.read(ids, ids), reward, discount)
        return fields

    def finish(self, fetched: Fields) -> Fields:
        return fetched


class _UsualRows:
    """The same as _StoredRows for n-step rows with no other options, in fewer calls."""

    def __init__(self, view: Transition, settings: RowSettings) -> None:
        assert view.gamma is not None
        names = [name for name in _row_names(view, settings) if name != "reward"]
        self._read = Reader(settings.store, names, view.next_action).read
        self._ring, self._n_step, self._gamma = settings.store.ring, view.n_step, view.gamma

    def fetch(self, ids: Ids, _: Random) -> Fields:
        lasts, reward, discount = fold_stored(self._ring, ids, self._n_step, self._gamma)
        fields = self._read(ids, lasts)
        fields["reward"], fields["discount"] = reward, discount
        return fields

    def finish(self, fetched: Fields) -> Fields:
        return fetched


class _RevisedRows(_Folding):
    """Callbacks need every step of a window, so all are gathered and then folded."""

    def __init__(self, view: Transition, settings: RowSettings) -> None:
        super().__init__(view, settings)
        self._revision = Revision(settings, next_action=view.next_action)

    def fetch(self, ids: Ids, random: Random) -> Windows:
        n_step = self._width()
        step_ids = ids[:, None] if n_step == 1 else follow(self._ring, ids, n_step, True)[0]
        return self._revision.fetch(ids, step_ids, random)

    def finish(self, windows: Windows) -> Fields:
        self._revision.revise(windows)
        for actions in leaves(windows.steps["next_action"]) if self._view.next_action else ():
            actions[windows.steps["terminated"]] = 0  # a new goal may have ended the episode
        if self._view.gamma is None:  # one step a row, already in order
            fields = self._row.pick(windows.steps)
        else:
            fields = self._folded(windows, self._row.nesting, self._view.n_step)
        if self._counts:
            fields["_taken"] = np.count_nonzero(windows.places >= 0, axis=1)
        if self._view.one_step:
            fields["one_step"] = self._folded(windows, self._one_step.nesting, 1)
        if windows.relabeled is not None:
            fields["relabeled"] = windows.relabeled
        return fields

    def _folded(self, windows: Windows, nesting: Fields, most: int) -> Fields:
        steps, places = windows.steps, windows.places
        stops = steps["terminated"] | ~steps["next_known"]
        rewards = steps["reward"].take(places)
        lasts, reward, discount = fold(places, rewards, stops.take(places), self._gamma, most)
        firsts = places[:, 0].copy()
        fields = {
            name: take_rows(wanted, steps[name], lasts if name in _OF_LAST_STEP else firsts)
            for name, wanted in nesting.items()
        }
        return self._with_sums(fields, reward, discount)
