"""Drives a rate-limited buffer, whose calls time out at once, beside a model of its balance."""

import pickle
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from model.choices import KNOWN_EVENTS, STREAMS, VIEWS, never_too_short
from model.sampler import ModelSampler
from model.world import World
from replaybank import Initial, Mix, RateLimit, RateLimitTimeoutError, Sampler

pytestmark = pytest.mark.filterwarnings("ignore:most steps are being")

CAPACITY, MOST_MISSES = 8, 16
LIMITS = st.builds(
    RateLimit,
    samples_per_step=st.sampled_from([0.5, 1, 3]),
    min_size=st.integers(1, 5),
    tolerance=st.sampled_from([0, 1, 2.5]),
    timeout=st.just(0),
)


class Machine(RuleBasedStateMachine):
    @initialize(
        limit=LIMITS, view=VIEWS.map(never_too_short), shared=st.booleans(), mixed=st.booleans()
    )
    def start(self, limit, view, shared, mixed):
        self.shared = shared and sys.platform == "linux"
        self.world = World(CAPACITY, "flat", ["shared"] * self.shared, limit)
        self.sampler = Sampler(self.world.real, Initial(99), view, seed=0)
        self.source = Mix({"only": self.sampler}) if mixed else self.sampler
        self.model = ModelSampler(self.world.model, Initial(99), view, None, None)
        self.limit, self.slack = limit, limit.tolerance * limit.samples_per_step
        self.balance = 0  # the samples that are due

    @property
    def missing(self):
        return max(0, self.limit.min_size - len(self.world.model.held))

    @rule(
        how=st.sampled_from(["add", "add_vector", "extend_vector", "extend"]),
        events=st.dictionaries(STREAMS, KNOWN_EVENTS, min_size=1),
    )
    def write(self, how, events):
        world, missing, (stream, event) = self.world, self.missing, next(iter(events.items()))
        streams, row = list(events), list(events.values())
        count, write, *arguments = {
            "add": (1, world.add, stream, event),
            "add_vector": (len(row), world.add_vectors, streams, [row], False),
            "extend_vector": (2 * len(row), world.add_vectors, streams, [row, row], True),
            "extend": (len(row), world.extend, stream, row),
        }[how]
        if missing or self.balance <= self.slack:
            write(*arguments)
            self.balance += max(0, count - missing) * self.limit.samples_per_step
        else:
            with pytest.raises(RateLimitTimeoutError, match="too few samples"):
                write(*arguments)

    @rule(rows=st.integers(1, 6))
    def sample(self, rows):
        eligible = [] if self.missing else self.model.masses()
        if eligible and self.balance >= -self.slack:
            assert self.source.sample(rows).size == rows
            self.balance -= rows
            return
        with pytest.raises(RateLimitTimeoutError):
            self.source.sample(rows)
        if not eligible:  # a sampler that goes on asking in vain lets the writers off
            assert not any(self.source.can_sample() for _ in range(MOST_MISSES))
            self.balance = min(self.balance, 0)

    @rule(clear=st.sampled_from([False] * 3 + [True]))
    def do_what_costs_nothing(self, clear):
        if ids := list(self.model.masses()):
            self.sampler.read(ids)
        copy = pickle.loads(pickle.dumps(self.source))
        self.source = copy if self.shared else self.source  # a handle keeps to the same account
        self.world.interlude(None, "clear" if clear else "cut")

    @invariant()
    def buffers_agree(self):
        assert self.world.real.ids.tolist() == [step["id"] for step in self.world.model.held]

    def teardown(self):
        if hasattr(self, "world") and self.world.folder:
            self.world.folder.cleanup()
        self.world = self.sampler = self.source = None


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=max(1, settings().max_examples // 4))
