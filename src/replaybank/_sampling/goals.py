"""Chooses which rows get a hindsight goal, and the step that supplies each."""

import numpy as np

from replaybank._casting import Ids
from replaybank._native import Random, Ring, Strategy, Timeline
from replaybank._sampling.hindsight import Hindsight
from replaybank._sampling.rule import Holdback, Rule

_KNOWN_OUTCOMES = Rule(Holdback(truncated_blind=1, terminated_blind=1))


class Goals:
    def __init__(self, hindsight: Hindsight, ring: Ring, timeline: Timeline) -> None:
        self.hindsight, self._timeline = hindsight, timeline
        self.share = hindsight.goals / (hindsight.goals + 1)
        self._strategy = Strategy.__members__.get(hindsight.strategy.upper())
        if self._strategy is None:
            self._anywhere = _KNOWN_OUTCOMES.selection(ring)

    def steps_for(self, ids: Ids, random: Random) -> Ids:
        """For each id, a step whose next_obs is a goal for it, or -1 if there is none."""
        if self._strategy is not None:
            return self._timeline.goals(ids, self._strategy, random)
        found = self._anywhere.draw(random, len(ids))
        return np.full(len(ids), -1, np.int64) if found is None else found
