"""The replay of well-known methods."""

from collections.abc import Iterable
from typing import Literal

from replaybank._arguments import real_number
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._sampling.selectors import Prioritized
from replaybank._sampling.transforms import Transform
from replaybank._sampling.views import Transition, View
from replaybank._store.buffer import Buffer
from replaybank._store.reading import field_names


def sqil(
    demos: Buffer,
    online: Buffer,
    *,
    demo_share: float = 0.5,
    view: View | None = None,
    transform: Transform | None = None,
    fields: Iterable[str] | None = None,
    seed: int | None = None,
) -> Mix:
    """SQIL's replay: a fixed share of demonstrations rewarded 1, and online steps rewarded 0.

    The sources are named "demo" and "online". Until `online` has a step, all rows are "demo".
    `view`, `transform` and `fields` are as for Sampler, and serve both.
    """
    share = real_number("demo_share", demo_share, 0, 1)
    names = field_names(fields)
    samplers = {
        name: Sampler(buffer, view=view, reward=reward, transform=transform, fields=names)
        for name, buffer, reward in (("demo", demos, 1.0), ("online", online, 0.0))
    }
    return Mix(samplers, {"demo": share, "online": 1 - share}, seed=seed)


def dqfd(
    demos: Buffer,
    online: Buffer,
    *,
    gamma: float = 0.99,
    n_step: int = 10,
    alpha: float = 0.4,
    beta: float = 0.6,
    demo_epsilon: float = 1.0,
    epsilon: float = 0.001,
    weights: Literal["batch", "buffer"] = "batch",
    transform: Transform | None = None,
    fields: Iterable[str] | None = None,
    seed: int | None = None,
) -> Mix:
    """DQfD's replay: one priority distribution, in which demonstrations get a larger bonus.

    The sources are named "demo" and "online". Rows are n-step, with the 1-step target's fields in
    `batch.one_step`. `weights` is as for Prioritized, with "buffer" covering both sources, and
    `transform` and `fields` are as for Sampler.
    """
    view = Transition(n_step=n_step, gamma=gamma, one_step=True)
    names = field_names(fields)

    def sampler(buffer: Buffer, bonus: float) -> Sampler:
        select = Prioritized(alpha, beta, bonus, weights)
        return Sampler(buffer, select, view, transform=transform, fields=names)

    samplers = {"demo": sampler(demos, demo_epsilon), "online": sampler(online, epsilon)}
    return Mix(samplers, "priority", seed=seed)
