import math

import numpy as np
import pytest
import torch
from helpers import add_episode, assert_drawn_as, buffer_of, chi_square

from replaybank import Buffer, InputError, Prioritized, Sampler, Transition, UnknownIdError

EXACT = Prioritized(alpha=1, epsilon=0)


def total(sampler):
    return sampler._source.priority_stats().total_mass


def test_draws_follow_the_priorities_where_uniform_ones_would_not():
    buffer = buffer_of(200, 300, capacity=400)
    errors = np.random.default_rng(0).uniform(-4, 4, 400)
    sampler = Sampler(buffer, Prioritized(alpha=0.7, epsilon=0.1), seed=0)
    sampler.update_priorities(buffer.ids, errors)
    masses = dict(zip(buffer.ids.tolist(), (abs(errors) + 0.1) ** 0.7, strict=True))
    assert_drawn_as(sampler.sample(100_000).id, masses)
    assert chi_square(Sampler(buffer, seed=0).sample(100_000).id, masses) < 1e-12


def test_equal_priorities_are_drawn_alike_the_last_included():
    drawn = Sampler(buffer_of(4), Prioritized(), seed=0).sample(10_000).id
    assert_drawn_as(drawn, dict.fromkeys(range(4), 1))


def test_a_million_updates_leave_the_total_exact():
    rng, buffer = np.random.default_rng(0), buffer_of(3000, capacity=5000)
    sampler, priorities = Sampler(buffer, EXACT, seed=0), np.ones(3000, np.float32)
    for _ in range(1000):
        ids = rng.integers(3000, size=1000)
        priorities[ids] = errors = (10 ** rng.uniform(-6, 6, 1000)).astype(np.float32)
        sampler.update_priorities(ids, errors)
    assert total(sampler) == pytest.approx(math.fsum(priorities), rel=1e-9)
    assert sampler.sample(100_000).id.max() < 3000


@pytest.mark.parametrize("seed", range(5))
def test_the_very_end_of_the_mass_is_a_real_step(seed):
    sampler = Sampler(buffer_of(100, capacity=500), EXACT)
    errors = np.random.default_rng(seed).random(100) * (np.arange(100) % 3 == 1)
    sampler.update_priorities(range(100), errors)
    for mass in (0, total(sampler), math.nextafter(total(sampler), 0)):
        assert errors[sampler._source._selection.step_at(mass)] > 0


@pytest.mark.parametrize(("alpha", "error", "mass"), [(0.5, 16, 4), (1, 2.5, 2.5), (1, 0.1, 1)])
def test_a_new_step_starts_at_the_highest_priority(alpha, error, mass):
    buffer = buffer_of(1, capacity=10)
    sampler = Sampler(buffer, Prioritized(alpha, epsilon=0))
    sampler.update_priorities([0], [error])
    before = total(sampler)
    add_episode(buffer, 100, 1)
    assert total(sampler) - before == pytest.approx(mass)


def test_the_highest_priority_outlives_its_step():
    buffer = buffer_of(2)
    sampler = Sampler(buffer, EXACT)
    sampler.update_priorities([0, 1], [1000, 2])
    add_episode(buffer, 100, 1)
    assert total(sampler) == 1002


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_an_unusable_error_changes_nothing(bad):
    sampler = Sampler(buffer_of(3), EXACT)
    sampler.update_priorities([0, 1, 2], [1, 2, 3])
    with pytest.raises(InputError, match=r"errors\[1\]"):
        sampler.update_priorities([0, 1], [5, bad])
    assert total(sampler) == 6
    sampler.update_priorities([0], [-5])
    assert total(sampler) == 10


def test_a_late_update_never_lands_on_the_slots_new_step():
    buffer = buffer_of(3)
    sampler = Sampler(buffer, EXACT)
    add_episode(buffer, 100, 2)
    assert sampler.update_priorities([0, 1, 2, 2], [50, 50, 0.25, 0.5]) == 2
    assert total(sampler) == 2.5


def test_updates_check_ids_and_shapes():
    sampler = Sampler(buffer_of(3), EXACT)
    with pytest.raises(UnknownIdError, match="id 3 was never"):
        sampler.update_priorities([0, 3], [9, 9])
    with pytest.raises(InputError, match="one for each id"):
        sampler.update_priorities([0, 1], np.ones((2, 2)))
    assert total(sampler) == 3
    assert sampler.update_priorities([0, 1], torch.full((2, 1), 2.0, requires_grad=True)) == 2
    assert total(sampler) == 5


def test_beta_can_be_given_for_each_draw():
    sampler = Sampler(buffer_of(2), EXACT, seed=0)
    sampler.update_priorities([0, 1], [1, 4])
    batch = sampler.sample(50, beta=0.5)
    assert batch.weight.tolist() == np.where(batch.id == 0, 1, 0.5).tolist()


def test_a_step_that_cannot_be_drawn_takes_no_mass_until_it_can():
    buffer = buffer_of(2, capacity=10, end=None)
    sampler = Sampler(buffer, EXACT, Transition(next_action=True))
    sampler.update_priorities([0, 1], [1, 0.25])
    assert total(sampler) == 1
    add_episode(buffer, 2, 1, end=None)
    assert total(sampler) == 1.25


def test_an_unusable_initial_error_names_its_step():
    buffer = Buffer(10)
    add_episode(buffer, 0, 1, error=1.0)
    add_episode(buffer, 100, 1, error=np.nan)
    with pytest.raises(InputError, match="step 1 has error=nan"):
        Sampler(buffer, Prioritized(initial="error")).sample(1)
