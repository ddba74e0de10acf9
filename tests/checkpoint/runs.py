"""A small training run that uses every kind of state, and helpers for looking at folders."""

import numpy as np
from helpers import reached, sparse_reward

from replaybank import Buffer, Hindsight, Mix, Prioritized, Sampler, Transition
from replaybank._nested import named_leaves


def observation(at):
    frames = np.repeat(np.arange(at, at + 3).astype(np.uint8), 300).reshape(3, 300)
    return {"achieved_goal": np.int32([at]), "desired_goal": np.int32([-1]), "frames": frames}


class Run:
    """What is added at each step depends on that step's number alone."""

    def __init__(self, seed=0):
        self.demos = Buffer(30, frame_stack={"frames": 3}, compress=True)
        self.online = Buffer(50, frame_stack={"frames": 3})
        view = Transition(3, 0.9, one_step=True)
        hindsight = Hindsight(sparse_reward, terminated=reached)
        fields = ["obs", "action", "reward", "next_obs", "terminated", "cost", "t", "episode"]
        samplers = {
            name: Sampler(buffer, Prioritized(), view, hindsight=hindsight, fields=fields)
            for name, buffer in (("demo", self.demos), ("online", self.online))
        }
        self.mix = Mix(samplers, {"demo": 0.3, "online": 0.7}, seed=seed)

    def advance(self, step):
        # The slow stream's steps are all evicted before its next comes.
        for buffer, stream, period in (
            (self.demos, 0, 9),
            (self.online, 0, 1),
            (self.online, "b", 2),
            (self.online, "slow", 70),
        ):
            if step % period == 0:
                t = step // period
                next_obs = None if t % 26 == 25 else observation(t + 1 + t // 13 * 5)
                flags = (t % 39 == 12, t % 13 == 12)
                buffer.add(
                    observation(t + t // 13 * 5), t, -1, next_obs, *flags, stream=stream, cost=0.0
                )
        batch = self.mix.sample(7)
        self.mix.update_priorities(batch.id, batch.weight + batch.action % 5)
        self.mix.update(batch.id[:2], cost=batch.cost[:2] + 1)
        return batch

    def snapshot(self):
        """All that was saved, as far as it can be seen without drawing."""
        found = {"shares": np.array([*self.mix.shares.values(), *self.mix._mixer.shares.owed])}
        self.online.add(
            observation(2), 2, -1, observation(3), False, False, stream="slow", cost=0.0
        )
        for name, sampler in self.mix.samplers.items():
            buffer = sampler.buffer
            steps = {
                **buffer.read(buffer.ids[:-1]),
                **buffer.read(fields=["t", "episode", "stream"]),
            }
            steps["stream"] = steps["stream"].astype(str)
            found.update(named_leaves(steps, name))
            found[f"{name} mass"] = np.float32(sampler._source.poll())
            found[f"{name} generator"] = np.array(sampler._source.state().generator, np.uint64)
        return found


def vector_buffer(steps, buffer=None):
    buffer = Buffer(steps) if buffer is None else buffer
    rng = np.random.default_rng(buffer._ring.next_id)
    obs, last = rng.random((steps + 1, 17), np.float32), np.arange(steps) == steps - 1
    buffer.extend(obs[:-1], obs[:-1, :6], obs[:-1, 0], obs[1:], last, last)
    return buffer


def files_of(folder):
    """Each part's size and time of change."""
    return {
        path.name: (path.stat().st_size, path.stat().st_mtime_ns)
        for path in (folder / "parts").iterdir()
    }
