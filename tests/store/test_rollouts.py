"""Vector steps with unknown final observations, whole rollouts, and later steps of an episode."""

import warnings

import numpy as np
import pytest
from helpers import add_episode, buffer_of

from replaybank import (
    Buffer,
    InputError,
    RateLimit,
    RateLimitTimeoutError,
    ReplayWarning,
    Sampler,
    UnknownIdError,
    restore,
    save,
)
from replaybank._nested import map_leaves

ALL = ["*", "next_known", "episode", "t", "stream"]


def rollout(times=6, streams=3):
    """As a simulator gives it that returns the reset observation in place of the final one."""
    seen = np.arange(times + 1)[:, None] + 100 * np.arange(streams)
    done = seen[:-1] % 7 == 3
    obs = {"count": seen.astype(np.int16), "pair": (np.stack([seen, -seen], -1) / 2,)}
    return {
        "obs": map_leaves(lambda leaf: leaf[:-1], obs),
        "action": seen[:-1],
        "reward": np.float32(seen[:-1]),
        "next_obs": map_leaves(lambda leaf: leaf[1:], obs),
        "terminated": done & (seen[:-1] < 100),
        "truncated": done & (seen[:-1] >= 100),
        "next_known": ~done,
        "cost": seen[:-1] / 4,
    }


def step_by_step(given, capacity=100):
    buffer = Buffer(capacity)
    for time, stream in np.ndindex(given["reward"].shape):
        step = map_leaves(lambda leaf, at=(time, stream): leaf[at], given)
        step["next_obs"] = step["next_obs"] if step.pop("next_known") else None
        if step.pop("where", True):
            buffer.add(**step, stream=stream)
    return buffer.read(fields=ALL)


@pytest.mark.parametrize("capacity", [1, 7, 100])
def test_a_rollout_and_its_times_store_what_single_steps_would(capacity):
    given, whole, by_time = rollout(), Buffer(capacity), Buffer(capacity)
    ids = whole.extend_vector(**given)
    for time in range(6):
        added = by_time.add_vector(**map_leaves(lambda leaf, time=time: leaf[time], given))
        assert added.tolist() == ids[time].tolist()
    assert whole.read(fields=ALL) == by_time.read(fields=ALL) == step_by_step(given, capacity)


def test_tensors_with_gradients_and_any_strides_are_taken():
    torch = pytest.importorskip("torch")
    given, buffer = rollout(), Buffer(100)
    tensors = map_leaves(lambda a: torch.tensor(a.swapaxes(0, 1).copy()).transpose(0, 1), given)
    tensors["reward"] = tensors["reward"].bfloat16().requires_grad_()
    buffer.extend_vector(**tensors)
    assert buffer.read(fields=ALL) == step_by_step(given)


def test_ignored_and_unknown_rows_may_hold_anything():
    given, buffer = rollout(), Buffer(100)
    given["where"] = where = given["action"] % 5 != 1
    expected = step_by_step(given)
    given["reward"] = np.where(where, given["reward"], np.nan)
    count = np.where(where & given["next_known"], given["next_obs"]["count"], np.nan)
    given["next_obs"]["count"] = count  # which no integer can hold
    given["next_known"] &= where
    ids = buffer.extend_vector(**given)
    assert buffer.read(fields=ALL) == expected
    assert ids[where].tolist() == buffer.ids.tolist() and (ids[~where] == -1).all()
    assert buffer.update(ids, cost=-given["cost"]) == where.sum()
    assert (buffer.read().cost == -expected.cost).all()


def test_without_next_obs_each_step_leads_to_its_streams_following_row():
    given, buffer = rollout(), Buffer(100)
    given["where"] = np.arange(6)[:, None] < [6, 2, 5]
    bare = {**given, "next_obs": None, "next_known": None}
    with pytest.raises(InputError, match="each stream's last step must be terminated or truncated"):
        buffer.extend_vector(**bare)
    given["truncated"][[5, 1, 4], [0, 1, 2]] = True
    given["next_known"] &= ~given["truncated"]
    with pytest.raises(InputError, match="leave out next_known"):
        buffer.extend_vector(**{**bare, "next_known": np.ones((6, 3), bool)})
    buffer.extend_vector(**bare)
    assert buffer.read(fields=ALL) == step_by_step(given)


def with_last(values, value):
    changed = values.astype(type(value))
    changed[-1, -1] = value
    return changed


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("reward", lambda v: with_last(v, np.inf), "reward must be finite"),
        ("reward", lambda v: v[0], "for each time and stream"),
        ("action", lambda v: with_last(v, 0.5), "action is stored as int64"),
        ("action", np.transpose, r"action must have shape \(6, 3\)"),
        ("next_known", lambda v: with_last(v, False), r"next_known\[5, 2\] says"),
        ("next_known", lambda v: v[0], r"next_known must have shape \(6, 3\)"),
        ("next_known", lambda v: v.astype(int), "mask of booleans"),
        ("next_obs", lambda v: {**v, "count": with_last(v["count"], 0.5)}, "next_obs.count is"),
        ("next_obs", lambda v: {**v, "count": v["count"][1:]}, r"must have shape \(6, 3\)"),
        ("streams", lambda _: [0, 1, 0], "names 0 twice"),
    ],
)
def test_a_bad_rollout_changes_nothing(name, spoil, message):
    given, buffer = rollout(), Buffer(20)
    buffer.extend_vector(**given)
    before = buffer.read(fields=ALL)
    with pytest.raises(InputError, match=message):
        buffer.extend_vector(**{**given, name: spoil(given.get(name))})
    assert buffer.read(fields=ALL) == before


def test_a_vector_step_whose_next_obs_is_unknown_must_end_its_episode():
    buffer, step = Buffer(10), map_leaves(lambda leaf: leaf[0], rollout())
    buffer.add_vector(**step)  # so that the next call is offered to the ring as it is
    with pytest.raises(InputError, match=r"next_known\[1\] says"):
        buffer.add_vector(**{**step, "next_known": np.array([True, False, True])})
    assert len(buffer) == 3


def test_neither_a_rate_limit_nor_a_warning_stops_a_rollout_halfway():
    given = rollout()
    buffer = Buffer(100, rate_limit=RateLimit(1, tolerance=2, timeout=0))
    buffer.extend_vector(**given)
    with pytest.raises(RateLimitTimeoutError):
        buffer.extend_vector(**given)
    assert len(buffer) == 18
    Sampler(buffer).sample(17)
    with warnings.catch_warnings(action="error"), pytest.raises(ReplayWarning, match="same array"):
        buffer.extend_vector(**{**given, "next_obs": given["obs"], "next_known": None})
    assert len(buffer) == 36


@pytest.mark.parametrize("shape", [(0, 3), (6, 0)])
def test_an_empty_rollout_adds_nothing(shape):
    buffer = Buffer(10)
    assert buffer.extend_vector(**rollout(*shape)).shape == shape and len(buffer) == 0


def test_ahead_gives_ogbenchs_geometric_goals():
    """There, episodes lie end to end, and a goal is min(row + offset, the episode's last row)."""
    rng, lengths = np.random.default_rng(0), np.array([1000, 1, 350, 2, 700])
    last_rows = lengths.cumsum() - 1
    rows = np.arange(1000)[:, None] + (last_rows + 1 - lengths)
    buffer, ends = Buffer(lengths.sum()), rows == last_rows
    buffer.extend_vector(rows, rows, rows, rows + 1, ends & False, ends, where=rows <= last_rows)
    batch = Sampler(buffer, seed=0).sample(5000)
    offsets = rng.geometric(1 - 0.995, batch.size)
    expected = [
        min(row + offset, next(last for last in last_rows if last >= row))
        for row, offset in zip(batch.obs, offsets, strict=True)
    ]
    assert buffer.read(buffer.ahead(batch.id, offsets)).obs.tolist() == expected
    assert 0.2 < np.isin(expected, last_rows).mean() < 0.8


def test_ahead_broadcasts_and_keeps_padding():
    buffer = buffer_of(4, 3)
    assert buffer.ahead([[0], [-1], [5]], [0, 2, 2**63 - 1]).tolist() == [
        [0, 2, 3],
        [-1, -1, -1],
        [5, 6, 6],
    ]
    assert buffer.ahead(1, 1) == 2 and buffer.ahead(1, 1).shape == ()
    assert buffer.ahead([], 3).shape == (0,) and Buffer(1).ahead([-1], 3).tolist() == [-1]
    for k, message in ((-1, "at least 0"), (1.5, "integers"), ([1, 2, 3], "k has shape")):
        with pytest.raises(InputError, match=message):
            buffer.ahead([0, 1], k)


def test_ahead_follows_evictions_and_restores(tmp_path):
    buffer = buffer_of(2, capacity=5)
    save(buffer, tmp_path)
    add_episode(buffer, 100, 4, end=None)
    assert buffer.ahead([1, 2], 9).tolist() == [1, 5]
    for unheld in (0, 6):
        with pytest.raises(UnknownIdError):
            buffer.ahead(unheld, 1)
    restore(buffer, tmp_path)
    add_episode(buffer, 200, 2)
    assert buffer.ahead(buffer.ids, 9).tolist() == [1, 1, 3, 3]
