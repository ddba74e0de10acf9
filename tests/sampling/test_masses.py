"""The floor under priorities, reading masses, and resetting the highest."""

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

import replaybank as rb

LAP = rb.Prioritized(alpha=0.4, beta=0, epsilon=0, floor=1)


def test_lap_has_the_masses_of_td7():
    """In TD7 the larger of two critics' errors, at least 1, is raised to alpha. A new step gets the
    largest mass so far, and a reset makes that the largest one held.
    """
    random, sampler = np.random.default_rng(0), rb.Sampler(rb.Buffer(37), LAP, seed=0)
    masses, for_new = {}, 1.0
    for t in range(400):
        masses[sampler.buffer.add(t, 0, 0.0, t + 1, False, False)] = for_new
        masses.pop(t - 37, None)
        ids, errors = sampler.sample(8).id, random.normal(size=(8, 2)) * 300 / (t + 1)
        sampler.update_priorities(ids, abs(errors).max(axis=1))
        for step, pair in zip(ids.tolist(), errors, strict=True):
            masses[step] = max(1, *abs(pair)) ** 0.4
            for_new = max(for_new, masses[step])
        if t % 25 == 24:
            sampler.reset_highest()
            for_new = max(masses.values())
        np.testing.assert_allclose(sampler.priorities(list(masses)), list(masses.values()), 1e-6)
    batch = sampler.sample(50_000)
    assert_drawn_as(batch.id, masses)
    assert (batch.weight == 1).all() and min(masses.values()) == 1


def test_the_floor_comes_before_epsilon_and_holds_for_initial_errors():
    buffer = rb.Buffer(3)
    for t, error in enumerate([0.0, -1.5, -5.0]):
        buffer.add(t, 0, 0.0, t + 1, False, False, error=error)
    sampler = rb.Sampler(buffer, rb.Prioritized(2, epsilon=1, initial="error", floor=2))
    assert sampler.priorities([0, 1, 2]).tolist() == [9, 9, 36]
    with pytest.raises(rb.InputError, match="nan"):
        sampler.update_priorities([0], [np.nan])


def test_new_steps_never_start_below_the_floor():
    buffer = rb.Buffer(3)
    sampler = rb.Sampler(buffer, rb.Prioritized(alpha=1, epsilon=0, floor=5))
    sampler.reset_highest()
    ids = [buffer.add(t, 0, 0.0, t + 1, False, False) for t in range(2)]
    sampler.update_priorities(ids[:1], [0.0])
    assert sampler.priorities(ids).tolist() == [5, 5]


@pytest.mark.parametrize("floor", [-1, np.nan, np.inf, 1e20, "1"])
def test_an_unusable_floor_is_refused(floor):
    with pytest.raises(rb.ReplayError, match="floor"):
        rb.Prioritized(alpha=2, floor=floor)


def test_priorities_keep_the_shape_of_ids_and_raise_for_a_step_that_is_not_held():
    buffer = buffer_of(6, capacity=4)
    sampler = rb.Sampler(buffer, rb.Prioritized(1, epsilon=0), rb.Sequence(2))
    sampler.update_priorities([2, 3, 5], [2, 0, 5])
    assert sampler.priorities([[2, 3], [5, -1]]).tolist() == [[2, 0], [5, 0]]
    assert sampler.ids.tolist() == [2, 4]
    assert rb.Sampler(buffer).priorities([2, -1]).tolist() == [1, 0]
    for each in (sampler, rb.Sampler(buffer)):
        for step in (1, 6, -2):
            with pytest.raises(rb.UnknownIdError):
                each.priorities([step])


def test_the_masses_of_weighted_are_its_weights():
    buffer = buffer_of(4)
    buffer.annotate("share", np.float32([3, 0, 2, 7]))
    add_episode(buffer, 100, 1)
    sampler = rb.Sampler(buffer, rb.Weighted("share"))
    assert sampler.priorities([1, 2, 3, 4]).tolist() == [0, 2, 7, 0]
    assert sampler.ids.tolist() == [2, 3]


def mass_of_a_new_step(sampler):
    return sampler.priorities(add_episode(sampler.buffer, 900, 1))[0]


def test_the_highest_is_that_of_any_held_step_and_never_zero():
    sampler = rb.Sampler(rb.Buffer(9), rb.Prioritized(1, epsilon=0), rb.Sequence(2))
    sampler.reset_highest()
    assert mass_of_a_new_step(sampler) == 1
    sampler.update_priorities([0, 0], [100, 0.25])  # a step that the view cannot serve
    sampler.reset_highest()
    assert mass_of_a_new_step(sampler) == 0.25
    sampler.update_priorities([0, 1], [100, 100])
    sampler.buffer.clear()
    sampler.reset_highest()
    assert mass_of_a_new_step(sampler) == 1
    sampler.update_priorities([2], [0])
    sampler.reset_highest()
    assert mass_of_a_new_step(sampler) == 1


@pytest.mark.parametrize(("shares", "expected"), [("priority", [0.5] * 3), (None, [0.25, 0.5, 1])])
def test_a_mix_resets_to_one_highest_only_with_one_distribution(shares, expected):
    buffers = {"a": buffer_of(1, capacity=5), "b": buffer_of(1, capacity=5), "c": rb.Buffer(5)}
    mix = rb.Mix(
        {name: rb.Sampler(b, rb.Prioritized(1, epsilon=0)) for name, b in buffers.items()}, shares
    )
    for errors in ([70, 90], [0.25, 0.5]):
        mix.update_priorities(mix.ids, errors)
    assert mix.priorities([[*mix.ids, -1]]).tolist() == [[0.25, 0.5, 0]]
    mix.reset_highest()
    mix.sample(4)
    assert [mass_of_a_new_step(sampler) for sampler in mix.samplers.values()] == expected
