"""replaybank, through its public API."""

import time
from typing import Any

import replaybank as rb
from benchmarks import atari, goals
from benchmarks.steps import (
    BATCH,
    ERRORS,
    GAMMA,
    HELD,
    LAMBDA,
    SEQUENCE,
    SEQUENCES,
    SPACES,
    Steps,
    jitted_sum,
    make_values,
)
from benchmarks.timing import Adds, Draws

NAME = "replaybank"


def filled(steps: Steps, capacity: int = HELD, shared: bool = False) -> rb.Buffer:
    buffer = rb.Buffer(capacity, like=SPACES, shared=shared)
    if steps.streams == 1:
        buffer.extend(*steps.flat())
    else:
        for step in steps.by_time():
            buffer.add_vector(*step)
    return buffer


def adds(buffer: rb.Buffer, steps: Steps) -> Adds:
    if steps.streams > 1:
        return Adds(buffer.add_vector, map(tuple, steps.feed()))
    return Adds(buffer.add, _singles(steps))


def _singles(steps: Steps) -> list[tuple[Any, ...]]:
    return [
        (s.obs[0], s.action[0], float(s.reward[0]), s.next_obs[0], False, bool(s.truncated[0]))
        for s in steps.feed()
    ]


def add(steps: Steps) -> Adds:
    return adds(filled(steps), steps)


class _NamedAdds(Adds):
    def timer(self, calls: int) -> float:
        add, feed, start = self.function, self.take(calls), time.perf_counter()
        for obs, action, reward, next_obs, ended, cut in feed:
            add(obs, action, reward, next_obs, ended, cut, stream="actor", log_prob=-0.5)
        return time.perf_counter() - start


def add_named(steps: Steps) -> Adds:
    """Adds with `stream=` and an extra field, called as a program would write them."""
    buffer = rb.Buffer(HELD, like=SPACES)
    buffer.extend(*steps.flat(), stream="actor", log_prob=steps.flat().reward)
    return _NamedAdds(buffer.add, _singles(steps))


def sampled(source: rb.Sampler | rb.Mix, feed: Adds, size: int = BATCH) -> list[Draws]:
    return [
        Draws(lambda: source.sample(size), feed),
        Draws(lambda: source.sample(size).to_torch(), feed, "to_torch"),
    ]


def uniform(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return sampled(rb.Sampler(buffer), adds(buffer, steps))


def three_step(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return sampled(rb.Sampler(buffer, view=rb.Transition(3, GAMMA)), adds(buffer, steps))


def prioritized(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    sampler = rb.Sampler(buffer, rb.Prioritized())

    def draw() -> None:
        sampler.update_priorities(sampler.sample(BATCH).id, ERRORS)

    return [Draws(draw, adds(buffer, steps))]


def mixed(steps: Steps, demos: Steps) -> list[Draws]:
    online = filled(steps)
    sources = {"demo": filled(demos, demos.reward.size), "online": online}
    mix = rb.Mix({name: rb.Sampler(buffer) for name, buffer in sources.items()})
    return sampled(mix, adds(online, steps))


def sequences(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    sampler = rb.Sampler(buffer, view=rb.Sequence(SEQUENCE), fields=Steps._fields)
    feed, read = adds(buffer, steps), jitted_sum()
    return [
        Draws(lambda: sampler.sample(SEQUENCES), feed),
        Draws(lambda: read(sampler.sample(SEQUENCES)).block_until_ready(), feed, "jit"),
    ]


def hindsight(steps: Steps) -> list[Draws]:
    buffer = rb.Buffer(HELD, like=goals.SPACES)
    for step in goals.goal_steps(steps.streams):
        buffer.add_vector(*step)
    feed = Adds(buffer.add_vector, goals.goal_steps(steps.streams, 1000))
    return sampled(rb.Sampler(buffer, hindsight=rb.Hindsight(goals.compute_reward)), feed)


def advantages(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    values = tuple(array.ravel()[-HELD:] for array in make_values(steps))
    return [Draws(lambda: rb.advantages(buffer, values, GAMMA, LAMBDA), lambda: None)]


def pixels(game: str, held: int = atari.HELD, compress: bool = False) -> list[Draws]:
    buffer = rb.Buffer(held, like=atari.SPACES, frame_stack=4, compress=compress)
    for episode in atari.episodes(game, held):
        buffer.extend(*episode)
    return sampled(rb.Sampler(buffer), Adds(buffer.add, atari.one_episode(game)), atari.BATCH)
