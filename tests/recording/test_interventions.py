"""`record(action_key=)`. Each environment's next observation shows the action that it took."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import parallel_to_aec

from replaybank import Buffer, InputError, record

KEY, POLICY = "intervene_action", np.float32([0.5])
BOX = spaces.Box(-9, 9, (1,))


class Helped(gym.Env):
    """A person takes over at random, and their last action lingers in the info of a reset."""

    observation_space = action_space = BOX

    def __init__(self, form=lambda action: action):
        self.form = form

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(5, 6, 1).astype("f4"), {KEY: self.form(np.array([9.0]))}

    def step(self, action):
        human, helps, ends = -self.np_random.random(1), *(self.np_random.random(2) < 0.4)
        info = {KEY: self.form(human)} if helps else {}
        return np.float32(human if helps else POLICY), 0.0, ends, False, {**info, "helps": helps}


def assert_stores_what_was_done(buffer, action=lambda stored: stored):
    steps = buffer.read()
    np.testing.assert_array_equal(np.float32(action(steps.action)), steps.next_obs)
    np.testing.assert_array_equal(steps.intervened, steps.next_obs[:, 0] < 0, strict=True)
    for part in (steps.terminated, ~steps.terminated):
        assert set(steps.intervened[part]) == {True, False}


@pytest.mark.parametrize("form", [np.asarray, list])
def test_one_environment(form):
    env = record(Helped(form), buffer := Buffer(99, like=Helped()), action_key=KEY)
    env.reset(seed=0)
    for _ in range(50):
        _, _, ended, _, info = env.step(POLICY)
        assert (KEY in info) == info["helps"]
        if ended:
            env.reset()
    assert_stores_what_was_done(buffer)


NESTINGS = {
    "array": (BOX, lambda action: action, lambda stored: stored),
    "dict": (spaces.Dict(arm=BOX), lambda action: {"arm": action}, lambda stored: stored["arm"]),
    "tuple": (spaces.Tuple([BOX]), lambda action: (action,), lambda stored: stored[0]),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_vector_of_environments(mode, listed, nesting):
    space, form, unwrap = NESTINGS[nesting]

    def make():
        member = Helped(form)
        member.action_space = space
        return member

    env = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode)
    env = gym.wrappers.vector.DictInfoToList(env) if listed else env
    env = record(env, buffer := Buffer(99, like=env), info_keys=["helps"], action_key=KEY)
    env.reset(seed=0)
    actions = np.tile(POLICY, (3, 1))
    for _ in range(30):
        ended = env.step(form(actions))[2]
        if mode == AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})
    assert_stores_what_was_done(buffer, unwrap)
    assert (buffer.read().helps == buffer.read().intervened).all() and (actions == 0.5).all()


class Team(ParallelEnv):
    metadata = {"name": "team"}  # noqa: RUF012
    possible_agents, render_mode = ("a", "b", "c"), None

    def reset(self, seed=None, options=None):
        self.agents, self.members = list(self.possible_agents), {}
        for index, agent in enumerate(self.agents):
            self.members[agent] = Helped()
            self.members[agent].reset(seed=3 * seed + index)
        return dict.fromkeys(self.agents, POLICY + 5), {agent: {} for agent in self.agents}

    def step(self, actions):
        results = {agent: self.members[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not results[agent][2]]
        return tuple({agent: own[at] for agent, own in results.items()} for at in range(5))


class Turns(AECEnv):
    """An agent's info lasts only until the next agent acts."""

    metadata = {"name": "turns"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.member = list(self.possible_agents), "a", Helped()
        self.seen = dict.fromkeys(self.agents, self.member.reset(seed=seed)[0])
        self.rewards = self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return self.seen[agent]

    def step(self, action):
        agent = self.agent_selection
        self.seen[agent], _, ended, _, info = self.member.step(action)
        self.infos, self.agent_selection = {"a": {}, "b": {}, agent: info}, "ab"[agent == "a"]
        self.terminations = dict.fromkeys(self.agents, ended)


def test_agents_that_act_at_once():
    env = record(Team(), buffer := Buffer(999), action_key=KEY)
    for seed in range(10):
        env.reset(seed=seed)
        while env.agents:
            env.step(dict.fromkeys(env.agents, POLICY))
    assert_stores_what_was_done(buffer)


@pytest.mark.parametrize("make", [Turns, lambda: parallel_to_aec(Team())])
def test_agents_that_take_turns(make):
    env = record(make(), buffer := Buffer(999), action_key=KEY)
    for seed in range(20):
        env.reset(seed=seed)
        while not all(env.terminations.values()):
            env.step(None if env.terminations[env.agent_selection] else POLICY)
    assert_stores_what_was_done(buffer)


class Scripted(gym.Env):
    observation_space = action_space = spaces.Box(-9, 9, ())

    def __init__(self, *infos):
        self.infos = iter(infos)

    def reset(self, seed=None, options=None):
        return 0.0, {}

    def step(self, action):
        return 0.0, 0.0, False, False, next(self.infos)


def test_zero_is_an_action_and_none_is_not():
    env = record(Scripted({KEY: 0}, {KEY: None}, {}), buffer := Buffer(9), action_key=KEY)
    env.reset()
    for _ in range(3):
        env.step(0.5)
    assert buffer.read().action.tolist() == [0, 0.5, 0.5]
    assert buffer.read().intervened.tolist() == [True, False, False]


@pytest.mark.parametrize("human", [1.0, np.array(1.0)])
def test_none_is_no_action_in_a_vector_either(human):
    infos = [{KEY: human}, {KEY: None}]
    env = gym.vector.SyncVectorEnv([lambda: Scripted(*infos), lambda: Scripted(*infos[::-1])])
    env = record(env, buffer := Buffer(9), action_key=KEY)
    env.reset(), env.step([0.5, 0.5]), env.step([0.5, 0.5])
    assert buffer.read().action.tolist() == [1, 0.5, 0.5, 1]
    assert buffer.read().intervened.tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("action", "taken", "message"),
    [
        (POLICY, [1.0, 2.0], r"like the action, must have shape \(1,\)"),
        (POLICY, "left", "must hold numbers"),
        ({"arm": POLICY}, {"leg": POLICY}, "nested like the action"),
        ((1, 2), 3, "nested like the action"),
    ],
)
def test_an_intervention_that_is_no_action_is_refused(action, taken, message):
    env = record(Scripted({KEY: taken}), buffer := Buffer(9), action_key=KEY)
    env.reset()
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert len(buffer) == 0


def test_the_name_clashes_only_with_the_option():
    env = record(Scripted({"intervened": 7}), buffer := Buffer(9), info_keys=["intervened"])
    env.reset(), env.step(0)
    assert buffer.read().intervened == 7
    with pytest.raises(InputError, match="take it out of info_keys"):
        record(Scripted(), Buffer(9), info_keys=["intervened"], action_key=KEY)
    (plain := Buffer(9)).add(0.0, 0, 0.0, 1.0, True, False)
    with pytest.raises(InputError, match="which the buffer's steps lack"):
        record(Scripted(), plain, action_key=KEY)
    with pytest.raises(InputError, match="action_key must be a str"):
        record(Scripted(), Buffer(9), action_key=[KEY])
