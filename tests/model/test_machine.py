"""Drives real buffers, samplers and mixes and their models with the same random calls.

Samplers are checked by a rule and not an invariant, so they often have much to catch up on.
"""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from model.sampler import ModelSampler
from model.world import World, assert_row
from replaybank import (
    InputError,
    Mix,
    NothingToSampleError,
    Prioritized,
    Sampler,
    Transition,
    Uniform,
)

pytestmark = pytest.mark.filterwarnings("ignore:most steps are being cut")

SIDES = st.sampled_from([0, 0, 1])
STREAMS = st.sampled_from([0, 0, 1, 5000, "agent"])
KNOWN_EVENTS = ["go"] * 8 + ["terminated", "truncated", "both", "jump"]
EVENTS = st.sampled_from([*KNOWN_EVENTS, "terminated blind", "truncated blind"])
ERRORS = st.sampled_from([0.0, 0.25, -1.0, 3.0, -7.0])

VIEWS = st.one_of(
    st.builds(
        Transition, next_action=st.booleans(), one_step=st.booleans(), require_next=st.booleans()
    ),
    st.builds(
        Transition,
        n_step=st.integers(1, 4),
        gamma=st.sampled_from([0.0, 0.5, 1.0]),
        next_action=st.booleans(),
        one_step=st.booleans(),
        require_next=st.booleans(),
    ),
)
PRIORITIZED = st.builds(
    Prioritized,
    alpha=st.sampled_from([0.5, 1.0]),
    epsilon=st.sampled_from([0.0, 0.5]),
    weights=st.sampled_from(["batch", "buffer"]),
    initial=st.sampled_from([None, None, "bonus"]),
)
SELECTORS = st.one_of(st.just(Uniform()), PRIORITIZED)
REWARDS = st.sampled_from([None, None, 2.0, "bonus", lambda steps: steps.reward + steps.bonus])


def raw_weights(masses, ids, beta):
    total = sum(masses.values())
    return np.array([(len(masses) * masses[step_id] / total) ** -beta for step_id in ids])


def positive(masses):
    return [key for key, mass in masses.items() if mass > 0]


class Machine(RuleBasedStateMachine):
    @initialize(
        capacities=st.tuples(st.integers(1, 12), st.integers(1, 40)),
        form=st.sampled_from(["flat", "nested"]),
        settings=st.lists(st.tuples(SIDES, SELECTORS, VIEWS, REWARDS), min_size=2, max_size=4),
        mixed=st.tuples(st.sampled_from(["shares", "priority"]), SELECTORS, PRIORITIZED, VIEWS),
    )
    def start(self, capacities, form, settings, mixed):
        self.worlds = [World(capacity, form) for capacity in capacities]
        self.samplers = [self.make_sampler(*setting) for setting in settings]
        mode, first, second, view = mixed
        if mode == "priority":
            first = Prioritized(second.alpha, epsilon=1.0, weights=second.weights)
            second = Prioritized(second.alpha, epsilon=second.epsilon, weights=second.weights)
        self.sources = [self.make_sampler(0, first, view), self.make_sampler(1, second, view)]
        samplers = {"a": self.sources[0][0], "b": self.sources[1][0]}
        self.mix = Mix(samplers, "priority" if mode == "priority" else {"a": 1, "b": 3}, seed=0)
        self.mixed_ids = []

    def make_sampler(self, side, select, view, reward=None):
        world = self.worlds[side]
        real = Sampler(world.real, select, view, reward=reward, seed=0)
        return real, ModelSampler(world.model, select, view, reward)

    @rule(side=SIDES, stream=STREAMS, events=st.lists(EVENTS, min_size=1, max_size=4))
    def add(self, side, stream, events):
        for event in events:
            self.worlds[side].add(stream, event)

    @rule(
        side=SIDES,
        events=st.dictionaries(STREAMS, st.sampled_from(KNOWN_EVENTS), min_size=1),
        skipped=st.sets(STREAMS, max_size=1),
    )
    def add_vector(self, side, events, skipped):
        self.worlds[side].add_vector(events, skipped)

    @rule(
        side=SIDES,
        stream=STREAMS,
        events=st.lists(st.sampled_from(KNOWN_EVENTS), min_size=1, max_size=15),
    )
    def extend(self, side, stream, events):
        self.worlds[side].extend(stream, events)

    @rule(side=SIDES, stream=st.none() | STREAMS, clear=st.sampled_from([False] * 3 + [True]))
    def cut_or_clear(self, side, stream, clear):
        for buffer in (self.worlds[side].real, self.worlds[side].model):
            buffer.clear() if clear else buffer.cut(stream)

    @rule(side=SIDES, spoiled=st.sampled_from(["reward", "action", "bonus", "obs"]))
    def refuse_a_write(self, side, spoiled):
        world = self.worlds[side]
        step = World(1, world.form).next_step(0, "go")
        with pytest.raises(InputError, match=spoiled):
            world.real.add(**{**step, spoiled: "text"})

    @rule(side=SIDES, select=SELECTORS, view=VIEWS, reward=REWARDS)
    def add_a_sampler(self, side, select, view, reward):
        self.samplers = [*self.samplers[-3:], self.make_sampler(side, select, view, reward)]

    @rule(data=st.data())
    def update_priorities(self, data):
        real, model = data.draw(st.sampled_from(self.samplers))
        issued = range(len(model.buffer.steps))[-model.buffer.capacity - 2 :]
        ids = data.draw(st.lists(st.sampled_from(issued), max_size=5)) if issued else []
        errors = [data.draw(ERRORS) for _ in ids]
        assert real.update_priorities(ids, errors) == model.update(ids, errors)

    @rule(data=st.data())
    def sample(self, data):
        self.check_sampler(*data.draw(st.sampled_from(self.samplers)))

    def check_sampler(self, real, model):
        masses = model.masses()
        assert real.can_sample() == bool(positive(masses))
        assert real._selection.list().tolist() == list(masses)
        assert real._selection.total_mass() == pytest.approx(sum(masses.values()), rel=1e-6)
        if not positive(masses):
            with pytest.raises(NothingToSampleError):
                real.sample(1)
            return
        batch = real.sample(8)
        assert set(batch.id.tolist()) <= set(positive(masses))
        for index, step_id in enumerate(batch.id):
            assert_row(batch, index, model.row(step_id), ignore=("id", "weight"))
        if isinstance(model.select, Prioritized):
            among = batch.id if model.select.weights == "batch" else positive(masses)
            expected = raw_weights(masses, batch.id, 0.4) / raw_weights(masses, among, 0.4).max()
            np.testing.assert_allclose(batch.weight, expected, rtol=1e-5)
        known = real.read(list(masses))
        for index, step_id in enumerate(masses):
            assert_row(known, index, model.row(step_id), ignore=("id",))

    @rule()
    def sample_the_mix(self):
        masses = [model.masses() for _, model in self.sources]
        ready = [bool(positive(own)) for own in masses]
        assert self.mix.can_sample() == any(ready)
        if not any(ready):
            return
        batch = self.mix.sample(8)
        self.mixed_ids = batch.id
        keys = self.keys_of(batch.id)
        assert [source for source, _ in keys] == batch.source.tolist()
        for index, (source, step_id) in enumerate(keys):
            assert masses[source][step_id] > 0
            expected = self.sources[source][1].row(step_id)
            assert_row(batch, index, expected, ignore=("id", "weight", "source"))
        np.testing.assert_allclose(batch.weight, self.mixed_weights(masses, keys), rtol=1e-5)
        if self.mix.shares != "priority" and all(ready):
            assert np.bincount(batch.source).tolist() == [2, 6]

    def keys_of(self, ids):
        splits = [self.mix.split([mixed]) for mixed in ids]
        return [(int(len(own["b"]) > 0), int(np.concatenate([*own.values()])[0])) for own in splits]

    def mixed_weights(self, masses, keys):
        union = {
            (s, step_id): mass for s, own in enumerate(masses) for step_id, mass in own.items()
        }

        def raw(source, step_id):
            if self.mix.shares == "priority":
                return raw_weights(union, [(source, step_id)], 0.4)[0]
            return raw_weights(masses[source], [step_id], 0.4)[0]

        selects = [model.select for _, model in self.sources]
        everywhere = [
            key for key in positive(union) if getattr(selects[key[0]], "weights", "") == "buffer"
        ]
        return np.array([raw(*key) for key in keys]) / max(raw(*key) for key in keys + everywhere)

    @rule(errors=st.lists(ERRORS, min_size=8, max_size=8))
    def update_the_mix(self, errors):
        errors = errors[: len(self.mixed_ids)]
        models = [model for _, model in self.sources]
        held = sum(
            models[source].update([step_id], [error])
            for (source, step_id), error in zip(self.keys_of(self.mixed_ids), errors, strict=True)
        )
        assert self.mix.update_priorities(self.mixed_ids, errors) == held
        if self.mix.shares == "priority":
            models[0].highest = models[1].highest = max(model.highest for model in models)

    @invariant()
    def buffers_agree(self):
        for world in self.worlds:
            world.check()
        for _, model in self.samplers + self.sources:
            model.note_new_steps()

    def teardown(self):
        for pair in getattr(self, "samplers", ()):
            self.check_sampler(*pair)


TestMachine = Machine.TestCase
