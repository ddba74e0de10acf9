"""Costs follow the work done. They are counted in calls, bytes and files, and never timed."""

import os
import sys
import tracemalloc

import numpy as np
import pytest
from helpers import add_episode, goal_obs, sparse_reward

import replaybank as rb


def filled(lengths, capacity=None):
    """Goal episodes in which each reward is 1."""
    count = int(np.sum(lengths))
    buffer, ends = rb.Buffer(capacity or count), np.zeros(count, bool)
    ends[np.cumsum(lengths) - 1] = True
    seen = (np.arange(count) + ends.cumsum() - ends).astype(np.float32)[:, None]
    obs, next_obs = ({"achieved_goal": s, "desired_goal": 0 * s - 1} for s in (seen, seen + 1))
    buffer.extend(obs, np.arange(count), np.ones(count), next_obs, np.zeros(count, bool), ends)
    return buffer


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def python_calls(action):
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(before)
    return events.count("call")


@pytest.mark.parametrize("indices", [None, slice(None, None, -1), [7, 3, 7] * 1000])
def test_a_subset_makes_no_call_for_each_episode(indices):
    buffer = filled([3] * 3000)
    buffer.annotate("twice", 2 * buffer.ids)
    buffer.subset(indices=[0])
    assert python_calls(lambda: buffer.subset(indices=indices)) < 3000


def test_random_goals_follow_the_source_from_call_to_call(tmp_path):
    source, hindsight = filled([2] * 4), rb.Hindsight(sparse_reward, strategy="random", goals=200)

    def goals():
        rb.add_hindsight(source, target := rb.Buffer(400), hindsight, indices=[-1], seed=0)
        return set(target.read().obs["desired_goal"].ravel().tolist())

    rb.save(source, tmp_path)
    first = goals()
    source.add(goal_obs(50), 0, 1, goal_obs(51), True, False)
    assert goals() == first - {1} | {51}
    rb.restore(source, tmp_path)
    assert goals() == first


def test_a_subset_keeps_streams_annotations_and_order_across_chunks():
    buffer, lengths = rb.Buffer(100_000), {"a": 40_000, 5: 3, "b": 30_000}
    for half in (0, 1):
        for number, (stream, length) in enumerate(lengths.items()):
            t = np.array_split(np.arange(length), 2)[half]
            obs, last = 1e5 * number + t, t == length - 1
            buffer.extend(obs, t, 0 * t, obs + 1, last, np.zeros_like(last), stream=stream)
    buffer.annotate("old_id", buffer.ids[1:], ids=buffer.ids[1:])
    order = [2, 1, 2, 1, 1]
    subset = buffer.subset(indices=order, capacity=200_000)
    episodes = [buffer.episodes[position] for position in order]
    held = subset.read(fields=["obs", "next_obs", "old_id", "episode", "stream", "t"])
    for name, source in (("obs", "obs"), ("next_obs", "next_obs"), ("old_id", "id")):
        assert held[name].tolist() == [value for e in episodes for value in e[source].tolist()]
    firsts = held.t == 0
    assert held.stream[firsts].tolist() == ["b", 5, "b", 5, 5]
    assert held.episode[firsts].tolist() == [0, 1, 2, 3, 4]
    assert subset.read([subset.add(0.0, 0, 0, 1.0, True, False)], ["episode"]).episode == 5


def test_adding_hindsight_makes_no_call_for_each_episode():
    source, target = filled([3] * 3000), rb.Buffer(100_000)
    hindsight = rb.Hindsight(sparse_reward)
    rb.add_hindsight(source, target, hindsight, indices=[0])
    assert python_calls(lambda: rb.add_hindsight(source, target, hindsight)) < 3000


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.episodes[-1],
        lambda buffer: buffer.episodes[12_345],
        lambda buffer: buffer.episodes[-3:],
        lambda buffer: buffer.subset(indices=[-1]),
        lambda buffer: rb.add_hindsight(
            buffer, rb.Buffer(100), rb.Hindsight(sparse_reward), indices=[-1]
        ),
    ],
)
def test_one_episode_after_an_add_lists_no_others(call):
    buffer = filled([2] * 50_000)
    call(buffer)
    buffer.add(goal_obs(0), 0, 1, goal_obs(1), True, False)
    assert peak_bytes(lambda: call(buffer)) < 100_000


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("capacity", [1, 7, 64, 200])
def test_episodes_stay_in_order_whatever_happens_between_looks(tmp_path, capacity, shared):
    rng, buffer = np.random.default_rng(capacity), rb.Buffer(capacity, shared=shared)
    add_episode(buffer, 0, 1)
    rb.save(buffer, tmp_path)
    for _ in range(400):
        for _ in range(rng.choice([1, 1, 3, 30])):
            ends = rng.random() < 0.2
            buffer.add(0.0, 0, 0, None if ends else 0.0, ends, False, stream=rng.integers(5))
        chance = rng.random()
        if chance < 0.3:
            buffer.cut(None if chance < 0.05 else rng.integers(5))
        elif chance < 0.32:
            buffer.clear()
        elif chance < 0.34:
            rb.save(buffer, tmp_path)
        elif chance < 0.36:
            rb.restore(buffer, tmp_path)
        elif chance < 0.38:
            zeros = np.zeros(5000)
            buffer.extend(zeros, zeros.astype(int), zeros, None, rng.random(5000) < 0.3, zeros == 0)
        held = buffer.read(fields=["episode", "t", "terminated", "truncated"])
        finished = np.isin(held.episode, held.episode[held.terminated | held.truncated])
        serials = held.episode[finished & (held.t == 0)]
        expected = [held.id[held.episode == serial].tolist() for serial in serials]
        assert [episode.id.tolist() for episode in buffer.episodes] == expected


def test_frequent_saves_leave_few_files_and_rewrite_little(tmp_path, monkeypatch):
    buffer, synced = rb.Buffer(100_000), []
    sampler = rb.Sampler(buffer, rb.Prioritized(), seed=0)
    monkeypatch.setattr(os, "fsync", synced.append)
    sizes = {}
    for number in range(100):
        zeros = np.zeros(50)
        obs = np.full((50, 100), number, np.float32)
        buffer.extend(obs, zeros, zeros, obs.copy(), zeros > 0, zeros > 0, stream=number % 3)
        sampler.update_priorities(buffer.ids, np.random.default_rng(number).random(len(buffer)))
        synced.clear()
        rb.save(sampler, tmp_path)
        parts = list((tmp_path / "parts").iterdir())
        assert len(parts) <= 25 and len(synced) <= 20
        sizes.update({part.name: part.stat().st_size for part in parts})
    assert sum(sizes.values()) < 7 * sum(part.stat().st_size for part in parts)
    resumed = rb.Sampler(rb.Buffer(100_000), rb.Prioritized())
    rb.restore(resumed, tmp_path)
    np.testing.assert_equal(dict(resumed.buffer.read()), dict(buffer.read()))
    np.testing.assert_equal(dict(resumed.sample(500)), dict(sampler.sample(500)))


_OPTIONS = {
    "stored": {},
    "constant": {"reward": 1.0},
    "function": {"reward": lambda steps: np.ones(steps.size)},
    "hindsight": {"hindsight": rb.Hindsight(lambda a, d, info: np.ones(len(a)))},
}


@pytest.mark.parametrize("one_step", [False, True])
@pytest.mark.parametrize("n_step", [2000, 10**9])
@pytest.mark.parametrize("options", _OPTIONS.values(), ids=_OPTIONS)
def test_windows_take_memory_for_the_steps_taken_and_no_more(options, n_step, one_step):
    """One long episode must not widen the other rows."""
    lengths = [2000] + [2] * 100_000
    buffer, ids = filled(lengths), np.array([0, *range(2000, 4000)])
    sampler = rb.Sampler(buffer, view=rb.Transition(n_step, 1.0, one_step=one_step), **options)
    assert sampler.read(ids).reward.tolist() == [2000] + [2, 1] * 1000
    assert peak_bytes(lambda: sampler.read(ids)) < 2_000_000


@pytest.mark.parametrize("lam", [None, 0.5])
def test_the_targets_of_fewer_steps_than_there_are_episodes(lam):
    buffer = rb.Buffer(1000)
    for start in range(50):
        add_episode(buffer, 100 * start, 1)
    for t in range(4):
        obs = np.array([t, 10.0 + t])
        buffer.add_vector(obs, [0, 0], obs + 1, obs + 1, [t == 3, False], [False, False])

    def targets(ids):
        if lam is None:
            return rb.returns(buffer, 0.5, value=np.sqrt, ids=ids)
        return rb.advantages(buffer, np.sqrt, 0.5, lam, ids=ids)

    assert targets(buffer.ids[-8:]).tolist() == targets(None)[-8:].tolist()


def test_a_stream_named_twice_among_many_is_named():
    zeros, streams = np.zeros(10_000), [*map(str, range(9_999)), "9998"]
    with pytest.raises(rb.InputError, match="names '9998' twice"):
        rb.Buffer(10).add_vector(zeros, zeros, zeros, zeros + 1, zeros, zeros, streams=streams)
