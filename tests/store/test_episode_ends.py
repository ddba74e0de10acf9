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


def warnings_of(write, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        write(*arguments, **options)
    return [str(warning.message) for warning in caught]


def episodes_with(flags):
    """The steps of episodes, each given as its length and its last step's two flags."""
    lengths = [length for length, *_ in flags]
    obs = np.concatenate([100.0 * e + np.arange(n) for e, n in enumerate(lengths)])
    ends = np.zeros((2, len(obs)), bool)
    ends[:, np.cumsum(lengths) - 1] = np.transpose(flags)[1:]
    return obs, np.zeros(len(obs), int), np.zeros(len(obs)), obs + 1, *ends


def by_add(buffer, steps):
    for step in zip(*steps, strict=True):
        buffer.add(*step)


def by_add_vector(buffer, steps):
    for step in zip(*steps, strict=True):
        buffer.add_vector(*(np.repeat(value, 3) for value in step))


def by_extend(buffer, steps):
    buffer.extend(*steps)


def by_converting(buffer, steps):
    buffer.extend(*(values.astype(float).tolist() for values in steps))


every_way = pytest.mark.parametrize("write", [by_add, by_add_vector, by_extend, by_converting])


@every_way
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "flags",
    [[(5, 1, 1)] * 30, [(2, 1, 0), (5, 1, 1), (3, 1, 1)] * 15, [(5, 1, 1)] * 30 + [(2, 0, 1)]],
    ids=["only timeouts", "both kinds", "cut at the end"],
)
def test_dones_given_as_terminated_warn_once(write, shared, flags):
    (said,) = warnings_of(write, Buffer(1000, shared=shared), episodes_with(flags))
    assert "with terminated set" in said


@every_way
@pytest.mark.parametrize(
    "flags",
    [
        [(5, 1, 1), (5, 1, 1), (5, 0, 1), (2, 1, 0)] * 30,
        [(5, 0, 1)] * 30 + [(5, 1, 1)] * 30,
        [(9 - e % 7, 1, 1) for e in range(100)],
    ],
    ids=["now and then", "a lucky run", "done as truncated"],
)
def test_both_flags_can_be_right(write, flags):
    assert warnings_of(write, Buffer(1000), episodes_with(flags)) == []


def step_all(buffer, obs, next_obs, terminated=False):
    zeros = np.zeros(len(obs), bool)
    buffer.add_vector(obs, zeros, np.zeros(len(obs)), next_obs, zeros | terminated, zeros)


@pytest.mark.parametrize("members", [16, 4096])
@pytest.mark.parametrize(("resets", "count"), [({1}, 0), ({3, 4, 7, 9}, 0), (range(12), 1)])
def test_unreported_resets_warn_only_if_they_keep_coming(members, resets, count):
    def run(buffer, obs):
        for t in range(12):
            obs = obs + 100 * (t in resets)
            step_all(buffer, obs, obs := obs + 1)

    assert len(warnings_of(run, Buffer(10_000), np.zeros(members))) == count


def test_episodes_that_start_at_a_final_observation_by_chance_do_not_warn():
    buffer, rng = Buffer(10_000), np.random.default_rng(0)
    for _ in range(5):
        obs = rng.integers(2, size=4096)
        step_all(buffer, obs, 1 - obs, terminated=True)
    assert len(buffer) == 10_000


def test_first_steps_that_stand_still_do_not_hide_a_reset_observation_as_next_obs():
    def run(buffer):
        for e in range(30):
            buffer.add(e, 0, 0, e + e % 2 / 2, False, False)
            buffer.add(e + e % 2 / 2, 0, 0, e + 1, False, True)

    buffer = Buffer(100)
    buffer.add(0.5, 0, 0, 0.0, False, False)
    (said,) = warnings_of(run, buffer)
    assert "pass the final observation" in said


def test_an_unchanged_obs_may_stand_in_for_a_terminated_steps_next_obs():
    bandit, game, obs = Buffer(100), Buffer(100), np.zeros(2)
    for e in range(20):
        bandit.add(obs, 0, 0, obs, True, False)
        game.add(obs + e, 0, 0, last := obs - e, False, False)
        game.add(last, 0, 0, last, True, False)
    assert len(bandit.episodes) == len(game.episodes) == 20


def test_an_observation_changed_in_place_gives_only_its_own_warning():
    def run(buffer, obs):
        for _ in range(50):
            obs += 1
            buffer.add(obs, 0, 0, obs, False, False)

    (said,) = warnings_of(run, Buffer(100), np.zeros(2))
    assert "copy obs" in said


def test_one_round_of_stacks_that_do_not_shift_does_not_warn():
    buffer, obs = Buffer(1000, frame_stack=4), np.tile(np.arange(4.0)[:, None], (64, 1, 3))
    for t in range(6):
        step_all(buffer, obs, obs := obs + (50 if t == 3 else 1))
    assert len(buffer) == 6 * 64


def test_a_stack_that_shifts_does_not_hide_one_that_does_not():
    def run(buffer):
        frames = np.arange(4.0)[:, None]
        for t in range(40):
            obs, next_obs = ({"a": frames + n, "b": frames + 9 * n} for n in (t, t + 1))
            buffer.add(obs, 0, 0, next_obs, False, False)

    (said,) = warnings_of(run, Buffer(100, frame_stack={"a": 4, "b": 4}))
    assert "stored whole" in said
