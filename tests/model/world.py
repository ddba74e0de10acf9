"""A real buffer and its model, written to together, and comparisons of what they give back."""

import itertools

import numpy as np

from model.buffer import ModelBuffer
from replaybank import Buffer
from replaybank._nested import map_leaves, named_leaves


def observation(form, number):
    """Every leaf encodes `number`, which no other observation has."""
    if form == "flat":
        return np.array([number, -number], np.float32)
    return {
        "pair": (np.int16(number), np.array([number % 2 == 0])),
        "wide": np.arange(number, number + 80, dtype=np.float32),
    }


def stack(values):
    return map_leaves(lambda *parts: np.stack(parts), *values)


def assert_row(batch, index, expected, ignore=()):
    actual = {
        name: leaf[index]
        for name, leaf in named_leaves(batch)
        if name.partition(".")[0] not in ignore
    }
    wanted = dict(named_leaves(expected))
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        if name.endswith(("reward", "discount")):
            assert np.abs(actual[name] - value).max() < 1e-4, name
        else:
            assert np.array_equal(actual[name], value), name


class World:
    def __init__(self, capacity, form):
        self.real, self.model = Buffer(capacity), ModelBuffer(capacity)
        self.form = form
        self.numbers = itertools.count(1)
        self.current = {}  # each stream's latest observation number

    def next_step(self, stream, event):
        """`event` is how the step ends, or "jump" for one that follows an unreported reset."""
        if event == "jump" or stream not in self.current:
            self.current[stream] = next(self.numbers)
        number, following = self.current.pop(stream), next(self.numbers)
        terminated = event in ("terminated", "both", "terminated blind")
        truncated = event in ("truncated", "both", "truncated blind")
        if not (terminated or truncated):
            self.current[stream] = following
        return {
            "obs": observation(self.form, number),
            "action": np.int64(number),
            "reward": float(number % 7 - 3),
            "next_obs": None if "blind" in event else observation(self.form, following),
            "terminated": terminated,
            "truncated": truncated,
            "bonus": float(number % 5),
        }

    def add(self, stream, event):
        step = self.next_step(stream, event)
        assert self.real.add(**step, stream=stream) == self.model.add(**step, stream=stream)

    def add_vector(self, events, skipped):
        streams = list(events)
        before = dict(self.current)
        steps = [self.next_step(stream, event) for stream, event in events.items()]
        where = np.array([stream not in skipped for stream in streams])
        self.current.update({stream: before[stream] for stream in skipped if stream in before})
        ids = self.real.add_vector(**stack(steps), streams=streams, where=where)
        assert ids.tolist() == [
            self.model.add(**step, stream=stream)
            for step, stream in zip(steps, streams, strict=True)
            if stream not in skipped
        ]

    def extend(self, stream, events):
        steps = [self.next_step(stream, event) for event in events]
        ids = self.real.extend(**stack(steps), stream=stream)
        assert ids.tolist() == [self.model.add(**step, stream=stream) for step in steps]

    def check(self):
        held = self.model.held
        assert len(self.real) == len(held)
        assert self.real.ids.tolist() == [step["id"] for step in held]
        if held:
            batch = self.real.read(fields=list(held[0]))
            for index, step in enumerate(held):
                assert_row(batch, index, step)
        whole = [[step["id"] for step in episode] for episode in self.model.whole_episodes()]
        assert len(self.real.episodes) == len(whole)
        assert [episode.id.tolist() for episode in self.real.episodes] == whole
