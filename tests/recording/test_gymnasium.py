import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from replaybank import Buffer, InputError, ReplayWarning, record

LIMIT, MEMBERS = 18, 3


class Counted(gym.Wrapper):
    """Reports how many real steps it has taken, which no filler step can fake."""

    total = 0

    def step(self, action):
        self.total += 1
        *result, info = self.env.step(action)
        return *result, {**info, "count": self.total, **({"fell": True} if result[2] else {})}


def cartpole():
    return Counted(gym.make("CartPole-v1", max_episode_steps=LIMIT))


def assert_follows_cartpole(buffer):
    steps = buffer.read(fields=["obs", "action", "reward", "next_obs", "terminated", "t"])
    physics = gym.make("CartPole-v1").unwrapped
    for row in range(steps.size):
        physics.state, physics.steps_beyond_terminated = steps.obs[row].astype(float), None
        next_obs, reward, terminated, *_ = physics.step(steps.action[row])
        np.testing.assert_allclose(steps.next_obs[row], next_obs, atol=1e-5)
        assert (steps.reward[row], steps.terminated[row]) == (reward, terminated)
    assert (abs(steps.obs[steps.t == 0]) <= 0.05).all()


def play(env, steps, mode=None):
    """With random resets, full and partial, on top of those that the mode calls for."""
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(rng.integers(2, size=MEMBERS))
        ended = terminated | truncated
        mask = (ended & (mode == AutoresetMode.DISABLED)) | (
            rng.random(MEMBERS) < 0.01 + 0.2 * ended
        )
        if rng.random() < 0.01:
            env.reset()
        elif mask.any():
            env.reset(options={"reset_mask": mask})


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (gym.vector.SyncVectorEnv, {"copy": False}),
        (gym.vector.AsyncVectorEnv, {"copy": False}),
        (gym.vector.AsyncVectorEnv, {"shared_memory": False}),
    ],
    ids=["sync", "async", "async over pipes"],
)
def test_every_real_vector_step_is_recorded_and_no_other(kind, options, mode):
    vector = kind([cartpole] * MEMBERS, autoreset_mode=mode, **options)
    buffer = Buffer(2000, like=vector)
    env = record(vector, buffer, info_keys={"count": 0, "fell": False})
    play(env, 400, mode)
    totals = vector.get_attr("total")
    env.close()
    assert_follows_cartpole(buffer)
    steps = buffer.read(fields=["stream", "count", "fell", "terminated", "truncated", "t"])
    for name, total in zip(sorted(set(steps.stream)), totals, strict=True):
        assert steps.count[steps.stream == name].tolist() == list(range(1, total + 1))
    assert (steps.fell == steps.terminated).all() and steps.terminated.any()
    assert steps.truncated[steps.t == LIMIT - 1].any()
    assert sum(episode.size for episode in buffer.episodes) == len(buffer)


def test_a_natively_vectorised_environment_that_ignores_reset_masks():
    buffer = Buffer(2000)
    play(record(gym.make_vec("CartPole-v1", MEMBERS), buffer), 400)
    assert len(buffer) > 1000
    assert_follows_cartpole(buffer)


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment(autoreset):
    inner, buffer = cartpole(), Buffer(1000)
    env = record(gym.wrappers.Autoreset(inner) if autoreset else inner, buffer, info_keys=["count"])
    env.reset(seed=0)
    for step in range(300):
        ended = any(env.step(step % 3 // 2)[2:4])
        if (ended and not autoreset) or step % 70 == 69:
            env.reset()
    assert_follows_cartpole(buffer)
    assert buffer.read().count.tolist() == list(range(1, inner.total + 1))


class InPlace(gym.Env):
    observation_space = action_space = gym.spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.x = np.zeros(1, np.float32)
        return self.x, {}

    def step(self, action):
        self.x += action
        action *= 0
        return self.x, 0.0, False, False, {}


def test_arrays_that_the_environment_changes_in_place_are_copied():
    env = record(InPlace(), buffer := Buffer(9))
    env.reset()
    env.step(np.ones(1, np.float32))
    assert (buffer.read().obs, buffer.read().action, buffer.read().next_obs) == (0, 1, 1)


def test_a_reset_cuts_only_its_own_episode_even_at_the_same_observation():
    buffer = Buffer(9)
    first, second = record(InPlace(), buffer), record(InPlace(), buffer)
    for env in (first, second, first):
        env.reset()
        env.step(np.zeros(1, np.float32))
    assert buffer.read().truncated.tolist() == [True, False, False]


def test_misuse_names_the_cause():
    buffer = Buffer(9)
    with pytest.raises(InputError, match="Gymnasium or PettingZoo"):
        record("CartPole-v1", buffer)
    with pytest.raises(InputError, match="reserved"):
        record(cartpole(), buffer, info_keys=["episode"])
    env = record(cartpole(), buffer, info_keys=["fell"])
    with pytest.raises(InputError, match="call reset"):
        env.step(0)
    env.reset(seed=0)
    with pytest.raises(InputError, match="no 'fell'.*default"):
        env.step(0)


class Costly(gym.vector.VectorWrapper):
    def step(self, actions):
        *result, info = self.env.step(actions)
        return *result, {**info, "cost": np.ones(MEMBERS)}


def test_info_from_a_vector_wrapper_reaches_final_steps_too():
    vector = gym.vector.SyncVectorEnv([cartpole] * MEMBERS, autoreset_mode="SameStep")
    env = record(Costly(vector), buffer := Buffer(99), info_keys={"cost": 0.0})
    env.reset(seed=0)
    for _ in range(LIMIT):
        env.step((0, 1, 0))
    assert len(buffer.episodes) >= MEMBERS and (buffer.read().cost == 1).all()


def test_steps_past_an_episodes_end_are_left_out_with_a_warning():
    env = record(gym.wrappers.TimeLimit(InPlace(), 1), buffer := Buffer(9))
    env.reset()
    env.step(np.ones(1, np.float32))
    with pytest.warns(ReplayWarning, match="call reset"):
        env.step(np.ones(1, np.float32))
    assert len(buffer) == 1


def test_the_recorders_spec_makes_the_environment_again():
    env = record(gym.make("CartPole-v1", max_episode_steps=LIMIT), Buffer(9))
    assert gym.make(env.spec).spec.max_episode_steps == LIMIT


class Echo(gym.Env):
    observation_space = action_space = gym.spaces.Dict(
        pair=gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2)
    )

    def reset(self, *, seed=None, options=None):
        return {"pair": (0, 0)}, {}

    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("kind", [tuple, list, np.array])
def test_the_parts_of_a_tuple_of_actions_are_not_taken_for_members(kind):
    env = record(gym.vector.SyncVectorEnv([Echo] * 2), buffer := Buffer(9))
    env.reset()
    env.step({"pair": kind([np.array([1, 2]), np.array([3, 4])])})
    steps = buffer.read()
    assert type(steps.action["pair"]) is tuple
    assert np.array_equal(steps.action["pair"], steps.next_obs["pair"])


class WithoutFinalInfo(gym.vector.VectorWrapper):
    """As ale-py's vector environment is."""

    def step(self, actions):
        *result, info = self.env.step(actions)
        return *result, {key: own for key, own in info.items() if "final_info" not in key}


def test_info_that_may_come_from_after_a_reset_is_warned_of():
    vector = gym.vector.SyncVectorEnv([cartpole], autoreset_mode="SameStep")
    env = record(WithoutFinalInfo(vector), Buffer(99), info_keys={"count": 0})
    env.reset(seed=0)
    with pytest.warns(ReplayWarning, match="final_info"):
        list(map(env.step, [[0]] * LIMIT))


def test_an_environment_that_terminates_at_every_timeout_warns():
    class EndsAsTerminations(gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, truncated, info = self.env.step(action)
            return obs, reward, terminated or truncated, truncated, info

    env = record(EndsAsTerminations(gym.make("CartPole-v1", max_episode_steps=2)), Buffer(100))
    with pytest.warns(ReplayWarning, match="with terminated set"):
        [(env.reset(seed=seed), env.step(0), env.step(1)) for seed in range(10)]
