"""replaybank, through its public API."""

from collections.abc import Callable
from typing import Any

import replaybank as rb
from benchmarks.steps import BATCH, ERRORS, GAMMA, HELD, SPACES, Steps
from benchmarks.timing import Adds, Draws

NAME = "replaybank"


def filled(steps: Steps, capacity: int = HELD) -> rb.Buffer:
    buffer = rb.Buffer(capacity, like=SPACES)
    if steps.streams == 1:
        buffer.extend(*steps.flat())
    else:
        for step in steps.by_time():
            buffer.add_vector(*step)
    return buffer


def adds(buffer: rb.Buffer, steps: Steps) -> Adds:
    if steps.streams > 1:
        return Adds(buffer.add_vector, map(tuple, steps.feed()))
    singles = (
        (s.obs[0], s.action[0], float(s.reward[0]), s.next_obs[0], False, bool(s.truncated[0]))
        for s in steps.feed()
    )
    return Adds(buffer.add, singles)


def add(steps: Steps) -> Adds:
    return adds(filled(steps), steps)


def both(draw: Callable[[], Any], draw_tensors: Callable[[], Any], feed: Adds) -> list[Draws]:
    return [Draws(draw, feed), Draws(draw_tensors, feed, tensors=True)]


def sampled(source: rb.Sampler | rb.Mix, feed: Adds, size: int = BATCH) -> list[Draws]:
    return both(lambda: source.sample(size), lambda: source.sample(size).to_torch(), feed)


def uniform(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return sampled(rb.Sampler(buffer), adds(buffer, steps))


def three_step(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    return sampled(rb.Sampler(buffer, view=rb.Transition(3, GAMMA)), adds(buffer, steps))


def prioritized(steps: Steps) -> list[Draws]:
    buffer = filled(steps)
    sampler = rb.Sampler(buffer, rb.Prioritized())
    return both(
        lambda: sampler.update_priorities(sampler.sample(BATCH).id, ERRORS),
        lambda: sampler.update_priorities(sampler.sample(BATCH).to_torch().id, ERRORS),
        adds(buffer, steps),
    )


def mixed(steps: Steps, demos: Steps) -> list[Draws]:
    online = filled(steps)
    sources = {"demo": filled(demos, demos.reward.size), "online": online}
    mix = rb.Mix({name: rb.Sampler(buffer) for name, buffer in sources.items()})
    return sampled(mix, adds(online, steps))
