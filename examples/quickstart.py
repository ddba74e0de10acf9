"""Trains DQfD with and without demonstrations, using only NumPy, and plots both learning curves.

    python examples/quickstart.py                      # records scripted MountainCar play first
    python examples/quickstart.py --env CartPole-v1 --demos expert_cartpole.npz

The learner is linear in random Fourier features, which suits small environments with vector
observations and discrete actions.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import replaybank as rb

try:
    import gymnasium as gym
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"The quick start needs {missing.name}: pip install gymnasium h5py matplotlib")

GAMMA, N_STEP, BATCH_SIZE = 0.99, 10, 64
FEATURES, BANDWIDTH, LEARNING_RATE = 256, 0.7, 0.01
MARGIN, MARGIN_WEIGHT = 0.8, 20.0
TARGET_PERIOD, EXPLORATION = 100, 0.05
CURVE_POINTS, EPISODES = 10, 20


class Learner:
    """Q(s, a) = features(s) @ weights[:, a], trained by Adam on DQfD's three losses."""

    def __init__(self, observations: np.ndarray, actions: int, rng: np.random.Generator) -> None:
        scale = observations.std(axis=0) + 1e-6
        self.centre = observations.mean(axis=0)
        self.directions = BANDWIDTH * rng.standard_normal((len(scale), FEATURES)) / scale[:, None]
        self.phases = rng.uniform(0, 2 * np.pi, FEATURES)
        self.weights = np.zeros((FEATURES + 1, actions))
        self.target, self.momentum, self.spread = (self.weights.copy() for _ in range(3))
        self.updates = 0

    def features(self, obs: np.ndarray) -> np.ndarray:
        angles = ((obs - self.centre) @ self.directions + self.phases).astype(np.float32)
        return np.concatenate([np.cos(angles) / 4, np.ones((len(obs), 1))], axis=1)

    def act(self, obs: np.ndarray) -> int:
        return int(np.argmax(self.features(obs[None]) @ self.weights))

    def td_target(self, rows: rb.Batch) -> np.ndarray:
        """Double Q-learning. `discount` is already gamma ** k, or 0 after a termination."""
        features = self.features(rows.next_obs)
        best = np.argmax(features @ self.weights, axis=1)
        return rows.reward + rows.discount * (features @ self.target)[np.arange(rows.size), best]

    def update(self, batch: rb.Batch, is_demo: np.ndarray) -> np.ndarray:
        """Take one step of gradient descent, and return the 1-step errors."""
        features = self.features(batch.obs)
        q = features @ self.weights
        taken = np.eye(q.shape[1])[batch.action]
        q_taken = (q * taken).sum(axis=1)
        one_step_error = q_taken - self.td_target(batch.one_step)
        n_step_error = q_taken - self.td_target(batch)
        slope = taken * (one_step_error.clip(-1, 1) + n_step_error.clip(-1, 1))[:, None]
        # The margin loss holds the demonstrated action's value above every other's.
        rival = np.eye(q.shape[1])[np.argmax(q + MARGIN * (1 - taken), axis=1)]
        slope += MARGIN_WEIGHT * is_demo[:, None] * (rival - taken)
        self.descend(features.T @ (slope * batch.weight[:, None]) / batch.size)
        return one_step_error

    def descend(self, gradient: np.ndarray) -> None:
        self.updates += 1
        self.momentum += 0.1 * (gradient - self.momentum)
        self.spread += max(0.001, 1 / self.updates) * (gradient**2 - self.spread)
        self.weights -= LEARNING_RATE * self.momentum / (np.sqrt(self.spread) + 1e-8)
        if self.updates % TARGET_PERIOD == 0:
            self.target = self.weights.copy()


def train(options: argparse.Namespace, demos: rb.Buffer, label: str) -> dict[int, float]:
    """The mean return by number of environment steps. `demos` may be empty."""
    env, rng = gym.make(options.env), np.random.default_rng(options.seed)
    online = rb.Buffer(100_000, like=env)
    replay = rb.dqfd(demos, online, gamma=GAMMA, n_step=N_STEP, seed=options.seed)
    seen = demos.read().obs if len(demos) else random_observations(env, options.seed)
    learner = Learner(seen, int(env.action_space.n), rng)

    def learn() -> None:
        batch = replay.sample(BATCH_SIZE)
        errors = learner.update(batch, is_demo=batch.source == replay.names.index("demo"))
        replay.update_priorities(batch.id, errors)

    if len(demos):
        for _ in tqdm(range(options.pretrain), f"{label}, pre-training", leave=False):
            learn()
    curve = {}
    obs, _ = env.reset(seed=options.seed)
    for step in (progress := tqdm(range(options.steps), label, unit="step")):
        if step % max(1, options.steps // CURVE_POINTS) == 0:
            curve[step] = evaluate(options.env, learner)
            progress.set_postfix_str(f"return {curve[step]:.0f}")
        explores = rng.random() < EXPLORATION
        action = int(rng.integers(env.action_space.n)) if explores else learner.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        online.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        learn()
    return {**curve, options.steps: evaluate(options.env, learner)}


def evaluate(env_id: str, learner: Learner) -> float:
    env, total = gym.make(env_id), 0.0
    for episode in range(EPISODES):
        (obs, _), ended = env.reset(seed=10_000 + episode), False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(learner.act(obs))
            total, ended = total + float(reward), terminated or truncated
    return total / EPISODES


def random_observations(env: gym.Env, seed: int) -> np.ndarray:
    """For the scale of the features, when there are no demonstrations to take it from."""
    env.action_space.seed(seed)
    seen = [env.reset(seed=seed)[0]]
    while len(seen) < 2000:
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if terminated or truncated else obs)
    return np.array(seen)


def record_scripted_mountain_car(path: Path, episodes: int = 30) -> None:
    """The script pushes the way the car is moving, and turns a little before the car would."""
    env = gym.make("MountainCar-v0")
    buffer = rb.Buffer(200 * episodes, like=env)
    for episode in range(episodes):
        (obs, _), ended = env.reset(seed=episode), False
        while not ended:
            position, velocity = obs
            action = 2 if velocity > 0.01 * (position + 0.48) else 0
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs, ended = next_obs, terminated or truncated
    steps = buffer.read(fields=["obs", "action", "reward", "next_obs", "terminated", "truncated"])
    np.savez(path, **{name: values for name, values in steps.items() if name != "id"})
    print(f"Recorded {episodes} scripted episodes to {path}")


def plot(curves: dict[str, dict[int, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=label)
    axes.set(title=title, xlabel="environment steps", ylabel="mean evaluation return")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--env", default="MountainCar-v0", help="a Gymnasium id")
    parser.add_argument("--demos", type=Path, help="a file that replaybank.load reads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pretrain", type=int, default=4000, help="updates before the first step")
    parser.add_argument("--steps", type=int, default=3000, help="environment steps for each agent")
    parser.add_argument("--out", type=Path, default=Path("quickstart-output"), help="a folder")
    options = parser.parse_args()
    if options.demos is None and options.env != "MountainCar-v0":
        parser.error(f"only MountainCar-v0 has a script; pass --demos for {options.env}")
    if min(options.seed, options.pretrain, options.steps) < 0:
        parser.error("--seed, --pretrain and --steps cannot be negative")
    return options


def main() -> None:
    options = parse_options()
    env = gym.make(options.env)
    if (
        not isinstance(env.action_space, gym.spaces.Discrete)
        or len(env.observation_space.shape or ()) != 1
    ):
        sys.exit(
            f"This learner needs vector observations and discrete actions; {options.env} differs"
        )
    options.out.mkdir(parents=True, exist_ok=True)
    if options.demos is None:
        options.demos = options.out / "scripted_mountain_car.npz"
        record_scripted_mountain_car(options.demos)
    demos = rb.load(options.demos, like=env, fields=[])
    print(f"Loaded {len(demos.episodes)} episodes, {len(demos):,} steps, from {options.demos}")

    runs = {"with demonstrations": demos, "without demonstrations": rb.Buffer(1, like=env)}
    curves = {label: train(options, buffer, label) for label, buffer in runs.items()}
    for label, curve in curves.items():
        print(f"Mean return {label}: {curve[options.steps]:.1f}")
    plot(curves, f"DQfD on {options.env}", options.out / "curves.png")
    print(f"Saved the learning curves to {options.out / 'curves.png'}")


if __name__ == "__main__":
    try:
        main()
    except (rb.ReplayError, gym.error.Error, OSError) as error:
        sys.exit(f"error: {error}")
