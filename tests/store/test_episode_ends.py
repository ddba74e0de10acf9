import warnings

import numpy as np
import pytest
from helpers import add_episode, buffer_of

from replaybank import Buffer, InputError, ReplayError, ReplayWarning, Sampler, Transition


def test_a_truncated_step_keeps_its_final_observation_and_bootstraps():
    row = Sampler(buffer_of(2, 2, end="truncated"), view=Transition(gamma=0.9)).read([1])
    assert (row.obs[0], row.next_obs[0], row.discount[0]) == (1, 2, np.float32(0.9))


def test_a_one_step_episode_is_one_transition():
    buffer = Buffer(10)
    buffer.add(0, 0, 5, 1, True, False)
    batch = Sampler(buffer).sample(20)
    assert set(zip(batch.obs, batch.reward, batch.next_obs, strict=True)) == {(0, 5, 1)}


def test_a_time_limit_is_not_a_termination():
    batch = buffer_of(3, end="truncated").read()
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 0, 0], [0, 0, 1])


def test_terminated_wins_over_truncated():
    buffer = Buffer(10)
    buffer.add(0, 0, 1, 1, True, True)
    row = Sampler(buffer, view=Transition(gamma=0.99)).sample(1)
    assert (row.reward + row.discount * 10, row.terminated, row.truncated) == (1, True, False)


def test_an_unreported_reset_truncates_the_previous_step():
    batch = buffer_of(2, 2, end=None).read()
    assert batch.next_obs.tolist() == [1, 2, 101, 102]
    assert batch.truncated.tolist() == [False, True, False, False]


def test_observations_are_compared_byte_for_byte_after_casting():
    buffer = Buffer(10)
    buffer.add(np.float32(1), 0, 0, 0.1, False, False)
    buffer.add(0.1 + 1e-12, 0, 0, np.nan, False, False)
    buffer.add(np.nan, 0, 0, 0.0, False, False)
    buffer.add(-0.0, 0, 0, 1.0, False, False)
    assert buffer.read(fields=["t"]).t.tolist() == [0, 1, 2, 0]


def test_an_unknown_successor_is_kept_but_not_drawn():
    buffer = buffer_of(3, 2, end="unknown")
    episode = buffer.episodes[0]
    assert (episode.next_obs.tolist(), episode.next_known.tolist()) == ([1, 2, 2], [1, 1, 0])
    assert set(Sampler(buffer, seed=0).sample(200).id) == {0, 1, 3}
    rows = Sampler(buffer, view=Transition(gamma=0.5, require_next=False)).read([1, 2])
    assert (rows.discount.tolist(), rows.next_known.tolist()) == ([0.5, 0], [True, False])


def test_extend_without_next_obs_reads_it_from_the_following_row():
    buffer = Buffer(10)
    buffer.extend([0, 1, 10, 11], [0] * 4, [0] * 4, None, [0, 1, 0, 0], [0, 0, 0, 1])
    batch = buffer.read()
    assert (batch.next_obs.tolist(), batch.next_known.tolist()) == ([1, 1, 11, 11], [1, 0, 1, 0])
    with pytest.raises(InputError, match="the last step must be"):
        buffer.extend([0, 1], [0, 0], [0, 0], None, [0, 0], [0, 0])


def test_a_slow_stream_keeps_its_place_while_its_steps_are_evicted():
    buffer = Buffer(3)
    add_episode(buffer, 0, 2, end=None, stream="slow")
    add_episode(buffer, 100, 5)
    add_episode(buffer, 2, 1, stream="slow")
    assert buffer.read(fields=["t"]).t.tolist() == [3, 4, 2]
    assert len(buffer.episodes) == 0


def test_episodes_is_a_sequence_of_those_held_whole():
    buffer = buffer_of(2, 2, 1, capacity=5)
    add_episode(buffer, 300, 1, end=None)
    episodes = buffer.episodes
    assert [episode.obs.tolist() for episode in episodes] == [[100, 101], [200]]
    assert episodes[-1] == episodes[1:][0]
    with pytest.raises(IndexError) as caught:
        episodes[2]
    assert isinstance(caught.value, ReplayError)
    buffer.cut()
    assert episodes[2].truncated.tolist() == [True]


def two_writers(buffer):
    for t in range(50):
        buffer.add(t, 0, 0, t + 1, False, False)
        buffer.add(t + 100, 0, 0, t + 101, False, False)


def observation_changed_in_place(buffer, dtype=np.float32):
    obs = {"x": np.zeros(2, dtype)}
    for _ in range(5):
        obs["x"] += 1
        buffer.add(obs, 0, 0, dict(obs), True, False)


def aliased_after_the_first_step(buffer):
    obs = np.zeros(2)
    buffer.add(obs + 1, 0, 0, obs, False, False)
    buffer.add(obs, 0, 0, obs, False, False)


def aliased_and_narrowed(buffer):
    buffer.add(np.ones(2, np.float32), 0, 0, np.zeros(2, np.float32), False, False)
    buffer.add(obs := np.zeros(2), 0, 0, obs, False, False)


def reset_observation_as_next_obs(buffer):
    for t in range(60):
        buffer.add(t, 0, 0, t + 1, False, t % 3 == 2)


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (two_writers, "its own stream="),
        (observation_changed_in_place, "copy obs"),
        (aliased_after_the_first_step, "copy obs"),
        (aliased_and_narrowed, "copy obs"),
        (reset_observation_as_next_obs, "pass the final observation"),
    ],
)
def test_each_usual_mistake_warns_once_at_the_callers_line(mistake, cure):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mistake(Buffer(1000))
    assert [(w.category, w.filename) for w in caught] == [(ReplayWarning, __file__)]
    assert cure in str(caught[0].message)


def test_constant_observations_and_on_policy_cuts_do_not_warn():
    bandit, rollouts = Buffer(100), Buffer(100)
    for t in range(50):
        bandit.add(0, 0, 0, 0, True, False)
        rollouts.add(t, 0, 0, t + 1, False, False)
        rollouts.cut()
    assert len(bandit.episodes) == len(rollouts.episodes) == 50
