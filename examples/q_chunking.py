"""Q-chunking, from scripted demonstrations to online steps, in a maze with one reward.

A flow model proposes chunks of actions like those in the data, and a critic of whole chunks picks
the best (Li, Zhou and Levine, 2025). The demonstrations are short, straight and aimless, so
none goes from the start to the goal.
"""

import copy
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import descend, network, parse_options, report

import replaybank as rb

CHUNK, GAMMA, CANDIDATES, FLOW_STEPS, BATCH = 5, 0.95, 12, 4, 64
STEPS = 3600  # updates; after the first third, each follows a step in the maze
START, GOAL = np.float32([[-3, -3], [-3, 3]])


def is_wall(position: np.ndarray) -> bool:
    return position[0] < 0 and abs(position[1]) < 1.5


class Maze(gym.Env):
    """A point has 60 steps to go round a wall. Reaching the goal earns 1, and all else 0."""

    observation_space, action_space = gym.spaces.Box(-4, 4, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        start = options["start"] if options else START + self.np_random.uniform(-0.5, 0.5, 2)
        self.position, self.time = np.float32(start), 0
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        moved = np.float32(np.clip(self.position + 0.5 * action, -4, 4))
        if not is_wall(moved):
            self.position = moved
        self.time += 1
        won = bool(np.linalg.norm(self.position - GOAL) < 1)
        return self.position, float(won), won, self.time == 60, {}


def scripted_demonstrations(rng: np.random.Generator) -> rb.Buffer:
    """Clumsy walks of 10 steps at most, from anywhere, in one of the four directions."""
    buffer = rb.Buffer(5000, like=Maze())
    env = rb.record(Maze(), buffer)
    for _ in range(500):
        if is_wall(start := rng.uniform(-4, 4, 2)):
            continue
        env.reset(options={"start": start})
        heading = rng.choice([[1, 0], [-1, 0], [0, 1], [0, -1]])
        for _ in range(10):
            action = 0.9 * heading + rng.normal(0, 0.2, 2)
            _, _, won, _, _ = env.step(np.float32(action.clip(-1, 1)))
            if won:
                break
    buffer.cut()
    return buffer


class Agent:
    def __init__(self) -> None:
        self.flow, self.critic = network(3 + 2 * CHUNK, 2 * CHUNK), network(2 + 2 * CHUNK, 1)
        self.target = copy.deepcopy(self.critic)
        weights = [*self.flow.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(weights, 3e-3, fused=True)

    @torch.no_grad()
    def best_chunks(self, obs: torch.Tensor) -> torch.Tensor:
        """For each observation, the critic's favourite among the flow's candidates."""
        obs = obs[:, None].expand(-1, CANDIDATES, -1)
        chunks = torch.randn(len(obs), CANDIDATES, 2 * CHUNK)
        for step in range(FLOW_STEPS):
            time = torch.full_like(obs[..., :1], step / FLOW_STEPS)
            chunks += self.flow(torch.cat([obs, chunks, time], -1)) / FLOW_STEPS
        chunks = chunks.clamp(-1, 1)
        best = self.critic(torch.cat([obs, chunks], -1))[..., 0].argmax(1)
        return chunks[torch.arange(len(obs)), best]

    def plan(self, obs: np.ndarray) -> deque[np.ndarray]:
        return deque(self.best_chunks(torch.tensor(obs)[None]).reshape(CHUNK, 2).numpy())

    def learn(self, batch: rb.Batch) -> None:
        chunks = batch.action.flatten(1)
        with torch.no_grad():
            following = torch.cat([batch.next_obs, self.best_chunks(batch.next_obs)], 1)
            target = batch.reward + batch.discount * self.target(following)[:, 0]
        # The padding of a chunk that a timeout cut short is no set of actions to value.
        counts = batch.chunk_mask[:, -1] | batch.terminated
        errors = self.critic(torch.cat([batch.obs, chunks], 1))[:, 0] - target

        noise, time = torch.randn_like(chunks), torch.rand(len(chunks), 1)
        velocity = self.flow(torch.cat([batch.obs, noise.lerp(chunks, time), time], 1))
        misses = (velocity - (chunks - noise)).reshape(batch.action.shape).square().mean(2)
        descend(self.optimizer, (errors**2 * counts).mean() + (misses * batch.chunk_mask).mean())
        for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.05)


def success_rate(agent: Agent, episodes: int = 50) -> float:
    env, wins = Maze(), 0
    for episode in range(episodes):
        (obs, _), plan, won, late = env.reset(seed=10_000 + episode), deque(), False, False
        while not (won or late):
            plan = plan or agent.plan(obs)
            obs, _, won, late, _ = env.step(plan.popleft())
        wins += won
    return wins / episodes


def main() -> None:
    options = parse_options(__doc__, steps=STEPS, takes_demos=False)
    demos = scripted_demonstrations(np.random.default_rng(options.seed))
    online = rb.Buffer(options.steps, like=Maze())
    view = rb.Transition(n_step=CHUNK, gamma=GAMMA, chunk=True)
    samplers = {"demo": rb.Sampler(demos, view=view), "online": rb.Sampler(online, view=view)}
    mix = rb.Mix(samplers, seed=options.seed)  # all demonstrations while `online` is empty

    agent, offline = Agent(), options.steps // 3
    curve = {0: success_rate(agent)}
    for _ in range(offline):
        agent.learn(mix.sample(BATCH).to_torch())
    curve[offline] = success_rate(agent)

    env = rb.record(Maze(), online)
    (obs, _), plan = env.reset(seed=options.seed), deque()
    for _ in range(offline, options.steps):
        plan = plan or agent.plan(obs)
        obs, _, won, late, _ = env.step(plan.popleft())
        if won or late:
            (obs, _), plan = env.reset(), deque()
        agent.learn(mix.sample(BATCH).to_torch())
    curve[options.steps] = success_rate(agent)

    print(f"Untrained: {curve[0]:.2f}\nAfter the demonstrations alone: {curve[offline]:.2f}")
    report({"Q-chunking": curve}, options)
    if options.steps >= STEPS:
        assert curve[options.steps] >= curve[0] + 0.7, "it has not learned to reach the goal"


if __name__ == "__main__":
    main()
