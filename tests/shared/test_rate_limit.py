"""With timeout=0, a call that would wait raises at once."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import actors
import pytest
from helpers import add_episode, buffer_of

import replaybank as rb


def limited(*settings, capacity=1000, shared=False, **more):
    return rb.Buffer(capacity, shared=shared, rate_limit=rb.RateLimit(*settings, **more))


@pytest.mark.parametrize("shared", [False, True])
def test_each_side_waits_for_the_other(shared):
    buffer = limited(4, min_size=10, tolerance=2, timeout=0, shared=shared)
    sampler = rb.Sampler(buffer)
    add_episode(buffer, 0, 9)
    assert not sampler.can_sample()
    with pytest.raises(rb.RateLimitTimeoutError, match="9 steps, below min_size=10"):
        sampler.sample(1)
    add_episode(buffer, 100, 4)  # one to reach min_size, two within the tolerance, and one more
    with pytest.raises(TimeoutError, match="too few samples were drawn"):
        add_episode(buffer, 200, 1)
    assert len(buffer) == 13
    sampler.sample(20)
    sampler.sample(1)
    with pytest.raises(rb.RateLimitTimeoutError, match="too few steps were added"):
        sampler.sample(1)
    assert sampler.read([0]).size == 1 and next(sampler.epoch(5)).size == 5
    add_episode(buffer, 200, 1)
    assert sampler.sample(500).size == 500


def test_writers_go_on_while_nothing_is_eligible():
    buffer = limited(1, tolerance=0, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(add_episode, buffer, 0, 30)
        assert rb.Sampler(buffer, view=rb.Episode()).sample(1).mask.sum() == 30
        writer.result()


def test_a_mix_charges_only_the_limited_sources_rows():
    online = limited(2, min_size=3, tolerance=0, timeout=0)
    mix = rb.sqil(buffer_of(5), online)
    add_episode(online, 0, 2)
    assert mix.sample(8).source.sum() == 0
    add_episode(online, 100, 2)
    assert [mix.sample(4).source.sum() for _ in range(2)] == [2, 2]
    with pytest.raises(rb.RateLimitTimeoutError):
        mix.sample(4)


def test_a_mix_with_nothing_to_draw_waits():
    online = limited(1, min_size=20, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(rb.Mix({"online": rb.Sampler(online)}).sample, 4)
        add_episode(online, 0, 20)
        assert drawn.result().size == 4
    with pytest.raises(rb.RateLimitTimeoutError, match="'online': it holds 0 steps"):
        rb.Mix({"online": rb.Sampler(limited(1, timeout=0))}).sample(4)


def test_the_ratio_holds_across_processes_until_a_clean_shutdown(start):
    buffer = limited(8, min_size=200, tolerance=20, timeout=120, shared=True)
    writers = [start(actors.write_until_shut_down, buffer, writer) for writer in range(3)]
    sampler = rb.Sampler(buffer)
    for batches in range(1, 400):
        actors.check_rows(sampler.sample(64))
        assert -28 <= buffer._ring.next_id - 200 - batches * 8 <= 21
    buffer.shutdown()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0] * 3
    actors.check_whole(buffer)


@pytest.mark.parametrize("limit", [None, rb.RateLimit(1, min_size=50)])
def test_shutdown_stops_writes_and_draws_but_not_reads(limit, tmp_path):
    buffer = rb.Buffer(100, rate_limit=limit)
    add_episode(buffer, 0, 5)
    sampler = rb.Sampler(buffer)
    with ThreadPoolExecutor(1) as pool:
        learner = pool.submit(lambda: [sampler.sample(1) for _ in range(10**9)])
        buffer.shutdown()
        assert isinstance(learner.exception(60), rb.ShutdownError)
    for call in (lambda: add_episode(buffer, 0, 1), lambda: rb.Mix({"a": sampler}).sample(1)):
        with pytest.raises(rb.ShutdownError):
            call()
    rb.save(buffer, tmp_path)
    assert len(rb.load(tmp_path)) == buffer.read().size == 5


def test_loading_restoring_and_copies_never_wait(tmp_path):
    rb.save(buffer_of(50, capacity=1000), tmp_path)
    buffer = limited(1, tolerance=0, timeout=0)
    rb.restore(buffer, tmp_path)
    add_episode(buffer, 100, 1)
    copied = pickle.loads(pickle.dumps(buffer))
    add_episode(copied, 200, 9)
    assert (len(buffer), len(copied)) == (51, 60)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rb.RateLimit(0), "above 0"),
        (lambda: rb.RateLimit(1, timeout=-1), "timeout"),
        (lambda: rb.RateLimit(1, tolerance=float("nan")), "tolerance"),
        (lambda: limited(1, min_size=11, capacity=10), "above the capacity"),
        (lambda: rb.Buffer(10, rate_limit=4), "must be a RateLimit"),
        (lambda: rb.Buffer(10, shared="yes"), "True or False"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(rb.InputError, match=message):
        build()


def test_a_sampler_with_nothing_eligible_does_not_lift_anothers_limit():
    buffer = limited(1, tolerance=0, timeout=0, capacity=50)
    mix = rb.Mix({"steps": rb.Sampler(buffer), "evicted": rb.Sampler(buffer, rb.Earliest(5))})
    no = [False] * 100
    buffer.extend(range(100), no, no, range(1, 101), no, no)
    for _ in range(50):
        assert mix.can_sample() and mix.sample(1).source == 0
    with pytest.raises(rb.RateLimitTimeoutError):
        buffer.add(100, 0, 0, 101, False, False)


def test_shutdown_reaches_a_mix_that_was_drawing_only_demonstrations():
    online = limited(1, min_size=10)
    mix = rb.sqil(buffer_of(5), online)
    online.shutdown()
    with pytest.raises(rb.ShutdownError):
        mix.sample(4)
