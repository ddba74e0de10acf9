"""Drives real buffers, samplers and mixes and their models with the same random calls.

Samplers are checked by a rule and not an invariant, so they often have much to catch up on.
"""

import contextlib
import copy
import dataclasses
import pickle
import sys
import tempfile

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from model import derived, labels, listings
from model.checks import check_masses, check_mix, check_reading, check_sampler, keys_of
from model.choices import (
    ANY_SELECTORS,
    DEMANDING_VIEWS,
    ERRORS,
    EVENTS,
    FILTERS,
    HINDSIGHTS,
    INTERLUDES,
    KNOWN_EVENTS,
    PRIORITIZED,
    REWARDS,
    SELECTORS,
    SIDES,
    STREAMS,
    VECTOR_EVENTS,
    VIEWS,
    never_too_short,
)
from model.sampler import ModelSampler
from model.world import World
from replaybank import (
    Has,
    InputError,
    Mix,
    Prioritized,
    Sampler,
    Sequence,
    Timesteps,
    Transition,
    Uniform,
    Weighted,
    restore,
    save,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*which cannot be checked",
    "ignore:most (steps|stacks) are|truncated steps keep",
    "ignore:.*(long episodes come more often|gives no rows)",
)

STORAGE = ["frame_stack", "compress", "directory", *["shared"] * (sys.platform == "linux")]
SETTINGS = st.tuples(SIDES, ANY_SELECTORS, VIEWS, REWARDS, HINDSIGHTS, FILTERS)
# Every run has these two, since random settings seldom meet the changes that they follow.
FOLLOWERS = [
    (0, Weighted("score"), Transition(), None, None, [{"task": ["lift", "push"]}]),
    (0, Prioritized(), Sequence(2), None, None, [{"bonus": [0, 1, 3, 0.25]}]),
]


def names_a_label(test):
    names = test if isinstance(test, dict) else [getattr(test, "name", None)]
    return any(name in labels.NAMES for name in names)


def refuses(view, hindsight, where):
    """Whether a sampler may not have these together."""
    if not isinstance(view, Timesteps):
        return False
    return hindsight is not None or (view.across_episodes and any(map(names_a_label, where)))


class Machine(RuleBasedStateMachine):
    @initialize(
        capacities=st.tuples(st.integers(1, 12), st.integers(1, 40)),
        form=st.sampled_from(["goals", "goals", "flat"]),
        storage=st.sets(st.sampled_from(STORAGE)),
        settings=st.lists(SETTINGS, min_size=3, max_size=4),
        mixed=st.tuples(
            st.booleans(), SELECTORS, PRIORITIZED, SELECTORS, VIEWS, HINDSIGHTS, HINDSIGHTS
        ),
        mixed_filter=FILTERS,
    )
    def start(self, capacities, form, storage, settings, mixed, mixed_filter):
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # as on Windows
        self.worlds = [World(capacity, form, storage) for capacity in capacities]
        self.samplers = [self.make_sampler(*setting) for setting in FOLLOWERS + settings]
        by_priority, first, second, other, view, *hindsights = mixed
        if by_priority:
            first = Prioritized(second.alpha, epsilon=1.0, weights=second.weights)
            second = dataclasses.replace(second, initial=None)
        elif not isinstance(first, Prioritized):
            second = other
        (a, model_a), (b, model_b) = (
            self.make_sampler(
                side, select, never_too_short(view), None, hindsights[side], mixed_filter
            )
            for side, select in enumerate((first, second))
        )
        self.mix = Mix({"a": a, "b": b}, "priority" if by_priority else {"a": 1, "b": 3}, seed=0)
        self.mixed_models, self.mixed_ids = [model_a, model_b], []
        if by_priority:  # a floor may have raised one of them
            model_a.highest = model_b.highest = max(model_a.highest, model_b.highest)

    def make_sampler(self, side, select, view, reward, hindsight, where):
        world = self.worlds[side]
        hindsight = None if world.form == "flat" else hindsight
        if isinstance(view, Timesteps) and hindsight:
            with pytest.raises(InputError, match="hindsight"):
                Sampler(world.real, select, view, hindsight=hindsight)
            hindsight = None
        where = [test for test in where if not refuses(view, None, [test])]
        named = [name for name in labels.NAMES if Has(name) in where]
        options = {"reward": reward, "hindsight": hindsight, "where": where}
        real = Sampler(
            world.real, select, view, **options, fields=["*", *named] if named else None, seed=0
        )
        return real, ModelSampler(world.model, select, view, **options, labels=named)

    @rule(side=SIDES, stream=STREAMS, events=st.lists(EVENTS, min_size=1, max_size=4))
    def add(self, side, stream, events):
        for event in events:
            self.worlds[side].add(stream, event)

    @rule(
        side=SIDES,
        streams=st.lists(STREAMS, min_size=1, max_size=3, unique=True),
        times=VECTOR_EVENTS,
        as_rollout=st.booleans(),
    )
    def add_vectors(self, side, streams, times, as_rollout):
        self.worlds[side].add_vectors(streams, times, as_rollout)

    @rule(side=SIDES, stream=STREAMS, events=st.lists(KNOWN_EVENTS, min_size=1, max_size=15))
    def extend(self, side, stream, events):
        self.worlds[side].extend(stream, events)

    @rule(side=SIDES, stream=st.none() | STREAMS, clear=st.sampled_from([False] * 3 + [True]))
    def cut_or_clear(self, side, stream, clear):
        for buffer in (self.worlds[side].writer, self.worlds[side].model):
            buffer.clear() if clear else buffer.cut(stream)

    @rule(side=SIDES, spoiled=st.sampled_from(["reward", "action", "bonus", "obs"]))
    def refuse_a_write(self, side, spoiled):
        world = self.worlds[side]
        step = World(1, world.form).next_step(0, "go")
        with pytest.raises(InputError, match=spoiled):
            world.real.add(**{**step, spoiled: "text"})

    @rule(setting=SETTINGS)
    def add_a_sampler(self, setting):
        self.samplers = [*self.samplers[:2], *self.samplers[-3:], self.make_sampler(*setting)]

    @rule(view=VIEWS, beta=st.sampled_from([0, 0.7, 1]), data=st.data())
    def assign(self, view, beta, data):
        real, model = data.draw(st.sampled_from(self.samplers))
        if not refuses(view, model.hindsight, model.where):
            real.view = model.view = view
        if isinstance(model.select, Prioritized):
            real.beta = model.beta = beta
        check_sampler(real, model)

    @rule(view=VIEWS, beta=st.sampled_from([0, 0.7, 1]))
    def assign_to_the_mix(self, view, beta):
        models = self.mixed_models
        if not any(refuses(view, model.hindsight, model.where) for model in models):
            self.mix.view = models[0].view = models[1].view = never_too_short(view)
        for sampler, model in zip(self.mix.samplers.values(), models, strict=True):
            if isinstance(model.select, Prioritized):
                sampler.beta = model.beta = beta
        self.mixed_ids = check_mix(self.mix, models)

    @rule(view=VIEWS, data=st.data())
    def read_with_another_view(self, view, data):
        real, model = data.draw(st.sampled_from(self.samplers))
        if not (refuses(view, model.hindsight, model.where) or model.labels):
            other = copy.copy(model)
            # A stride thins the draws, and any step can still be read.
            other.view = dataclasses.replace(view, stride=1) if isinstance(view, Sequence) else view
            check_reading(real, other, view=view)
        check_masses(real, model)

    def draw_ids(self, data, buffer):
        """Some are evicted."""
        issued = range(len(buffer.steps))[-buffer.capacity - 2 :]
        return data.draw(st.lists(st.sampled_from(issued), max_size=5)) if issued else []

    @rule(resets=st.booleans(), data=st.data())
    def update_priorities(self, resets, data):
        real, model = data.draw(st.sampled_from(self.samplers))
        ids = self.draw_ids(data, model.buffer)
        errors = [data.draw(ERRORS) for _ in ids]
        assert real.update_priorities(ids, errors) == model.update(ids, errors)
        if resets and isinstance(model.select, Prioritized):
            real.reset_highest()
            model.reset_highest()

    @rule(errors=st.lists(ERRORS, min_size=2, max_size=2), stream=STREAMS, event=EVENTS)
    def start_a_step_at_a_lowered_highest(self, errors, stream, event):
        real, model = self.samplers[1]
        ids = [step["id"] for step in model.buffer.held]
        for error in errors:
            assert real.update_priorities(ids, [error] * len(ids)) == len(ids)
            model.update(ids, [error] * len(ids))
        real.reset_highest()
        model.reset_highest()
        self.worlds[0].add(stream, event)
        model.note_new_steps()
        check_masses(real, model)

    @rule(side=SIDES, field=st.sampled_from(["reward", "bonus"]), data=st.data())
    def write_back(self, side, field, data):
        world = self.worlds[side]
        if ids := self.draw_ids(data, world.model):
            world.update([*ids, -1], field, [data.draw(ERRORS) for _ in range(len(ids) + 1)])
        check_masses(*self.samplers[1])

    @rule(
        side=SIDES,
        names=st.sampled_from([labels.NAMES, labels.NAMES, ["task"], ["score", "task"]]),
        numbers=st.lists(st.integers(0, 11), min_size=1, max_size=3),
        every=st.booleans(),
        data=st.data(),
    )
    def label(self, side, names, numbers, every, data):
        world = self.worlds[side]
        ids = (
            [step["id"] for step in world.model.held] if every else self.draw_ids(data, world.model)
        )
        if ids:
            labels.write(world, ids, names, numbers)
        labels.check(world)
        labels.check_across_episodes(world)
        check_masses(*self.samplers[0])

    @rule(side=SIDES, data=st.data())
    def copy_an_episode(self, side, data):
        if held := self.worlds[side].model.held:
            labels.copy_an_episode(self.worlds[side], data.draw(st.sampled_from(held))["id"])

    @rule(
        side=SIDES,
        calls=st.lists(st.tuples(st.booleans(), st.booleans()), max_size=3),
        data=st.data(),
    )
    def follow_an_annotation(self, side, calls, data):
        world = self.worlds[side]
        rounds = [(replaces, self.draw_ids(data, world.model), looks) for replaces, looks in calls]
        labels.follow_an_annotation(world, self.samplers, rounds)

    @rule(data=st.data(), annotated=st.booleans())
    def sample(self, data, annotated):
        real, model = data.draw(st.sampled_from(self.samplers))
        world = next(world for world in self.worlds if world.model is model.buffer)
        with world.annotation(annotated):
            check_sampler(real, model)

    @rule(errors=st.lists(ERRORS, min_size=8, max_size=8))
    def update_and_sample_the_mix(self, errors):
        errors, models = errors[: len(self.mixed_ids)], self.mixed_models
        pairs = zip(keys_of(self.mix, self.mixed_ids), errors, strict=True)
        held = sum(models[source].update([own], [error]) for (source, own), error in pairs)
        assert self.mix.update_priorities(self.mixed_ids, errors) == held
        if self.mix.shares == "priority":
            models[0].highest = models[1].highest = max(model.highest for model in models)
        self.mixed_ids = check_mix(self.mix, models)

    @rule(side=SIDES, data=st.data())
    def derive(self, side, data):
        world = self.worlds[side]
        ids = self.draw_ids(data, world.model)
        derived.check_targets(world, None)
        derived.check_targets(world, [i for i in ids if world.model.holds(world.model.steps[i])])
        derived.check_episode_of(world, ids)
        derived.check_annotating(world, sorted(set(ids)), data.draw(st.booleans()))

    @rule(
        side=SIDES,
        indices=st.sampled_from([None, slice(None, None, -2), [0], [-1, 0], [1, 1, -2]]),
        where=st.sampled_from([None, "mask", "function"]),
        count=st.sampled_from([None, None, 1, 2]),
    )
    def subset(self, side, indices, where, count):
        derived.check_subset(self.worlds[side], indices, where, count)

    @rule(
        side=SIDES,
        uses=st.lists(st.sampled_from(listings.USES), min_size=1, max_size=3),
        interlude=INTERLUDES,
        list_again=st.booleans(),
    )
    def use_a_listing_after_a_second_writer(self, side, uses, interlude, list_again):
        for use in uses:
            listings.check(self.worlds[side], use, interlude, list_again)

    @rule()
    def go_on_with_unpickled_copies(self):
        reals = [[world.real for world in self.worlds], [real for real, _ in self.samplers]]
        buffers, samplers, self.mix = pickle.loads(pickle.dumps([*reals, self.mix]))
        for world, buffer in zip(self.worlds, buffers, strict=True):
            world.replace_real(buffer)
        self.samplers = list(zip(samplers, [model for _, model in self.samplers], strict=True))

    @rule(wander=st.booleans(), annotated=st.booleans())
    def save_and_restore(self, wander, annotated):
        """The models stay put, so whatever the real objects do in between must be undone."""
        first = self.worlds[0]
        with first.annotation(annotated):
            save(self.mix, self.folder.name)
            if not wander:
                return
            for world in self.worlds:
                world.real.cut()
                for _ in range(3):
                    world.real.add(**World(1, world.form).next_step(0, "terminated"))
            first.real.annotate("note", None)
            first.real.annotate("score", None)
            first.real.label(first.real.ids[-1], task="wandering")
            for sampler, _ in self.samplers:
                with contextlib.suppress(InputError):  # of a negative weight
                    sampler.can_sample()
            self.mix.view = Transition(2, 0.25)
            restore(self.mix, self.folder.name)
            check_sampler(self.mix.samplers["a"], self.mixed_models[0])
        for _, model in self.samplers:  # those outside the checkpoint start afresh
            model.forget_priorities()

    @invariant()
    def buffers_agree(self):
        for world in self.worlds:
            world.check()
        for model in [model for _, model in self.samplers] + self.mixed_models:
            model.note_new_steps()

    def check_demanding_views(self, world):
        real = Sampler(world.real, Uniform())
        for view in DEMANDING_VIEWS:
            real.view, model = view, ModelSampler(world.model, Uniform(), view, None, None)
            check_masses(real, model)
            check_reading(real, model)

    def teardown(self):
        for world in getattr(self, "worlds", ())[:1]:
            self.check_demanding_views(world)
        for pair in getattr(self, "samplers", ()):
            check_sampler(*pair)
        for world in getattr(self, "worlds", ()):
            labels.check(world)
        for owner in (self, *getattr(self, "worlds", ())):
            if getattr(owner, "folder", None):
                owner.folder.cleanup()
        self.worlds = self.samplers = self.mix = None  # and so close the shared buffers' files


TestMachine = Machine.TestCase
