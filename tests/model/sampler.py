"""A sampler done the slow and obvious way, straight from the documented rules."""

import numpy as np

from replaybank import Prioritized
from replaybank._nested import map_leaves

STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "bonus")


def zeros_like(value):
    return map_leaves(np.zeros_like, value)


def blind(step):
    """Nothing may bootstrap from it, and it has no termination to make up for that."""
    return not step["next_known"] and not step["terminated"]


class ModelSampler:
    def __init__(self, buffer, select, view, reward):
        self.buffer, self.select, self.view, self.reward = buffer, select, view, reward
        self.highest = 1.0
        self.priorities = {}
        self.note_new_steps()

    def note_new_steps(self):
        """Called after every write: the model is eager where the real sampler is lazy."""
        if isinstance(self.select, Prioritized):
            for step in self.buffer.held:
                initial = self.select.initial
                start = abs(step[initial]) + self.select.epsilon if initial else self.highest
                self.priorities.setdefault(step["id"], start)

    def update(self, ids, errors):
        held = [pair for pair in zip(ids, errors, strict=True) if self.holds(pair[0])]
        if isinstance(self.select, Prioritized):
            for step_id, error in held:
                self.priorities[step_id] = abs(error) + self.select.epsilon
                self.highest = max(self.highest, self.priorities[step_id])
        return len(held)

    def holds(self, step_id):
        return self.buffer.holds(self.buffer.steps[step_id])

    def masses(self):
        """By id, for the steps that may be drawn."""
        ids = [step["id"] for step in self.buffer.held if self.serves(step)]
        if not isinstance(self.select, Prioritized):
            return dict.fromkeys(ids, 1.0)
        return {step_id: self.priorities[step_id] ** self.select.alpha for step_id in ids}

    def serves(self, step):
        if blind(step) and self.view.require_next:
            return False
        last = self.window(step)[-1]
        return not self.view.next_action or last["terminated"] or self.successor(last) is not None

    def successor(self, step):
        return next(iter(self.buffer.episode_of(step)[step["t"] + 1 :]), None)

    def window(self, step):
        later = self.buffer.episode_of(step)[step["t"] + 1 : step["t"] + self.view.n_step]
        return [step, *(other for other in later if not blind(other))]

    def reward_of(self, step):
        if callable(self.reward):
            return step["reward"] + step["bonus"]
        if isinstance(self.reward, str):
            return step[self.reward]
        return step["reward"] if self.reward is None else self.reward

    def folded(self, window):
        last, gamma = window[-1], self.view.gamma
        row = {name: last[name] for name in ("next_obs", "terminated")}
        row["reward"] = sum(
            (1 if gamma is None else gamma) ** k * self.reward_of(step)
            for k, step in enumerate(window)
        )
        if gamma is not None:
            row["discount"] = 0 if last["terminated"] or blind(last) else gamma ** len(window)
        return row

    def row(self, step_id):
        step = self.buffer.steps[step_id]
        window = self.window(step)
        last = window[-1]
        row = {name: step[name] for name in STORED}
        row.update(self.folded(window), truncated=last["truncated"])
        if not self.view.require_next:
            row["next_known"] = last["next_known"]
        if self.view.next_action:
            ended = last["terminated"]
            row["next_action"] = (
                zeros_like(step["action"]) if ended else self.successor(last)["action"]
            )
        if self.view.one_step:
            row["one_step"] = self.folded([step])
        return row
