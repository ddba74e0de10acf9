import tracemalloc

import numpy as np
import pytest
from helpers import (
    add_goal_episode,
    assert_drawn_as,
    buffer_of,
    goal_obs,
    public_data,
    reached,
    sparse_reward,
)

from replaybank import Buffer, Hindsight, InputError, NothingToSampleError, Sampler, add_hindsight


def goal_buffer(*lengths, end="truncated", **extras):
    buffer = Buffer(100)
    for index, length in enumerate(lengths):
        add_goal_episode(buffer, 100 * index, length, end, **extras)
    return buffer


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [
        ("future", [3, 4, 5]),
        ("final", [5]),
        ("episode", [1, 2, 3, 4, 5]),
        ("random", [1, 2, 3, 4, 5, 101, 102]),
    ],
)
def test_each_strategy_draws_its_goals_alike(strategy, goals):
    buffer = goal_buffer(5)
    add_goal_episode(buffer, 100, 3, "unknown")
    sampler = Sampler(buffer, hindsight=Hindsight(sparse_reward, strategy=strategy), seed=0)
    batch = sampler.read(np.full(10_000, 2))
    assert batch.relabeled.sum() == 8000
    assert_drawn_as(batch.obs["desired_goal"][:, 0], {-1: len(goals), **dict.fromkeys(goals, 4)})
    assert (batch.reward == (batch.next_obs["desired_goal"][:, 0] == 3) - 1.0).all()


def test_small_batches_have_the_share_on_average_and_in_every_row():
    sampler = Sampler(goal_buffer(5), hindsight=Hindsight(sparse_reward), seed=0)
    masks = np.array([sampler.sample(2).relabeled for _ in range(2000)])
    assert_drawn_as(masks @ [1, 2], {1: 0.2, 2: 0.2, 3: 0.6})


def test_extra_fields_reach_the_reward_as_info_in_one_call():
    calls = []

    def reward(achieved, desired, info):
        calls.append(len(achieved))
        return sparse_reward(achieved, desired, info) - info["cost"]

    sampler = Sampler(goal_buffer(1, cost=0.25), hindsight=Hindsight(reward), fields=["reward"])
    batch = sampler.sample(10)
    assert calls == [8] and (batch.reward == np.where(batch.relabeled, -0.25, -1)).all()


def test_the_reward_gets_achieved_before_desired():
    hindsight = Hindsight(lambda achieved, desired, _: achieved - desired, strategy="final")
    batch = Sampler(goal_buffer(5), hindsight=hindsight).read([1] * 5)
    assert (batch.reward[batch.relabeled] == -3).all()


def test_final_waits_for_the_end_while_future_does_not():
    buffer = goal_buffer(3, end=None)
    final = Sampler(buffer, hindsight=Hindsight(sparse_reward, strategy="final"))
    assert Sampler(buffer, hindsight=Hindsight(sparse_reward)).sample(5).relabeled.any()
    with pytest.raises(NothingToSampleError, match="finished episode"):
        final.sample(1)
    buffer.cut()
    assert set(final.sample(50).obs["desired_goal"][:, 0]) == {-1, 3}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"strategy": "later"}, "strategy must be one of"),
        ({"achieved": "ag"}, r"obs\['ag'\].*has achieved_goal, desired_goal"),
        ({"goals": -1}, "goals"),
        ({"terminated": True}, "must be functions"),
        ({"terminated": lambda a, d, _: a[:, 0] + 7}, "terminated function's result"),
    ],
)
def test_impossible_settings_name_the_cause(options, named):
    with pytest.raises(InputError, match=named):
        Sampler(goal_buffer(3), hindsight=Hindsight(sparse_reward, **options)).sample(5)


def test_observations_without_goals_are_refused():
    with pytest.raises(InputError, match="plain array"):
        Sampler(buffer_of(3), hindsight=Hindsight(sparse_reward)).sample(5)


@pytest.mark.parametrize(
    ("fault", "error", "named"),
    [
        (lambda a: 1 / 0, ZeroDivisionError, "raised by the hindsight reward function"),
        (lambda a: np.zeros(2), InputError, r"must have shape \(4,\)"),
        (lambda a: 0.0, InputError, r"must have shape \(4,\)"),
        (lambda a: a * np.nan, InputError, "must be finite"),
    ],
)
def test_the_sampler_works_after_its_callback_fails(fault, error, named):
    behaviours = iter([fault, np.zeros_like])
    buffer = goal_buffer(3)
    before = buffer.read()
    sampler = Sampler(buffer, hindsight=Hindsight(lambda a, d, _: next(behaviours)(a)))
    with pytest.raises(error, match=named):
        sampler.sample(5)
    assert sampler.sample(5).reward.sum() == -1 and buffer.read() == before


def test_a_draw_allocates_the_same_whatever_is_stored():
    def peak(steps):
        buffer, numbers = Buffer(steps), np.arange(steps, dtype=np.float32)[:, None]
        obs, next_obs = (
            {"achieved_goal": numbers + k, "desired_goal": numbers * 0} for k in (0, 0.5)
        )
        buffer.extend(obs, numbers, numbers[:, 0], next_obs, np.ones(steps), np.zeros(steps))
        sampler = Sampler(buffer, hindsight=Hindsight(sparse_reward, goals=3))
        sampler.sample(256)
        tracemalloc.start()
        sampler.sample(256)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(1_000_000) == pytest.approx(peak(1000), rel=0.05)


def test_real_pick_and_place_demonstrations():
    file = np.load(public_data("episode-arrays/fetch-pickplace-td3fd/demo_data.npz"))
    o, ag, g, u, r = (file[name] for name in ("o", "ag", "g", "u", "r"))
    buffer, last = Buffer(2000), np.arange(40) == 39
    for e in range(50):
        obs, next_obs = (
            {"observation": o[e, part], "achieved_goal": ag[e, part], "desired_goal": g[e]}
            for part in (slice(-1), slice(1, None))
        )
        buffer.extend(obs, u[e], r[e, :, 0], next_obs, last & False, last)

    def reward(achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.05)

    stored = buffer.read()
    goals = stored.next_obs
    assert (reward(goals["achieved_goal"], goals["desired_goal"], {}) == stored.reward).all()
    batch = Sampler(buffer, hindsight=Hindsight(reward), seed=0).sample(5000)
    desired = batch.obs["desired_goal"]
    assert (batch.reward == reward(batch.next_obs["achieved_goal"], desired, {})).all()
    for (e, t), goal, relabeled in zip(
        map(divmod, batch.id, [40] * 5000), desired, batch.relabeled, strict=True
    ):
        assert (ag[e, t + 1 :] if relabeled else g[e]).tolist().count(goal.tolist()) > 0


@pytest.mark.parametrize("terminated", [None, reached])
@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
def test_written_copies_are_whole_episodes_with_one_goal(strategy, terminated):
    source, target = goal_buffer(6, cost=2.0), Buffer(1000)
    add_goal_episode(source, 100, 4, "unknown", cost=2.0)
    add_goal_episode(source, 200, 2, None, cost=2.0)
    hindsight = Hindsight(sparse_reward, strategy=strategy, goals=10, terminated=terminated)
    assert add_hindsight(source, target, hindsight, seed=0).tolist() == target.ids.tolist()
    assert len(target.episodes) == (2 if strategy == "final" else 20)
    goals = set()
    for copy in target.episodes:
        achieved, (goal,) = (
            copy.next_obs["achieved_goal"][:, 0],
            set(copy.obs["desired_goal"][:, 0]),
        )
        own = [1, 2, 3, 4, 5, 6] if achieved[0] < 100 else [101, 102, 103]
        stops_early = goal in own and (terminated or strategy == "future")
        assert achieved.tolist() == (own[: own.index(goal) + 1] if stops_early else own)
        assert (copy.reward == (achieved == goal) - 1.0).all() and (copy.cost == 2).all()
        assert copy.terminated[-1] == bool(terminated and goal in own)
        assert strategy == "random" or goal in own
        goals.add(goal)
    assert goals == {6, 103} if strategy == "final" else len(goals) > 4


def test_written_copies_are_all_or_nothing():
    source, target = goal_buffer(3, 3), Buffer(100)
    with pytest.raises(InputError, match="finite"):
        add_hindsight(source, target, Hindsight(lambda a, d, _: np.where(a > 99, np.nan, 0)))
    with pytest.raises(InputError, match="of their own"):
        add_hindsight(source, source, Hindsight(sparse_reward))
    assert len(target) == 0
    add_hindsight(source, target, Hindsight(sparse_reward, strategy="final"), indices=[-1])
    assert (
        target.read().obs["desired_goal"].tolist()
        == [goal_obs(0, 103)["desired_goal"].tolist()] * 3
    )
