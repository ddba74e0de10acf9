"""What the PyTorch and Stable-Baselines3 examples share: options, data, evaluation and output."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import replaybank as rb

Policy = Callable[[Any], Any]
Curves = dict[str, dict[int, float]]
POINTS = 5


def parse_options(description: str, steps: int, takes_demos: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if takes_demos:
        parser.add_argument("--demos", type=Path, help="by default, scripted ones are recorded")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=steps, help="how long to train")
    parser.add_argument("--curves", type=Path, help="a JSON file for the learning curves")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    return options


def balance_pole(obs: np.ndarray) -> int:
    return int(obs @ [0.1, 0.3, 3.0, 1.0] > 0)


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pumps energy in until the pendulum nears the top, and then holds it there."""
    angle, speed = np.arctan2(obs[1], obs[0]), obs[2]
    shortfall = 15 * (1 - obs[0]) - speed**2 / 2
    torque = -10 * angle - 2 * speed if obs[0] > 0.85 else shortfall * np.copysign(1, speed)
    return np.float32([np.clip(torque, -2, 2)])


def demonstrations(env_id: str, path: Path | None) -> rb.Buffer:
    """The file's episodes, or 50 scripted ones."""
    env = gym.make(env_id)
    if path is not None:
        return rb.load(path, like=env, fields=[])
    buffer = rb.Buffer(50 * env.spec.max_episode_steps, like=env)
    script = {"CartPole-v1": balance_pole, "Pendulum-v1": swing_up}[env_id]
    mean_return = evaluate(rb.record(env, buffer), script, 50, 0)
    print(f"Recorded scripted episodes, mean return {mean_return:.0f}")
    return buffer


def evaluate(env: gym.Env, policy: Policy, episodes: int = 20, first_seed: int = 10_000) -> float:
    total = 0.0
    for episode in range(episodes):
        (obs, _), ended = env.reset(seed=first_seed + episode), False
        while not ended:
            with torch.no_grad():
                obs, reward, terminated, truncated, _ = env.step(policy(obs))
            total, ended = total + float(reward), terminated or truncated
    return total / episodes


def learn_with_curve(model: Any, steps: int, score: Callable[[Policy], float]) -> dict[int, float]:
    """Train a Stable-Baselines3 model, scoring it along the way."""
    curve = {}

    def watch(*_: Any) -> bool:
        if model.num_timesteps % (steps // POINTS) == 0:
            curve[model.num_timesteps] = score(
                lambda obs: model.predict(obs, deterministic=True)[0]
            )
        return True

    model.learn(steps, callback=watch)
    return curve


def network(inputs: int, outputs: int, width: int = 64) -> torch.nn.Module:
    layer = torch.nn.Linear
    return torch.nn.Sequential(
        layer(inputs, width),
        torch.nn.ELU(),
        layer(width, width),
        torch.nn.ELU(),
        layer(width, outputs),
    )


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def report(curves: Curves, options: argparse.Namespace) -> None:
    for label, curve in curves.items():
        print(f"{label}: {curve[max(curve)]:.2f}")
    if options.curves:
        options.curves.write_text(json.dumps(curves))
