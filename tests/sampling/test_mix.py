import warnings

import numpy as np
import pytest
from gymnasium import spaces
from helpers import add_episode, assert_drawn_as, buffer_of, chi_square

from replaybank import (
    Buffer,
    Episode,
    InputError,
    Mix,
    NothingToSampleError,
    Prioritized,
    Sampler,
    Sequence,
    UnknownIdError,
    dqfd,
    sqil,
)


def mix_of(*buffers, shares=None, seed=0):
    return Mix(dict(zip("abc", map(Sampler, buffers), strict=False)), shares, seed=seed)


def one_step(obs, **extras):
    buffer = Buffer(1)
    buffer.add(obs, 0, 0, None, True, False, **extras)
    return buffer


def mixed_ids(mix):
    """By (source, own id). Every step must be drawable."""
    batch = mix.sample(20_000)
    own = mix.split(batch.id)
    return {
        (name, step_id): mixed
        for index, name in enumerate(mix.names)
        for step_id, mixed in zip(own[name].tolist(), batch.id[batch.source == index], strict=True)
    }


def test_sqil_gives_exact_halves_rewarded_one_and_zero():
    mix = sqil(buffer_of(10), buffer_of(30, first=1000), seed=0)
    batch = mix.sample(64)
    assert mix.names == ("demo", "online") and batch.source.sum() == 32
    assert (batch.reward == (batch.obs < 1000)).all() and (batch.reward == 1 - batch.source).all()
    assert batch[:16].source.sum() == 8


def test_sqil_loses_no_row_of_an_odd_batch():
    mix = sqil(buffer_of(10), buffer_of(10), seed=0)
    batches = [mix.sample(33) for _ in range(4)]
    assert [batch.size for batch in batches] == [33] * 4
    assert [batch.reward.sum() for batch in batches] == [17, 16, 17, 16]


def test_sqil_works_before_any_online_step_and_owes_nothing_after():
    online = Buffer(10)
    mix = sqil(buffer_of(10), online, seed=0)
    assert all(mix.sample(33).reward.sum() == 33 for _ in range(5))
    add_episode(online, 0, 1)
    assert mix.sample(32).reward.sum() == 16


@pytest.mark.parametrize("batch_size", [1, 7, 10, 256])
def test_shares_hold_in_every_batch_and_over_time(batch_size):
    shares = np.array([0.1, 0.25, 0.65])
    mix = mix_of(*[buffer_of(3)] * 3, shares=dict(zip("abc", shares * 8, strict=True)))
    totals = np.zeros(3)
    for drawn in range(1, 200):
        mix.shares = dict(mix.shares)
        counts = np.bincount(mix.sample(batch_size).source, minlength=3)
        totals += counts
        assert (abs(counts - shares * batch_size) < 1 - 1e-6).all()
        assert (abs(totals - shares * batch_size * drawn) < 1).all()


def test_shares_can_be_assigned():
    mix = mix_of(buffer_of(3), buffer_of(3))
    mix.shares = {"a": 0, "b": 1}
    assert mix.sample(10).source.all()
    with pytest.raises(InputError, match="sources are"):
        mix.shares = {"a": 1}
    assert mix.shares == {"a": 0, "b": 1}


def test_dqfd_keeps_its_demonstrations_through_any_amount_of_online_data():
    demos, online = buffer_of(10), Buffer(20)
    before, mix = demos.read(), dqfd(demos, online, seed=0)
    for episode in range(1, 200):
        add_episode(online, 100 * episode, 7)
    assert demos.read() == before
    assert set(mix.split(mix.sample(2000).id)["demo"]) == set(range(10))


def test_dqfd_frequencies_and_weights_equal_the_formulas_while_demonstrations_grow():
    demos, online = buffer_of(6, capacity=10), buffer_of(9, 9, capacity=12, first=1000)
    mix = dqfd(demos, online, seed=0)
    ids = mixed_ids(mix)
    errors = dict(zip(ids, np.random.default_rng(0).uniform(-5, 5, len(ids)), strict=True))
    assert mix.update_priorities(list(ids.values()), list(errors.values())) == 18
    bonus = {"demo": 1.0, "online": 0.001}
    priorities = {key: abs(error) + bonus[key[0]] for key, error in errors.items()}
    highest = max(priorities.values())
    priorities.update({("demo", step_id): highest for step_id in add_episode(demos, 500, 4)})
    priorities.update({("online", step_id): highest for step_id in add_episode(online, 2000, 1)})
    del priorities["online", 6]

    masses = {mixed: priorities[key] ** 0.4 for key, mixed in mixed_ids(mix).items()}
    assert len(masses) == len(priorities) == 22
    batch = mix.sample(50_000)
    assert_drawn_as(batch.id, masses)
    assert chi_square(batch.id, dict.fromkeys(masses, 1)) < 1e-12
    weights = (22 * np.array([masses[mixed] for mixed in batch.id]) / sum(masses.values())) ** -0.6
    np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-5)
    assert mix.read(batch.id[:50]).one_step == batch[:50].one_step


def test_a_bad_error_in_one_source_changes_no_source():
    mix = dqfd(buffer_of(1), buffer_of(1), seed=0)
    ids = mixed_ids(mix)
    with pytest.raises(InputError, match=r"errors\[1\] is nan"):
        mix.update_priorities([ids["demo", 0], ids["online", 0]], [100, np.nan])
    assert (mix.sample(100).weight == 1).all()


def test_ids_cannot_be_given_to_the_wrong_object():
    demos = buffer_of(5)
    mix = dqfd(demos, buffer_of(5), seed=0)
    with pytest.raises(UnknownIdError, match="mix.split"):
        demos.read(mix.sample(4).id)
    with pytest.raises(UnknownIdError, match="not from this Mix"):
        mix.update_priorities([0], [1.0])


def test_the_seed_reaches_only_unseeded_samplers():
    buffer = buffer_of(50)

    def draw(seed):
        mix = Mix({"own": Sampler(buffer, seed=5), "free": Sampler(buffer)}, seed=seed)
        return {name: ids.tolist() for name, ids in mix.split(mix.sample(20).id).items()}

    assert draw(1) == draw(1)
    assert draw(1)["own"] == draw(2)["own"] and draw(1)["free"] != draw(2)["free"]


def test_fields_that_a_source_lacks_are_left_out_with_one_warning():
    mix = mix_of(one_step(0, cost=1, info={"a": 1, "b": 2}), one_step(0, info={"a": 3}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [mix.sample(size) for size in (1, 1, 4)]
    assert len(caught) == 1 and "'cost', 'info.b'" in str(caught[0].message)
    assert all("cost" not in batch and list(batch.info) == ["a"] for batch in batches)
    assert batches[2].info["a"].tolist() == [1, 3, 1, 3]


def test_float64_beside_float32_gives_float32_even_while_a_source_is_empty():
    demos = one_step(np.array([0.5]))
    online = Buffer(1, like=(spaces.Box(0, 1, (1,)), spaces.Discrete(2)))
    mix = mix_of(demos, online)
    assert mix.sample(2).obs.dtype == np.float32
    online.add([0.25], 0, 0, [1], True, False)
    assert mix.sample(2).obs.dtype == np.float32 and mix.sample(2).obs.tolist() == [[0.5], [0.25]]


def test_stream_names_are_merged():
    buffers = {"a": one_step(0, stream="left"), "b": one_step(0, stream=3)}
    mix = Mix({name: Sampler(buffer, fields=["stream"]) for name, buffer in buffers.items()})
    assert mix.sample(4).stream.tolist() == ["left", 3, "left", 3]


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (np.zeros(3), r"'obs' has shape \(2,\) in 'a' and \(3,\) in 'b'"),
        (np.zeros(2, np.uint8), "'obs' has dtype float64 in 'a' and uint8 in 'b'"),
        ({"x": np.zeros(2)}, "nest 'obs' differently"),
    ],
)
def test_sources_that_disagree_are_refused(other, named):
    with pytest.raises(InputError, match=named):
        mix_of(one_step(np.zeros(2)), one_step(other)).sample(1)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    ("view", "rows"),
    [
        (None, "transitions"),
        (Sequence(2), "sequences of length 2"),
        (Episode(), "sequences of length 5"),
    ],
)
def test_views_of_different_lengths_are_named_as_the_cause(view, rows, batch_size):
    samplers = {"a": Sampler(buffer_of(5), view=view), "b": Sampler(buffer_of(5), view=Sequence(3))}
    mix = Mix(samplers)
    with pytest.raises(
        InputError, match=f"{rows} in 'a' and sequences of length 3 in 'b'.*mix.view"
    ):
        mix.sample(batch_size)
    mix.view = Sequence(3)
    assert mix.sample(batch_size).mask.shape == (batch_size, 3)


@pytest.mark.parametrize(
    ("selects", "shares", "named"),
    [
        ((None, Prioritized()), "priority", "needs Prioritized"),
        ((Prioritized(alpha=1), Prioritized()), "priority", "one alpha"),
        ((Prioritized(weights="buffer"), Prioritized()), "priority", "one weights"),
        ((None, None), {"a": 0, "b": 0}, "above 0"),
        ((None, None), {"a": -1, "b": 2}, "share of 'a'"),
        ((None, None), "equal", "dict of weights"),
    ],
)
def test_bad_shares_are_refused(selects, shares, named):
    samplers = {
        name: Sampler(Buffer(1), select) for name, select in zip("ab", selects, strict=True)
    }
    with pytest.raises(InputError, match=named):
        Mix(samplers, shares)


def test_an_empty_mix_gives_each_sources_reason():
    mix = mix_of(Buffer(1), buffer_of(1), shares={"a": 1, "b": 0})
    assert not mix.can_sample()
    with pytest.raises(NothingToSampleError, match="'a': the buffer is empty. 'b': its share is 0"):
        mix.sample(1)
