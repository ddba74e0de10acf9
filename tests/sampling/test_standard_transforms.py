"""Normalisations and casts, which are planned, must give what any other function would."""

import copy
import functools
import pickle

import numpy as np
import pytest
from helpers import add_goal_episode, sparse_reward

import replaybank as rb
from replaybank._nested import named_leaves

VIEWS = [
    rb.Transition(),
    rb.Transition(3, 0.5, one_step=True, next_action=True),
    rb.Transition(3, 0.5, chunk=True, fold=["cost"], next_fields=["cost"]),
    rb.Sequence(4, obs_steps=1),
    rb.Sequence(4, burn_in=1, pad="edge", next_action=True),
    rb.Timesteps(4, across_episodes=True),
    rb.Episode(),
]


def varied(**storage):
    rng, buffer = np.random.default_rng(0), rb.Buffer(40, **storage)

    def obs():
        image, pair = rng.integers(0, 256, (3, 20, 24), np.uint8), tuple(rng.normal(size=2))
        return {"image": image, "state": np.float32([rng.normal(), 7, 1e4]), "pair": pair}

    for length in (9, 1, 14, 16):
        now = obs()
        for t in range(length):
            before, now, action = now, obs(), rng.normal(size=2).astype(np.float32)
            cost = rng.integers(9, dtype=np.int16)
            buffer.add(before, action, rng.normal(), now, t == length - 1, False, cost=cost)
    return buffer


def unplanned(transform):
    return {name: lambda x, given=given: given(x) for name, given in transform.items()}


def assert_same(batch, expected):
    found, expected = dict(named_leaves(batch)), dict(named_leaves(expected))
    assert found.keys() == expected.keys()
    for name, leaf in found.items():
        np.testing.assert_array_equal(leaf, expected[name], name, strict=True)


def assert_as_unplanned(make, transform):
    planned, plain = make(transform), make(unplanned(transform))
    first = planned.sample(5)
    kept = copy.deepcopy(first)
    assert_same(first, plain.sample(5))
    assert_same(planned.sample(7), plain.sample(7))
    assert_same(planned.sample(5, out=copy.deepcopy(first)), plain.sample(5))
    assert_same(next(planned.epoch(6, number=0)), next(plain.epoch(6, number=0)))
    assert_same(first, kept)


def standard(buffer):
    actions = buffer.stats("action", quantiles=(0.1, 0.9))
    return [
        {name: buffer.stats(name).standardize for name in ("obs", "action", "reward", "cost")},
        {
            "obs.image": buffer.stats("obs.image", per_channel=True).standardize,
            "obs.state": buffer.stats("obs.state").to_range,
            "action": functools.partial(actions.to_range, low=0, quantiles=(0.1, 0.9)),
        },
        {"obs.image": np.float32, "action": np.float64, "cost": np.float16},
        {"obs": buffer.stats("obs").standardize, "obs.state": np.float64},
        {"obs.state": buffer.stats("obs.state").standardize, "action": np.negative},
    ]


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("storage", [{}, {"compress": True}])
def test_every_view_gives_the_same_rows_and_leaves_the_store_alone(view, storage):
    buffer = varied(**storage)
    stored = buffer.read()
    for transform in standard(buffer):
        assert_as_unplanned(
            lambda given: rb.Sampler(buffer, view=view, transform=given, seed=1), transform
        )
    assert_same(buffer.read(), stored)


def test_each_source_of_a_mix_has_its_own_plan():
    buffer = varied()

    def mix(given):
        costs = {**given, "cost": lambda cost: given["cost"](cost) + 1}
        samplers = [rb.Sampler(buffer, transform=own) for own in (given, costs)]
        return rb.Mix(dict(zip("ab", samplers, strict=True)), seed=0)

    assert_as_unplanned(mix, standard(buffer)[0])


@pytest.mark.parametrize("view", [rb.Transition(2, 0.9, one_step=True), rb.Sequence(3)], ids=str)
def test_a_relabelled_goal_is_normalised_once_in_each_observation(view):
    buffer = rb.Buffer(12)
    add_goal_episode(buffer, 0, 5)
    add_goal_episode(buffer, 10, 7)
    hindsight = rb.Hindsight(sparse_reward)
    assert_as_unplanned(
        lambda given: rb.Sampler(buffer, view=view, hindsight=hindsight, transform=given, seed=0),
        {"obs": buffer.stats("obs").standardize},
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint8, np.int64, bool])
@pytest.mark.parametrize("shape", [(), (3,), (70,), (2, 40)])
def test_the_values_are_those_of_numpy_in_double_precision(dtype, shape):
    values = np.random.default_rng(0).uniform(-0.9, 99, (33, *shape)).astype(int).astype(dtype)
    buffer, ends = rb.Buffer(33), np.ones(33, bool)
    buffer.extend(np.zeros(33), values, np.zeros(33), np.zeros(33), ends, ~ends)
    stats = buffer.stats("action")
    scale, kind = np.where(stats.std > 0, stats.std, 1), "f8" if dtype is np.float64 else "f4"
    drawn = rb.Sampler(buffer, transform={"action": stats.standardize}).read(np.arange(33))
    expected = ((values.astype("f8") - stats.mean) / scale).astype(kind)
    np.testing.assert_array_equal(drawn.action, expected, strict=True)
    np.testing.assert_array_equal(stats.standardize(values[::2]), expected[::2], strict=True)
    back = (expected.astype("f8") * scale + stats.mean).astype(kind)
    np.testing.assert_array_equal(stats.unstandardize(expected), back, strict=True)


def test_statistics_that_are_changed_in_place_are_followed():
    buffer = varied()
    stats = buffer.stats("obs")
    sampler = rb.Sampler(buffer, transform={"obs": stats.standardize})
    before = sampler.read([0, 1]).obs["state"]
    stats.mean["state"][1] = 4
    assert sampler.read([0, 1]).obs["state"][:, 1].tolist() == [3, 3]
    stats.mean["state"] = stats.mean["state"] + [0, 1, 0]
    after = pickle.loads(pickle.dumps(sampler)).read([0, 1]).obs["state"]
    assert after[:, 1].tolist() == [2, 2] and (after[:, 0] == before[:, 0]).all()
    assert_same(sampler.read([0, 1]).obs["state"], after)
    stats.mean["state"][0] = np.nan
    with pytest.raises(rb.InputError, match="gave NaN"):
        sampler.sample(2)


def test_a_new_view_gets_a_new_plan():
    buffer = varied()
    stats = buffer.stats("action")
    sampler = rb.Sampler(buffer, transform={"action": stats.standardize})
    sampler.sample(2)
    sampler.view = rb.Transition(next_action=True)
    expected = stats.standardize(buffer.read([1, 2]).action)
    assert_same(sampler.read([0, 1]).next_action, expected)
    assert_same(sampler.read([1], view=rb.Sequence(2)).action[0], expected)


def test_statistics_of_another_field_are_refused_at_each_draw():
    buffer = varied()
    sampler = rb.Sampler(buffer, transform={"action": buffer.stats("obs.state").standardize})
    for _ in range(2):
        with pytest.raises(rb.ReplayError, match=r"shape \(4, 2\), but the statistics \(3,\)"):
            sampler.sample(4)
