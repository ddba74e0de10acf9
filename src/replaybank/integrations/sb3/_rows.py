"""The n-step rows that Stable-Baselines3 expects, where they differ from Transition's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from replaybank._batch import Batch
from replaybank._casting import Ids
from replaybank._native import fold
from replaybank._nested import Fields
from replaybank._sampling.rows import Read, RowOptions, Rows
from replaybank._sampling.views import Transition, TransitionRows


@dataclass(frozen=True)
class CountedTransition(Transition):
    """Adds each window's number of steps as `_taken`, and their rewards as `_rewards`.

    SB3 wants `gamma ** k` even after a termination, and normalises rewards before it sums them.
    """

    def _rows(self, options: RowOptions) -> Rows:
        return (
            _CountedRows(self, options, fuse=False) if self.n_step > 1 else super()._rows(options)
        )


class _CountedRows(TransitionRows):
    def fold_rows(
        self, bounds: Ids, places: Ids, rewards: np.ndarray, stops: np.ndarray, read: Read
    ) -> Fields:
        fields = super().fold_rows(bounds, places, rewards, stops, read)
        real = np.arange(self.view.n_step) < (bounds[1:] - bounds[:-1])[:, None]
        fields["_rewards"] = np.zeros(real.shape, np.float32)
        fields["_rewards"][real] = rewards
        fields["_taken"] = np.add.reduceat(places >= 0, bounds[:-1], dtype=np.int64)
        return fields


def normalize_rewards(batch: Batch, normalize: Callable[..., np.ndarray], gamma: float) -> None:
    """Replace a batch's rewards with the sums of each step's normalised one."""
    if "_rewards" not in batch:
        batch.reward = normalize(batch.reward)
        return
    rewards = np.ascontiguousarray(normalize(batch["_rewards"]), np.float32)
    width = rewards.shape[1]
    places = np.where(np.arange(width) < batch["_taken"][:, None], 0, -1)
    bounds = width * np.arange(len(rewards) + 1)
    batch.reward = fold(bounds, places, rewards, np.zeros(rewards.shape, bool), gamma, width)[1]
    if "one_step" in batch:
        batch.one_step.reward = rewards[:, 0].copy()
