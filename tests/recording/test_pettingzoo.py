from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec

from replaybank import Buffer, Episode, Sampler, advantages, record

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:pettingzoo", "ignore::DeprecationWarning"
)


class Lives(ParallelEnv):
    """Agents are born and die at random, and names return. An observation is (life, age)."""

    metadata = {"name": "lives"}  # noqa: RUF012
    possible_agents = ("a", "b", "c", "d")
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.log, self.state = np.random.default_rng(seed), [], {}
        self.agents = [self.born("a"), self.born("b")]
        return self.observations(), {agent: {} for agent in self.agents}

    def born(self, agent):
        self.state[agent] = [len(self.log), 0]
        self.log.append([])
        return agent

    def observations(self):
        return {agent: np.float32(self.state[agent]) for agent in self.agents}

    def step(self, actions):
        rewards, acting = defaultdict(float), list(self.agents)
        for agent in acting:
            self.state[agent][1] += 1
            rewards[agent] = float(self.rng.integers(5))
            self.log[self.state[agent][0]].append((actions[agent], rewards[agent]))
        dead = {
            agent: agent in acting[1:] and self.rng.random() < 0.3 for agent in self.possible_agents
        }
        self.agents += [
            self.born(a)
            for a in self.possible_agents
            if a not in acting and self.rng.random() < 0.3
        ]
        told = self.observations()
        result = (
            told,
            *(
                {a: table[a] for a in told}
                for table in (rewards, dead, defaultdict(bool), defaultdict(dict))
            ),
        )
        self.agents = [agent for agent in self.agents if not dead[agent]]
        return result


def assert_episodes_are_lives(buffer, log):
    found = {int(episode.obs[0, 0]): episode for episode in buffer.episodes}
    assert found.keys() == {life for life, steps in enumerate(log) if steps}
    for life, episode in found.items():
        assert list(zip(episode.action, episode.reward, strict=True)) == log[life]
        assert episode.next_obs.tolist() == [[life, age + 1] for age in range(episode.size)]


def test_each_life_in_parallel_play_is_an_episode():
    env = record(lives := Lives(), buffer := Buffer(1000, like=lives))
    env.reset(seed=0)
    for step in range(100):
        env.step(dict.fromkeys(lives.possible_agents, step % 2))
    assert all(episode.terminated[-1] for episode in buffer.episodes) and len(buffer.episodes) > 20
    env.close()
    assert_episodes_are_lives(buffer, lives.log)


def test_an_on_policy_round_over_whole_trajectories():
    env = record(Lives(), buffer := Buffer(1000))
    trajectories = Sampler(buffer, view=Episode(), seed=0)
    env.reset(seed=0)
    for _ in range(3):
        while len(buffer.episodes) < 10:
            env.step(dict.fromkeys(env.agents, 0))
        buffer.cut()
        buffer.annotate("advantage", advantages(buffer, lambda obs: obs[:, 0] * 0, 1.0, 1.0))
        batches = list(trajectories.epoch(4))
        assert sum(batch.mask.sum() for batch in batches) == len(buffer)
        for batch in batches:
            assert (batch.advantage[:, 0] == batch.reward.sum(axis=1)).all()
        buffer.clear()


class Scripted(Lives):
    """b appears and is removed before acting; c vanishes with no flag after acting."""

    def reset(self, seed=None, options=None):
        self.agents = ["a", "c"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents = ["a"]
        return {"a": 1, "b": 7}, {"a": 1, "c": 2}, {"a": False, "b": True}, {}, {}


def test_agents_that_never_act_or_vanish():
    env = record(Scripted(), buffer := Buffer(9))
    env.reset()
    env.step({"a": 0, "c": 0})
    steps = buffer.read()
    assert (steps.reward.tolist(), steps.truncated.tolist()) == ([1, 2], [False, True])
    assert steps.next_known.tolist() == [True, False]


@pytest.mark.parametrize("closing_turns", [False, True])
def test_the_losers_last_move_gets_the_reward_of_the_winners_turn(closing_turns):
    game = tictactoe.env()
    env = record(game, buffer := Buffer(9, like=game))
    env.reset(seed=0)
    for square in [0, 3, 1, 4, 2] + [None, None] * closing_turns:
        env.step(square)
    winner, loser = buffer.episodes
    assert (winner.action.tolist(), winner.reward.tolist()) == ([0, 1, 2], [0, 0, 1])
    assert (loser.reward.tolist(), loser.terminated.tolist()) == ([0, -1], [False, True])
    assert loser.next_obs["observation"].sum(axis=(1, 2, 3)).tolist() == [3, 5]


def test_turn_based_steps_are_what_last_reports():
    env = record(rps.env(max_cycles=12), buffer := Buffer(99))
    env.reset(seed=0)
    rng, seen = np.random.default_rng(0), defaultdict(list)
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        seen[agent].append((int(obs), reward, truncated))
        env.step(None if terminated or truncated else rng.integers(3))
    for episode, turns in zip(buffer.episodes, seen.values(), strict=True):
        assert (
            list(zip(episode.next_obs, episode.reward, episode.truncated, strict=True)) == turns[1:]
        )


def test_agents_die_one_at_a_time_in_turn_based_play():
    lives = Lives()
    env = record(parallel_to_aec(lives), buffer := Buffer(1000))
    env.reset(seed=0)
    for _ in env.agent_iter(300):
        env.step(None if env.last()[2] else 1)
    finished = list(buffer.episodes)
    assert len(finished) > 10
    for episode in finished:
        assert episode.terminated[-1]
        assert (
            list(zip(episode.action, episode.reward, strict=True))
            == lives.log[int(episode.obs[0, 0])]
        )


def test_a_reset_keeps_a_move_whose_outcome_never_came():
    env = record(tictactoe.env(), buffer := Buffer(9))
    env.reset(seed=0)
    env.step(4)
    env.reset()
    step = buffer.read()
    assert (step.action, step.truncated, step.next_known) == (4, True, False)


def test_the_recorders_pass_pettingzoos_own_checks():
    buffers = Buffer(9999), Buffer(9999)
    api_test(record(tictactoe.env(), buffers[0]), num_cycles=30)
    parallel_api_test(record(rps.parallel_env(), buffers[1]), num_cycles=30)
    assert all(len(buffer.episodes) for buffer in buffers)
