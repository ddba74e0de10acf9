"""Returns and advantages by their definitions, as sums forwards from each step."""

from itertools import takewhile

from model.rows import next_unknown


def usable_future(buffer, step, among):
    """With `among`, it stops before the first step whose id is not one of those."""
    future = buffer.episode_of(step)[step["t"] :]
    future = takewhile(lambda later: among is None or later["id"] in among, future)
    return [later for later in future if not next_unknown(later)]


def model_return(buffer, step, gamma, value, among=None):
    if value is None:
        future = buffer.episode_of(step)[step["t"] :]
        return sum(gamma**k * later["reward"] for k, later in enumerate(future))
    future = usable_future(buffer, step, among)
    if not future:
        return value(step["obs"])
    rest = 0 if future[-1]["terminated"] else value(future[-1]["next_obs"])
    return (
        sum(gamma**k * later["reward"] for k, later in enumerate(future))
        + gamma ** len(future) * rest
    )


def model_advantage(buffer, step, gamma, lam, value, among=None):
    def surprise(later):
        rest = 0 if later["terminated"] else value(later["next_obs"])
        return later["reward"] + gamma * rest - value(later["obs"])

    future = usable_future(buffer, step, among)
    return sum((gamma * lam) ** k * surprise(later) for k, later in enumerate(future))
