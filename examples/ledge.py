"""A small PettingZoo task in which agents die at different times."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Ledge(ParallelEnv):
    """Six agents slide on an icy ledge from -1 to 1, pushed by gusts and away from each other.

    Each earns 1 a step until it falls off, for at most 100 steps. It sees its position and speed,
    and the push from the others, and can lean left or right.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "ledge"}
    possible_agents = tuple(f"agent_{number}" for number in range(6))

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (3,))

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.position, self.speed = self.rng.uniform(-0.6, 0.6, 6), np.zeros(6)
        return self.observations(), {agent: {} for agent in self.agents}

    def crowding(self) -> np.ndarray:
        gaps = self.position[:, None] - self.position
        return (np.sign(gaps) * (abs(gaps) < 0.2)).sum(axis=1)

    def observations(self) -> dict[str, np.ndarray]:
        rows = np.stack([self.position, 10 * self.speed, self.crowding() / 3], 1, dtype=np.float32)
        return dict(zip(self.agents, rows, strict=True))

    def step(self, actions: dict[str, int]) -> tuple[dict, ...]:
        leans = np.array([2 * actions[agent] - 1 for agent in self.agents])
        self.speed += 0.02 * leans + 0.003 * self.crowding() + self.rng.normal(0, 0.01, len(leans))
        self.position, self.time = self.position + self.speed, self.time + 1
        fell, late = abs(self.position) > 1, np.full(len(leans), self.time == 100)
        columns = (1.0 - fell, fell, late, [{}] * len(leans))
        result = (self.observations(), *(dict(zip(self.agents, c, strict=True)) for c in columns))
        stays = ~(fell | late)
        self.agents = [agent for agent, stay in zip(self.agents, stays, strict=True) if stay]
        self.position, self.speed = self.position[stays], self.speed[stays]
        return result
