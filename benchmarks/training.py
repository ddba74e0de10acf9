"""Whole training runs with Stable-Baselines3, on its buffers and on ours, in fresh processes."""

import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.memory import in_fresh_process

REPEATS = 3


def _model(task: str, ours: bool) -> tuple[Any, int]:
    import ale_py
    import gymnasium as gym
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.envs import BitFlippingEnv
    from stable_baselines3.common.vec_env import VecFrameStack

    from replaybank.integrations.sb3 import HerReplayBuffer, ReplayBuffer

    options: dict[str, Any] = {"seed": 0, "replay_buffer_class": ReplayBuffer if ours else None}
    if task == "DQN on CartPole":
        return sb3.DQN("MlpPolicy", "CartPole-v1", batch_size=256, train_freq=1, **options), 2000
    if task == "DQN on Pong":
        gym.register_envs(ale_py)
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)
        options["replay_buffer_kwargs"] = {"frame_stack": 4} if ours else {}
        return sb3.DQN("CnnPolicy", env, buffer_size=100_000, learning_starts=7800, **options), 8000
    options["replay_buffer_class"] = HerReplayBuffer if ours else sb3.HerReplayBuffer
    return sb3.SAC("MultiInputPolicy", BitFlippingEnv(10, continuous=True), **options), 400


def _peak_megabytes() -> float:
    """From Linux's own record, since getrusage would include the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _run(task: str, ours: bool) -> tuple[float, float]:
    model, steps = _model(task, ours)
    start = time.perf_counter()
    model.learn(steps)
    return time.perf_counter() - start, _peak_megabytes()


def whole_training() -> bool:
    report.heading(f"Whole training, median of {REPEATS} runs")
    for task in ("DQN on CartPole", "DQN on Pong", "hindsight SAC on bit flipping"):
        pairs = [
            [in_fresh_process(_run, task, ours) for ours in (True, False)] for _ in range(REPEATS)
        ]
        for name, runs in zip(("replaybank", "SB3's own"), zip(*pairs, strict=True), strict=True):
            seconds, megabytes = zip(*runs, strict=True)
            print(
                f"  {task}, {name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to "
                f"{max(seconds):.1f}), peak {statistics.median(megabytes):,.0f} MB",
                flush=True,
            )
    return True  # there is no target, only the comparison


WORKLOADS = {"training": whole_training}
