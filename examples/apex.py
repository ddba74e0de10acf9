"""Ape-X with demonstrations on CartPole: several actors play while one learner trains.

The actors and the learner are the same whether the replay is one buffer shared between processes
or is sharded over Ray. Only the two `replay_` functions differ.
"""

import argparse
import contextlib
import copy
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import common
import gymnasium as gym
import local_ray
import numpy as np
import torch

import replaybank as rb

ENV, CAPACITY, BATCH, GAMMA, MARGIN = "CartPole-v1", 100_000, 128, 0.99, 0.8
EPSILONS = (0.4, 0.1)  # one for each actor
VIEW = rb.Transition(n_step=5, gamma=GAMMA)
FIELDS = ["obs", "action", "reward", "next_obs"]  # the demonstrations have no error
SELECT = rb.Prioritized(epsilon=0.01, initial="error")


@contextlib.contextmanager
def replay_on_processes(jobs: list[tuple[Any, ...]], seed: int) -> Iterator[Any]:
    limit = rb.RateLimit(samples_per_step=16, min_size=BATCH, timeout=120)
    buffer = rb.Buffer(CAPACITY, like=gym.make(ENV), shared=True, rate_limit=limit)
    process = multiprocessing.get_context("spawn").Process
    actors = [process(target=act, args=(buffer, *job)) for job in jobs]
    for actor in actors:
        actor.start()
    try:
        yield rb.Sampler(buffer, SELECT, VIEW, fields=FIELDS, seed=seed)
    finally:
        buffer.shutdown()
        for actor in actors:
            actor.join()


@contextlib.contextmanager
def replay_on_ray(jobs: list[tuple[Any, ...]], seed: int) -> Iterator[Any]:
    import ray

    from replaybank.integrations.ray import ShardedReplay

    with local_ray.cluster(cpus=len(jobs)):  # on a real cluster, ray.init("auto")
        options = {"like": gym.make(ENV), "fields": FIELDS, "prefetch": 2, "seed": seed}
        with ShardedReplay(CAPACITY, SELECT, VIEW, shards=2, **options) as replay:
            actors = [ray.remote(act).remote(replay.writer(), *job) for job in jobs]
            yield replay
        ray.get(actors)


def act(replay: Any, weights: Path, epsilon: float, seed: int) -> None:
    """Plays with the learner's latest weights, giving each step its own error as a priority."""
    torch.set_num_threads(1)
    env, q, random = gym.make(ENV), common.network(4, 2), np.random.default_rng(seed)
    env.reset(seed=seed)
    with torch.no_grad(), contextlib.suppress(rb.ShutdownError):
        while True:
            q.load_state_dict(torch.load(weights))
            obs, ended = env.reset()[0], False
            values = q(torch.from_numpy(obs)).numpy()
            while not ended:
                action = random.integers(2) if random.random() < epsilon else values.argmax()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                next_values = q(torch.from_numpy(next_obs)).numpy()
                error = reward + GAMMA * (not terminated) * next_values.max() - values[action]
                replay.add(obs, action, reward, next_obs, terminated, truncated, error=error)
                obs, values, ended = next_obs, next_values, terminated or truncated


def learn(q: torch.nn.Module, mix: rb.Mix, weights: Path, updates: int) -> dict[int, float]:
    """Double Q-learning, with a margin that favours the demonstrated actions."""
    target, optimizer, curve = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3), {}
    for update in range(1, updates + 1):
        batch = mix.sample(BATCH).to_torch()
        values, action = q(batch.obs), batch.action[:, None]
        taken = values.gather(1, action)[:, 0]
        with torch.no_grad():
            later = target(batch.next_obs).gather(1, q(batch.next_obs).argmax(1, True))[:, 0]
        error = batch.reward + batch.discount * later - taken
        rival = (values + MARGIN * (torch.arange(2) != action)).max(1).values
        loss = torch.nn.functional.huber_loss(error, torch.zeros(BATCH), reduction="none")
        loss = batch.weight * loss + 10 * (batch.source == 0) * (rival - taken)
        common.descend(optimizer, loss.mean())
        mix.update_priorities(batch.id, error)
        if update % 100 == 0:
            target.load_state_dict(q.state_dict())
            publish(q, weights)
        if update % (updates // common.POINTS) == 0:
            curve[update] = common.evaluate(
                gym.make(ENV), lambda obs: int(q(torch.from_numpy(obs)).argmax())
            )
    return curve


def publish(q: torch.nn.Module, weights: Path) -> None:
    torch.save(q.state_dict(), weights.with_suffix(".new"))
    weights.with_suffix(".new").replace(weights)


def main() -> None:
    replays = {"processes": replay_on_processes, "ray": replay_on_ray}
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--replay", choices=replays, default="processes")
    chosen, sys.argv[1:] = parser.parse_known_args()
    if chosen.replay == "ray":
        local_ray.isolate()
    options = common.parse_options(f"{__doc__} Choose with --replay processes|ray.", steps=2000)
    expert = common.demonstrations(ENV, options.demos)
    demos = rb.Sampler(expert, rb.Prioritized(), VIEW, fields=FIELDS)
    q = common.network(4, 2)
    with tempfile.TemporaryDirectory() as folder:
        publish(q, weights := Path(folder, "weights.pt"))
        jobs = [(weights, own, 100 * options.seed + n) for n, own in enumerate(EPSILONS)]
        with replays[chosen.replay](jobs, options.seed) as online:
            while not online.can_sample():
                time.sleep(0.05)
            mix = rb.Mix(
                {"demo": demos, "online": online}, {"demo": 1, "online": 3}, seed=options.seed
            )
            curve = learn(q, mix, weights, options.steps)
    common.report({f"Ape-X on {chosen.replay}": curve}, options)


if __name__ == "__main__":
    main()
