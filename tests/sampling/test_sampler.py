import copy
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

from replaybank import (
    Batch,
    Buffer,
    InputError,
    NothingToSampleError,
    Prioritized,
    Sampler,
    Sequence,
    Transition,
    Uniform,
)


def test_a_short_window_is_discounted_by_its_own_length():
    row = Sampler(buffer_of(1, end=None), view=Transition(3, 0.9)).sample(1)
    assert row.discount == np.float32(0.9)


def test_a_window_does_not_cross_a_truncation():
    buffer = buffer_of(2, capacity=10, end="truncated")
    add_episode(buffer, 100, 1, rewards=[100])
    row = Sampler(buffer, view=Transition(3, 0.5)).read([0])
    assert (row.reward, row.discount, row.next_obs, row.truncated) == (1.5, 0.25, 2, True)


def test_the_newest_step_has_its_real_next_obs():
    buffer = Buffer(10)
    for t in range(1, 4):
        buffer.add(np.full((20, 20), t, np.uint8), 0, 0, np.full((20, 20), t + 1), False, False)
    batch = Sampler(buffer, seed=0).sample(1000)
    assert (batch.next_obs == batch.obs + 1).all()


@pytest.mark.parametrize(
    ("lengths", "eligible"),
    [([50], 49), ([2] * 30, 30), ([1] * 200 + [3] + [1] * 200 + [4], 5)],
    ids=["dense", "half", "sparse"],
)
def test_uniform_draws_every_eligible_step_alike(lengths, eligible):
    buffer = buffer_of(7, *lengths, capacity=sum(lengths), end="unknown")
    steps = buffer.read()
    assert steps.next_known.sum() == eligible
    drawn = Sampler(buffer, seed=0).sample(20_000).id
    assert_drawn_as(drawn, dict.fromkeys(steps.id[steps.next_known].tolist(), 1))


def test_the_same_seed_gives_the_same_batches_without_global_generators():
    buffer = buffer_of(50)
    states = (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    first, second, other = (Sampler(buffer, seed=seed).sample(32) for seed in (1, 1, 2))
    assert first == second != other != Sampler(buffer).sample(32)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


def test_a_sampler_can_precede_the_first_step():
    buffer = Buffer(10)
    sampler = Sampler(buffer, fields=["cost", "t", "stream"])
    assert not sampler.can_sample()
    add_episode(buffer, 0, 1, cost=2.5, stream=7)
    assert sampler.sample(1) == {"cost": [2.5], "t": [0], "stream": [7], "id": [0]}


def test_transform_covers_every_observation_and_leaves_the_store_alone():
    buffer = buffer_of(3)
    before = buffer.read()

    def negate(values):
        values *= -1
        return values

    view = Transition(2, 1.0, next_action=True, one_step=True)
    row = Sampler(buffer, view=view, transform={"obs": negate, "action": negate}).read([0])
    assert (row.next_obs, row.one_step.next_obs, row.next_action) == (-2, -1, -2)
    assert buffer.read() == before


def test_transform_reaches_nested_fields_and_next_obs_can_differ():
    buffer = Buffer(4)
    buffer.add({"a": 1, "b": 1}, 0, 0, {"a": 2, "b": 2}, True, False)
    transform = {"next_obs.b": lambda b: b * 100, "obs.a": np.negative, "obs.b": lambda b: b * 10}
    row = Sampler(buffer, transform=transform).sample(1)
    assert (row.obs, row.next_obs) == ({"a": -1, "b": 10}, {"a": -2, "b": 200})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"reward": lambda steps: np.zeros(3)}, "must have shape"),
        ({"reward": lambda steps: steps.reward * np.nan}, "must be finite"),
        ({"reward": "cost"}, "no field 'cost'"),
        ({"reward": float("inf")}, "reward must be finite"),
        ({"reward": [1]}, "reward must be a number"),
        ({"transform": {"observation": abs}}, "transform names 'observation'"),
        ({"transform": {"obs": np.sum}}, "must keep the 2 rows"),
        ({"transform": {"obs": lambda obs: obs * np.nan}}, "gave NaN"),
        ({"transform": {"reward": lambda r: r[:, None] - r}}, "keep its shape"),
        ({"transform": [abs]}, "dict from field names"),
        ({"fields": ["goal"]}, "no field 'goal'"),
        ({"select": Uniform}, r"write Uniform\(...\)"),
        ({"select": Transition()}, "Transition is a view, so pass it as view="),
        ({"select": "uniform"}, "select must be a Uniform"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_name_the_cause(options, named):
    with pytest.raises(InputError, match=named):
        Sampler(buffer_of(3), **options).sample(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Transition(n_step=3),
        lambda: Transition(n_step=0),
        lambda: Transition(gamma=1.5),
        lambda: Transition(3, 0.9, "yes"),
        lambda: Prioritized(alpha=-1),
        lambda: Prioritized(epsilon=float("nan")),
        lambda: Prioritized(weights="all"),
        lambda: Sampler(buffer_of(3)).sample(0),
        lambda: Sampler(buffer_of(3)).sample(2.5),
        lambda: Sampler(buffer_of(3), Prioritized()).sample(2, beta=-1),
        lambda: Sampler(buffer_of(3, end="unknown")).read([2]),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(InputError):
        make()


def test_nothing_to_sample_says_why():
    with pytest.raises(NothingToSampleError, match="the buffer is empty"):
        Sampler(Buffer(4)).sample(1)
    with pytest.raises(NothingToSampleError, match="require_next=False"):
        Sampler(buffer_of(1, end="unknown")).sample(1)
    sampler = Sampler(buffer_of(1), Prioritized(epsilon=0))
    sampler.update_priorities([0], [0.0])
    with pytest.raises(NothingToSampleError, match="priority 0"):
        sampler.sample(1)


def test_callbacks_cannot_reach_into_the_batch():
    buffer, scratch = buffer_of(3), np.zeros(1)
    buffer.annotate("learned", [5, 6, 7])

    def reward(steps):
        steps.obs[:] = 0
        return steps.learned

    transform = {"obs": lambda obs: np.negative(obs, out=scratch)}
    fields = ["obs", "next_obs", "reward"]
    row = Sampler(buffer, reward=reward, transform=transform, fields=fields).read([1])
    assert (row.obs, row.next_obs, row.reward) == (-1, -2, 6)


def test_a_huge_n_step_goes_to_the_episodes_end():
    batch = Sampler(buffer_of(20), view=Transition(10**9, 1.0)).sample(4096)
    assert (batch.reward == 20 - batch.obs).all()


@pytest.mark.parametrize("select", [Uniform(), Prioritized()], ids=str)
@pytest.mark.parametrize("view", [Transition(2, 0.5, one_step=True), Sequence(2)], ids=str)
def test_the_plainest_calls_give_what_those_with_keywords_do(select, view):
    """Only the second kind runs the methods' Python."""
    buffer = buffer_of(4, 5)
    short, long = (Sampler(buffer, select, view, seed=0) for _ in range(2))
    for change in (lambda: None, lambda: buffer.annotate("note", np.arange(9.0))):
        change()
        batch, expected = short.sample(6), long.sample(batch_size=6)
        assert batch == expected and list(batch) == list(expected)
        assert repr(batch.to_torch()) == repr(expected.to_torch(device=None))
    assert "note" in batch


def test_a_sampler_and_its_buffer_are_freed_without_a_collection():
    buffer = buffer_of(4, 5)
    transform = {"obs": buffer.stats("obs").standardize}
    sampler = Sampler(buffer, Prioritized(), Sequence(2), transform=transform)
    sampler.sample(3)
    held = [weakref.ref(part) for part in (sampler._source, buffer._store)]
    gc.disable()
    try:
        del sampler, buffer
        assert [part() for part in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("option", ["transform", "reward"])
@pytest.mark.parametrize("where", [None, "flag"])
def test_a_sampler_whose_function_refers_back_to_it_is_collected(option, where):
    class Agent:
        def __init__(self, buffer):
            function = {"transform": {"action": self.same}, "reward": self.rewards}[option]
            self.sampler = Sampler(buffer, where=where, **{option: function})

        def same(self, values):
            return values

        def rewards(self, steps):
            return steps.reward

    buffer = Buffer(9)
    add_episode(buffer, 0, 9, flag=True)
    agent, store = Agent(buffer), weakref.ref(buffer._store)
    agent.sampler.sample(3)
    del agent, buffer
    for _ in range(3):  # a native part lets go of its Python objects only once it is freed
        gc.collect()
    assert store() is None


@pytest.mark.parametrize("method", [Sampler.sample, Batch.to_torch, Buffer.add])
def test_methods_with_shortcuts_pickle_as_functions_do(method):
    assert pickle.loads(pickle.dumps(method)) is copy.deepcopy(method) is method
