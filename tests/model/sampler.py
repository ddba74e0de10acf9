"""A sampler done the slow and obvious way, straight from the documented rules."""

from model.rows import STORED, next_unknown, relabelled, sequence_row, transition_row
from replaybank import (
    Earliest,
    Episode,
    Has,
    Initial,
    Prioritized,
    Recent,
    Sequence,
    Transition,
    Weighted,
)


class ModelSampler:
    def __init__(self, buffer, select, view, reward, hindsight, where=(), labels=()):
        self.where, self.labels = where, labels
        self.buffer, self.select, self.view = buffer, select, view
        self.reward, self.hindsight = reward, hindsight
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
        steps = [step for step in self.buffer.held if self.serves(step)]
        steps = [s for s in steps if all(self.passes(s, f) for f in (self.select, *self.where))]
        if isinstance(self.select, Weighted):
            return {step["id"]: self.buffer.value(step, self.select.name) for step in steps}
        if isinstance(self.select, Prioritized):
            return {step["id"]: self.priorities[step["id"]] ** self.select.alpha for step in steps}
        return {step["id"]: 1.0 for step in steps}

    def has_a_bad_weight(self):
        """Among the steps whose fields pass, whether or not they can be drawn yet."""
        tests = [f for f in (self.select, *self.where) if isinstance(f, Weighted | Has | dict)]
        return isinstance(self.select, Weighted) and any(
            self.buffer.value(step, self.select.name) < 0
            for step in self.buffer.held
            if all(self.passes(step, test) for test in tests)
        )

    def passes(self, step, test):
        match test:
            case Has(name=name) | Weighted(name=name):
                return self.buffer.value(step, name) is not None
            case dict():
                return all(self.buffer.value(step, name) in values for name, values in test.items())
            case Initial(within=within):
                return step["t"] < within
            case Recent(steps=steps):
                return step["id"] >= len(self.buffer.steps) - steps
            case Earliest(steps=steps):
                return step["id"] < steps
        return True

    def serves(self, step):
        view, episode = self.view, self.buffer.episode_of(step)
        finished = self.buffer.finished(episode)
        if self.hindsight and self.hindsight.strategy == "final" and not finished:
            return False
        if isinstance(view, Episode):
            return finished and self.buffer.holds(episode[0])
        if isinstance(view, Sequence):
            fits = view.pad is not None or step["t"] + view.length <= len(episode)
            return fits and step["t"] % view.stride == 0
        if next_unknown(step) and view.require_next:
            return False
        last = self.window(step)[0][-1]
        return not view.next_action or last["terminated"] or last is not episode[-1]

    def window(self, step):
        """The row's real steps, and the drawn one's place among them."""
        view, episode, t = self.view, self.buffer.episode_of(step), step["t"]
        if isinstance(view, Episode):
            return episode, 0
        if isinstance(view, Sequence):
            before = [s for s in episode[max(0, t - view.burn_in) : t] if self.buffer.holds(s)]
            return before + episode[t : t + view.length], len(before)
        return [step, *(s for s in episode[t + 1 : t + view.n_step] if not next_unknown(s))], 0

    def goals(self, step):
        """The goals that the step's row may be given."""
        window, drawn = self.window(step)
        ends_unknowably = getattr(self.view, "next_action", False) and self.hindsight.terminated
        if not window[drawn]["next_known"] or (
            ends_unknowably and window[-1]["terminated"] and window[-1]["next_known"]
        ):
            return []
        known = [other for other in self.buffer.held if other["next_known"]]
        own = [other for other in known if other["episode"] == step["episode"]]
        sources = {
            "future": [other for other in own if other["t"] >= step["t"]],
            "final": own[-1:],
            "episode": own,
            "random": known,
        }[self.hindsight.strategy]
        return [source["next_obs"]["achieved_goal"] for source in sources]

    def rewarded(self, step):
        if callable(self.reward):
            return {**step, "reward": step["reward"] + step["bonus"]}
        if isinstance(self.reward, str):
            return {**step, "reward": step[self.reward]}
        return step if self.reward is None else {**step, "reward": self.reward}

    def row(self, step_id, goal=None, width=None):
        """`width` is the batch's, for whole episodes."""
        step = self.buffer.steps[step_id]
        window, drawn = self.window(step)
        if goal is not None:
            window, drawn = relabelled(window, drawn, goal, self.hindsight)
        window = [self.rewarded(other) for other in window]
        names = (*STORED, *self.buffer.annotated)
        labels = {name: self.buffer.value(step, name) for name in self.labels}
        if isinstance(self.view, Transition):
            return transition_row(self.view, window, self.buffer.episode_of(step), names) | labels
        view = Sequence(width) if isinstance(self.view, Episode) else self.view
        return sequence_row(view, window, drawn, names) | labels
