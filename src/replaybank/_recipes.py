"""The replay of well-known methods."""

from replaybank._arguments import real_number
from replaybank._sampling.mix import Mix
from replaybank._sampling.sampler import Sampler
from replaybank._sampling.selectors import Prioritized
from replaybank._sampling.views import Transition, View
from replaybank._store.buffer import Buffer


def sqil(
    demos: Buffer,
    online: Buffer,
    *,
    demo_share: float = 0.5,
    view: View | None = None,
    seed: int | None = None,
) -> Mix:
    """SQIL's replay: a fixed share of demonstrations rewarded 1, and online steps rewarded 0.

    The sources are named "demo" and "online". Until `online` has a step, all rows are "demo".
    """
    share = real_number("demo_share", demo_share, 0, 1)
    samplers = {
        "demo": Sampler(demos, view=view, reward=1.0),
        "online": Sampler(online, view=view, reward=0.0),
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
    seed: int | None = None,
) -> Mix:
    """DQfD's replay: one priority distribution, in which demonstrations get a larger bonus.

    The sources are named "demo" and "online". Rows are n-step, with the 1-step target's fields in
    `batch.one_step`.
    """
    view = Transition(n_step=n_step, gamma=gamma, one_step=True)
    samplers = {
        "demo": Sampler(demos, Prioritized(alpha, beta, demo_epsilon), view),
        "online": Sampler(online, Prioritized(alpha, beta, epsilon), view),
    }
    return Mix(samplers, "priority", seed=seed)
