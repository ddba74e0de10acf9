"""Recording environments, pickled in the middle of an episode."""

from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import replaybank as rb
from released.scenarios import Scenario
from released.scenarios.core import contents

OBSERVED, ACTED = spaces.Box(0, 1000, (1,)), spaces.Discrete(3)


class Counter(gymnasium.Env):
    observation_space, action_space = OBSERVED, ACTED
    at = 0

    def reset(self, *, seed=None, options=None):
        self.at = self.at // 10 * 10 + 10
        return np.float32([self.at]), {}

    def step(self, action):
        self.at += 1
        return np.float32([self.at]), self.at / 4, self.at % 10 == 4, False, {"cost": self.at / 2}


class Pair(pettingzoo.ParallelEnv):
    metadata: ClassVar = {"name": "pair"}
    render_mode = None

    def __init__(self):
        self.possible_agents, self.counter = ["a", "b"], Counter()

    def observation_space(self, agent):
        return OBSERVED

    def action_space(self, agent):
        return ACTED

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return [dict.fromkeys(self.agents, part) for part in self.counter.reset()]

    def step(self, actions):
        result = [dict.fromkeys(self.agents, part) for part in self.counter.step(0)]
        self.agents = [] if result[2]["a"] else self.agents
        return result


def step_single(env, action):
    if env.step(action)[2]:
        env.reset()


def step_vector(env, action):
    env.step(np.array([action, 2 - action]))


def step_parallel(env, action):
    env.step(dict.fromkeys(env.agents, action))
    if not env.agents:
        env.reset()


def step_in_turn(env, action):
    env.step(None if env.last()[2] else action)
    if not env.agents:
        env.reset()


def recording(make, step):
    def build(seed):
        buffer = rb.Buffer(20)
        env = rb.record(make(), buffer, info_keys={"cost": 0.0})
        env.reset()
        return env, buffer

    def play(subject, turn):
        env, buffer = subject
        for action in range(3):
            step(env, action)
        return contents(buffer)

    return Scenario(build, play, before=5, after=3)


SCENARIOS = {
    "single": recording(Counter, step_single),
    "vector": recording(lambda: gymnasium.vector.SyncVectorEnv([Counter] * 2), step_vector),
    "parallel": recording(Pair, step_parallel),
    "in_turn": recording(lambda: parallel_to_aec(Pair()), step_in_turn),
}
