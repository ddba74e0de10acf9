"""Draws without replacement."""

import itertools
import threading

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

import replaybank as rb


@pytest.mark.parametrize(
    ("steps", "every", "size"), [(5, 1, 3), (34, 1, 2), (34, 2, 2), (34, 9, 2)]
)
def test_every_ordered_choice_is_as_likely(steps, every, size):
    buffer = buffer_of(steps * every + 7, capacity=steps * every)
    buffer.annotate("kept", np.arange(len(buffer)) % every == 0)
    sampler = rb.Sampler(buffer, where="kept", fields=["reward"], seed=0)
    assert np.array_equal(sampler.ids, buffer.ids[::every])
    digits = 1000 ** np.arange(size)
    drawn = np.array([sampler.sample(size, replace=False).id for _ in range(12_000)])
    choices = np.array(list(itertools.permutations(sampler.ids, size)))
    assert_drawn_as(drawn @ digits, dict.fromkeys((choices @ digits).tolist(), 1))


@pytest.mark.parametrize("size", [1, 120, 124, 125, 1999, 2000])
def test_rows_are_those_of_different_steps(size):
    sampler = rb.Sampler(buffer_of(1002, 1002), view=rb.Sequence(3), seed=0)
    batch = sampler.sample(size, replace=False)
    assert len(set(batch.id)) == size and batch == sampler.read(batch.id)


def test_too_few_steps_raise_and_leave_the_generator_alone():
    sampler, twin = (rb.Sampler(buffer_of(5), view=rb.Sequence(2), seed=0) for _ in range(2))
    with pytest.raises(rb.NothingToSampleError, match="needs 5 different steps, but only 4"):
        sampler.sample(5, replace=False)
    with pytest.raises(rb.InputTypeError, match="replace must be True or False"):
        sampler.sample(2, replace="no")
    assert sampler.sample(9) == twin.sample(9)
    with pytest.raises(rb.NothingToSampleError, match="the buffer is empty"):
        rb.Sampler(rb.Buffer(5)).sample(1, replace=False)


@pytest.mark.parametrize("select", [rb.Prioritized(), rb.Weighted("reward")], ids=str)
def test_unequal_masses_are_refused(select):
    sampler = rb.Sampler(buffer_of(5), select)
    for target in (sampler, rb.Mix({"a": sampler})):
        with pytest.raises(rb.InputError, match=f"cannot be {type(select).__name__}"):
            target.sample(2, replace=False)


def test_each_source_of_a_mix_fills_its_share_with_different_steps():
    sizes = {"a": 3, "b": 9, "unused": 2}
    samplers = {name: rb.Sampler(buffer_of(size)) for name, size in sizes.items()}
    mix = rb.Mix(samplers, {"a": 1, "b": 3, "unused": 0}, seed=0)
    assert sorted(mix.sample(12, replace=False).id) == mix.ids.tolist()
    with pytest.raises(rb.NothingToSampleError, match=r"'a'.*needs 4 different steps, but only 3"):
        mix.sample(16, replace=False)


def test_under_a_rate_limit_it_lets_the_writers_run_ahead_until_there_are_enough_steps():
    buffer = rb.Buffer(50, rate_limit=rb.RateLimit(1, tolerance=2, timeout=20))
    writer = threading.Thread(target=add_episode, args=(buffer, 0, 20))
    writer.start()
    assert sorted(rb.Sampler(buffer).sample(20, replace=False).id) == list(range(20))
    writer.join()


def test_under_a_rate_limit_its_rows_are_charged_and_it_does_not_wait_in_vain():
    buffer = rb.Buffer(50, rate_limit=rb.RateLimit(1, min_size=10, tolerance=2, timeout=0.01))
    add_episode(buffer, 0, 10)
    sampler = rb.Sampler(buffer)
    with pytest.raises(rb.RateLimitTimeoutError, match="needs 11 different steps"):
        sampler.sample(11, replace=False)
    with pytest.raises(rb.NothingToSampleError, match="needs 51 different steps"):
        sampler.sample(51, replace=False)
    sampler.sample(5, replace=False)
    with pytest.raises(rb.RateLimitTimeoutError, match="too few steps were added"):
        sampler.sample(1, replace=False)
