"""A sampler done the slow and obvious way, straight from the documented rules."""

from model.rows import (
    STORED,
    element,
    next_unknown,
    relabelled,
    sequence_row,
    timed_out,
    timesteps_row,
    transition_row,
)
from replaybank import (
    Earliest,
    Episode,
    Has,
    Initial,
    Prioritized,
    Recent,
    Sequence,
    Timesteps,
    Transition,
    Weighted,
)


class ModelSampler:
    def __init__(self, buffer, select, view, reward, hindsight, where=(), labels=()):
        self.where, self.labels = where, labels
        self.buffer, self.select, self.view = buffer, select, view
        self.reward, self.hindsight = reward, hindsight
        self.beta = getattr(select, "beta", None)
        self.forget_priorities()
        self.note_new_steps()

    def forget_priorities(self):
        self.highest, self.priorities = self.above_floor(1.0), {}

    def above_floor(self, priority):
        return max(priority, self.priority(0)) if getattr(self.select, "floor", 0) else priority

    def priority(self, error):
        return max(abs(error), self.select.floor) + self.select.epsilon

    def reset_highest(self):
        held = [self.priorities[step["id"]] for step in self.buffer.held]
        self.highest = self.above_floor(max(held, default=0) or 1.0)

    def note_new_steps(self):
        """Called after every write: the model is eager where the real sampler is lazy."""
        if isinstance(self.select, Prioritized):
            for step in self.buffer.held:
                initial = self.select.initial
                start = self.priority(step[initial]) if initial else self.highest
                self.priorities.setdefault(step["id"], start)

    def update(self, ids, errors):
        held = [pair for pair in zip(ids, errors, strict=True) if self.holds(pair[0])]
        if isinstance(self.select, Prioritized):
            for step_id, error in held:
                self.priorities[step_id] = self.priority(error)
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
        if isinstance(view, Timesteps):
            knows_its_past = step["t"] == 0 or self.buffer.holds(episode[step["t"] - 1])
            return knows_its_past and (view.pad is not None or len(self.run(step)) == view.length)
        if isinstance(view, Sequence):
            needed = view.length if view.pad is None else 1
            return (
                step["t"] + needed <= len(self.available(episode)) and step["t"] % view.stride == 0
            )
        if next_unknown(timed_out(step, view)) and view.require_next:
            return False
        last = self.window(step)[0][-1]
        return not self.looks_on() or timed_out(last, view)["terminated"] or last is not episode[-1]

    def looks_on(self):
        """Whether rows have something of the step after their last."""
        return getattr(self.view, "next_action", False) or getattr(self.view, "next_fields", ())

    def is_too_long(self, step_id):
        length = self.view.length if isinstance(self.view, Episode) else None
        return (
            length is not None and len(self.buffer.episode_of(self.buffer.steps[step_id])) > length
        )

    def available(self, episode):
        """The steps that a Sequence can show."""
        return episode[:-1] if self.view.next_action and not episode[-1]["terminated"] else episode

    def run(self, step):
        """A Timesteps row's real elements, each as its own step and the one before."""
        episodes = [self.buffer.episode_of(step)]
        if self.view.across_episodes:
            later = self.buffer.episodes[step["episode"] + 1 :]
            episodes += [episode for episode in later if episode[0]["stream"] == step["stream"]]
        pairs = []
        for episode in episodes:
            starting = episode + [None] * bool(self.buffer.finished(episode))
            pairs += zip(starting, [None, *episode], strict=False)
        return pairs[step["t"] :][: self.view.length]

    def window(self, step):
        """The row's real steps, and the drawn one's place among them."""
        view, episode, t = self.view, self.buffer.episode_of(step), step["t"]
        if isinstance(view, Episode):
            return episode, 0
        if isinstance(view, Sequence):
            before = [s for s in episode[max(0, t - view.burn_in) : t] if self.buffer.holds(s)]
            return before + self.available(episode)[t : t + view.length], len(before)
        later = episode[t + 1 : t + view.n_step]
        return [step, *(s for s in later if not next_unknown(timed_out(s, view)))], 0

    def goals(self, step):
        """The goals that the step's row may be given."""
        window, drawn = self.window(step)
        ends_unknowably = self.looks_on() and self.hindsight.terminated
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
        labels = {name: self.buffer.value(step, name) for name in self.labels}
        if isinstance(self.view, Timesteps):
            return self.timesteps_row(step, labels)
        window, drawn = self.window(step)
        if goal is not None:
            window, drawn = relabelled(window, drawn, goal, self.hindsight)
        window = [self.rewarded(other) for other in window]
        names, episode = (*STORED, *self.buffer.annotated), self.buffer.episode_of(step)
        if isinstance(self.view, Transition):
            return transition_row(self.view, window, episode, names) | labels
        view = Sequence(self.view.length or width) if isinstance(self.view, Episode) else self.view
        return sequence_row(view, window, drawn, episode, names) | labels

    def timesteps_row(self, step, labels):
        names, elements = ("bonus", "cost", *self.buffer.annotated), []
        for own, before in self.run(step):
            elements.append(element(own, before and self.rewarded(before), names))
            if self.view.across_episodes:
                elements[-1].update(
                    {name: self.buffer.value(own or before, name) for name in labels}
                )
        return labels | timesteps_row(self.view, elements)
