import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from replaybank import Buffer, record
from replaybank.integrations.sb3 import (
    HerReplayBuffer,
    PrioritizedDQN,
    ReplayBuffer,
    SQILReplayBuffer,
)

SMALL = {"buffer_size": 1000, "learning_starts": 40, "batch_size": 16, "train_freq": 4, "seed": 0}


def played(env, steps=250):
    recorded = record(env, buffer := Buffer(steps, like=env))
    recorded.reset(seed=0)
    recorded.action_space.seed(0)
    for _ in range(steps):
        if any(recorded.step(recorded.action_space.sample())[2:4]):
            recorded.reset()
    return buffer


def assert_survives_saving(model, folder, **load_options):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "replay")
    loaded = type(model).load(folder / "model", env=model.get_env(), **load_options)
    loaded.load_replay_buffer(folder / "replay", truncate_last_traj=False)
    assert loaded.replay_buffer.steps.read() == model.replay_buffer.steps.read()
    assert loaded.replay_buffer.draw(8) == model.replay_buffer.draw(8)
    loaded.learn(48, reset_num_timesteps=False)
    assert len(loaded.replay_buffer.steps) > len(model.replay_buffer.steps)


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, SQILReplayBuffer])
@pytest.mark.parametrize("algorithm", [DQN, QRDQN, PrioritizedDQN, SAC, TD3, TQC])
def test_each_algorithm_learns_twice_and_saves_with_demonstrations(
    algorithm, buffer_class, tmp_path
):
    env_id = "CartPole-v1" if algorithm in (DQN, QRDQN, PrioritizedDQN) else "Pendulum-v1"
    env = VecNormalize(make_vec_env(env_id, 2, seed=0))
    options = {"demos": played(gym.make(env_id)), "n_steps": 3, "gamma": 0.99}
    model = algorithm(
        "MlpPolicy",
        env,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [8]},
        **SMALL,
    )
    model.learn(80).learn(80)
    steps = model.replay_buffer.steps.read(fields=["truncated"])
    assert steps.size == 160 and model._n_updates > 0
    assert steps.truncated[78:80].any()  # the reset before the second learn, which SB3 keeps quiet
    assert_survives_saving(model, tmp_path)


def test_stacked_compressed_images_with_the_memory_option():
    env = VecFrameStack(make_vec_env(lambda: FakeImageEnv(screen_height=40, screen_width=40), 2), 4)
    options = {"frame_stack": 4, "compress": True}
    model = DQN(
        "CnnPolicy",
        env,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
        optimize_memory_usage=True,
        **SMALL,
    )
    model.learn(80)
    with pytest.warns(UserWarning, match="will be truncated"):
        model.learn(80)
    assert model.replay_buffer.sample(2).observations.shape == (2, 4, 40, 40)
    assert model.replay_buffer.steps.nbytes < 160 * 2 * 1600


class CostlyBits(BitFlippingEnv):
    def compute_reward(self, achieved_goal, desired_goal, info):
        costs = 0.25 if info is None else np.array([own["cost"] for own in info])
        return super().compute_reward(achieved_goal, desired_goal, None) - costs

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "cost": 0.25}


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_hindsight_with_info(algorithm, strategy, tmp_path):
    env = make_vec_env(lambda: CostlyBits(4, continuous=algorithm is SAC), 2)
    options = {"goal_selection_strategy": strategy, "copy_info_dict": True}
    model = algorithm(
        "MultiInputPolicy",
        env,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": [8]},
        **SMALL,
    )
    samples = model.learn(80).replay_buffer.sample(200)
    reached = (
        samples.next_observations["achieved_goal"] == samples.observations["desired_goal"]
    ).all(1)
    assert reached.sum() > 20 and (samples.rewards[:, 0] == reached.float() - 1.25).all()
    assert_survives_saving(model, tmp_path)


@pytest.mark.parametrize("discrete_observations", [False, True])
def test_hindsight_with_demonstrations_priorities_and_n_steps(discrete_observations, tmp_path):
    env = BitFlippingEnv(4, discrete_obs_space=discrete_observations)
    model = PrioritizedDQN(
        "MultiInputPolicy",
        env,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"demos": played(env)},
        n_steps=3,
        **SMALL,
    )
    batch = model.learn(80).replay_buffer.draw(400)
    assert batch.relabeled[batch.source == 0].any() and set(batch["_taken"]) == {1, 2, 3}
    assert_survives_saving(model, tmp_path)


def test_prioritized_dqn_with_flat_priorities_takes_dqns_own_steps():
    def weights(algorithm, **options):
        kept = {
            "replay_buffer_class": ReplayBuffer,
            "replay_buffer_kwargs": {"priorities": {"alpha": 0}},
        }
        model = algorithm("MlpPolicy", "CartPole-v1", **kept, **SMALL, **options).learn(200)
        return list(model.q_net.parameters())

    torch.testing.assert_close(weights(PrioritizedDQN), weights(DQN))


def test_prioritized_dqn_writes_its_errors_back_and_raises_beta():
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", beta=0.5, **SMALL).learn(200)
    assert model.replay_buffer.draw(64).weight.std() > 0.005
    assert model.logger.name_to_value["train/beta"] == pytest.approx(1, abs=0.02)


def test_pre_training_makes_the_demonstrated_actions_greedy():
    obs = np.random.default_rng(0).uniform(-1, 1, (200, 4))
    actions, ones = (obs[:, 2] > 0).astype(int), np.ones(200)
    demos = {"obs": obs, "acts": actions, "rews": 0 * ones, "next_obs": -obs, "terminated": ones}
    model = PrioritizedDQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_kwargs={"demos": demos},
        pretrain_steps=150,
        learning_rate=3e-3,
        **SMALL,
    ).learn(1)
    assert (model.predict(obs, deterministic=True)[0] == actions).mean() > 0.9


def test_copied_infos_may_be_nested_and_change_from_int_to_float():
    env = BitFlippingEnv(2)
    buffer = HerReplayBuffer(9, env.observation_space, env.action_space, None, copy_info_dict=True)
    obs = {key: value[None] for key, value in env.reset(seed=0)[0].items()}
    for cost in (0, 0.5):
        info = {"costs": {"now": cost}, "pair": [1, 2], "name": "text"}
        buffer.add(
            obs, {key: value.copy() for key, value in obs.items()}, [0], [0], [False], [info]
        )
    kept = buffer.steps.read().info
    assert (kept["costs"]["now"].tolist(), kept["pair"].shape, len(kept)) == ([0, 0.5], (2, 2), 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_hindsight_across_processes_with_normalised_rewards(tmp_path):
    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = VecNormalize(make_vec_env(lambda: BitFlippingEnv(4), 2, **forked), norm_obs=False)
    try:
        model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **SMALL).learn(80)
        samples = model.replay_buffer.sample(200, env)
        goals = samples.next_observations["achieved_goal"], samples.observations["desired_goal"]
        expected = env.normalize_reward((goals[0] == goals[1]).all(1).numpy() - 1.0)
        np.testing.assert_allclose(samples.rewards[:, 0], expected, rtol=1e-6)
        assert_survives_saving(model, tmp_path)
    finally:
        env.close()
