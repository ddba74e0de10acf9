"""Returns and advantages by their definitions, as sums forwards from each step."""

from model.rows import next_unknown


def usable_future(buffer, step):
    return [later for later in buffer.episode_of(step)[step["t"] :] if not next_unknown(later)]


def model_return(buffer, step, gamma, value):
    if value is None:
        future = buffer.episode_of(step)[step["t"] :]
        return sum(gamma**k * later["reward"] for k, later in enumerate(future))
    future = usable_future(buffer, step)
    if not future:
        return value(step["obs"])
    rest = 0 if future[-1]["terminated"] else value(future[-1]["next_obs"])
    return (
        sum(gamma**k * later["reward"] for k, later in enumerate(future))
        + gamma ** len(future) * rest
    )


def model_advantage(buffer, step, gamma, lam, value):
    def surprise(later):
        rest = 0 if later["terminated"] else value(later["next_obs"])
        return later["reward"] + gamma * rest - value(later["obs"])

    future = usable_future(buffer, step)
    return sum((gamma * lam) ** k * surprise(later) for k, later in enumerate(future))
