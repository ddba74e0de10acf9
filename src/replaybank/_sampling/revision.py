"""The part of making a row that calls the user's functions, on copies of a window's steps."""

from dataclasses import dataclass

import numpy as np

from replaybank._batch import Batch
from replaybank._callbacks import finite_numbers
from replaybank._casting import Ids
from replaybank._native import Random
from replaybank._nested import Fields, get_at, map_leaves
from replaybank._sampling.hindsight import Relabeller
from replaybank._sampling.rewards import stored_overwrite
from replaybank._sampling.rows import RowSettings
from replaybank._store.reading import Reader, written_names


@dataclass
class Windows:
    """The real steps of each row's window, laid end to end."""

    step_ids: Ids  # (rows, width)
    places: Ids  # the same shape: each step's index in `steps`, or -1
    steps: Fields
    own_rewards: np.ndarray | None = None  # of `steps`, from a constant or a field
    relabeled: np.ndarray | None = None  # by row
    goals: np.ndarray | None = None  # by row


class Revision:
    """`drawn` is the column that holds each window's drawn step."""

    def __init__(self, settings: RowSettings, drawn: int = 0, next_action: bool = False) -> None:
        store, self._goals = settings.store, settings.goals
        assert store.schema is not None
        # Callbacks see the whole step, whatever the batch is to hold.
        names = (*settings.names, *written_names(store), "next_known")
        self._read = Reader(store, names, next_action).read
        self._reward, self._overwrite = settings.reward, stored_overwrite(store, settings.reward)
        self._unasked = {
            name: own
            for name, own in store.annotations.items()
            if callable(self._reward) and name not in names
        }
        self._drawn, self._next_action = drawn, next_action
        if self._goals:
            hindsight = self._goals.hindsight
            self._relabeller = Relabeller(hindsight, store.schema)
            self._read_goals = Reader(store, [f"next_obs.{hindsight.achieved}"]).read
            self._recomputes_ends = hindsight.terminated is not None

    def fetch(self, ids: Ids, step_ids: Ids, random: Random) -> Windows:
        flat = step_ids.reshape(-1)
        places = np.arange(len(flat), dtype=np.int64)
        if step_ids.shape[1] > 1 and not (real := flat >= 0).all():
            flat, places = flat[real], np.where(real, real.cumsum() - 1, -1)
        steps = self._read(flat, flat)
        steps["id"] = flat
        for name, annotation in self._unasked.items():
            if annotation.covers(flat).all():
                steps[name] = annotation.read(flat)
        windows = Windows(step_ids, places.reshape(step_ids.shape), steps)
        if self._overwrite:
            windows.own_rewards = np.empty(len(flat), np.float32)
            self._overwrite(windows.own_rewards, flat)
        if self._goals and len(ids) == 0:
            windows.relabeled = np.zeros(0, bool)
        elif self._goals:
            sources = self._goals.steps_for(ids, random)
            windows.relabeled = random.thin(sources, self._goals.share)
            found = self._read_goals(sources, sources)["next_obs"]
            windows.goals = get_at(found, self._relabeller.achieved)
        return windows

    def revise(self, windows: Windows) -> None:
        """Relabel, then reward, then end windows where the new goals end them."""
        steps = windows.steps
        if windows.goals is not None and windows.relabeled is not None:
            self._relabel(windows, windows.relabeled, windows.goals)
        if windows.own_rewards is not None:
            steps["reward"] = windows.own_rewards
        elif callable(self._reward) and len(steps["id"]):
            copies = Batch(map_leaves(np.copy, steps))  # the function may change what it is given
            steps["reward"] = finite_numbers("reward", self._reward, copies.size, copies)

    def _relabel(self, windows: Windows, relabeled: np.ndarray, goals: np.ndarray) -> None:
        steps, places = windows.steps, windows.places
        if np.count_nonzero(steps["next_known"]) < len(steps["id"]):
            # What a step with an unknown outcome would earn for another goal cannot be known.
            blind = ~steps["next_known"][places] & (places >= 0)
            relabeled &= ~blind[:, self._drawn]
            places[blind & relabeled[:, None]] = -1
        if self._next_action and self._recomputes_ends:
            # No action followed a stored termination, and another goal could need one.
            relabeled &= ~(steps["terminated"][places] & (places >= 0)).any(axis=1)
        if places.shape[1] == 1:
            rows = chosen = relabeled.nonzero()[0]
        else:
            rows, columns = np.nonzero((places >= 0) & relabeled[:, None])
            chosen = places[rows, columns]
        if len(rows) == 0:
            return
        self._relabeller.relabel(steps, chosen, goals.take(rows, axis=0))
        if self._recomputes_ends and places.shape[1] > 1:
            self._stop_at_terminations(places, steps["terminated"][places] & (places >= 0))

    def _stop_at_terminations(self, places: Ids, terminated: np.ndarray) -> None:
        """Keeps only the stretch around the drawn step in which no episode ends and goes on."""
        drawn = self._drawn
        places[:, drawn + 1 :][np.logical_or.accumulate(terminated[:, drawn:-1], axis=1)] = -1
        earlier = terminated[:, :drawn][:, ::-1]
        places[:, :drawn][np.logical_or.accumulate(earlier, axis=1)[:, ::-1]] = -1
