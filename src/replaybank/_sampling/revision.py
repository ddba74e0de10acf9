"""The part of making a row that calls the user's functions, on copies of a window's steps."""

from dataclasses import dataclass

import numpy as np

from replaybank._casting import Ids
from replaybank._nested import Fields
from replaybank._sampling.rewards import computed_rewards
from replaybank._sampling.rows import RowSettings
from replaybank._store.reading import Reader
from replaybank._store.schema import STEP_FIELDS


@dataclass
class Windows:
    """The real steps of each row's window, laid end to end."""

    steps: Fields
    places: Ids  # (rows, width): each step's index in `steps`, or -1


class Revision:
    def __init__(self, settings: RowSettings, next_action: bool = False) -> None:
        store = settings.store
        assert store.schema is not None
        # Callbacks see the whole step, whatever the batch is to hold.
        names = (*settings.names, *STEP_FIELDS, *store.schema.extras, "next_known")
        self._read = Reader(store, names, next_action).read
        self._reward = settings.reward

    def fetch(self, step_ids: Ids) -> Windows:
        real = step_ids >= 0
        ids = step_ids[real]
        places = np.full(step_ids.shape, -1, np.int64)
        places[real] = np.arange(len(ids))
        return Windows({**self._read(ids, ids), "id": ids}, places)

    def revise(self, windows: Windows) -> None:
        steps = windows.steps
        if callable(self._reward) and len(steps["id"]):
            steps["reward"] = computed_rewards(self._reward, steps)
