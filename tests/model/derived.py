"""Compares what is derived from a buffer with what its model says."""

import numpy as np
import pytest

from model.rows import STORED
from model.targets import model_advantage, model_return
from model.world import assert_steps, value_of
from replaybank import InputError, UnknownIdError, advantages, returns


def check_targets(world, ids):
    """Of these held ids, in any order, or for None of all."""
    real, model = world.real, world.model
    steps = model.held if ids is None else [model.steps[i] for i in ids]
    pair = [[value_of(step[name]) for step in steps] for name in ("obs", "next_obs")]
    for value, modelled in ((None, None), (value_of, value_of), (pair, value_of)):
        among = [step["id"] for step in steps] if value is pair else None
        given = among if value is pair else ids
        expected = [model_return(model, step, 0.9, modelled, among) for step in steps]
        np.testing.assert_allclose(returns(real, 0.9, value=value, ids=given), expected, atol=1e-4)
        if value is not None:
            expected = [model_advantage(model, step, 0.9, 0.8, modelled, among) for step in steps]
            found = advantages(real, value, 0.9, 0.8, ids=given)
            np.testing.assert_allclose(found, expected, atol=1e-4)


def check_episode_of(world, ids):
    model = world.model
    for step in (model.steps[i] for i in ids):
        if model.holds(step):
            held = list(filter(model.holds, model.episode_of(step)))
            assert_steps(world.real.episode_of(step["id"]), held, (*STORED, "next_known", "id"))
        else:
            with pytest.raises(UnknownIdError):
                world.real.episode_of(step["id"])


def marks(buffer):
    """Each held step's annotation, or None where it has none."""

    def mark(step_id):
        try:
            return buffer.read([step_id], "mark").mark[0]
        except InputError as error:
            if "has no" not in str(error):
                raise

    return [mark(step_id) for step_id in buffer.ids]


def check_annotating(world, ids, by_function):
    """The field replaces an earlier one, and only the held steps among `ids` have it."""
    real, model = world.real, world.model
    if any(model.holds(model.steps[i]) for i in ids):
        values = [model.steps[i]["action"] for i in ids]
        real.annotate("mark", lambda steps: -steps.action)
        real.annotate("mark", (lambda steps: steps.action) if by_function else values, ids=ids)
        assert marks(world.writer) == [s["action"] if s["id"] in ids else None for s in model.held]
        real.annotate("mark", None)


def is_wanted(first_action):
    return bool(first_action % 3)


def check_subset(world, indices, where, count):
    real, whole = world.real, world.model.whole_episodes()
    if isinstance(indices, list):  # counted from the end, they need no listing
        indices = [i % len(whole) - len(whole) for i in indices] if whole else []
        chosen = [whole[i] for i in indices]
    else:
        chosen = whole[indices or slice(None)]
    if where:
        chosen = [episode for episode in chosen if is_wanted(episode[0]["action"])]
    if where == "function":
        where = lambda episode: is_wanted(episode.action[0])  # noqa: E731
    elif where == "mask":
        where = np.array([is_wanted(episode.action[0]) for episode in real.episodes], bool)
    # A function is given whole episodes, so it needs every step to have every field.
    marked = [step["id"] for step in world.model.held if step["id"] % 4 or callable(where)]
    if marked:
        real.annotate("mark", lambda steps: steps.action, ids=marked)
    try:
        subset = real.subset(indices=indices, where=where, count=count, seed=0)
    except InputError as error:
        if "may not line up" in str(error):
            assert isinstance(where, np.ndarray) and world.has_second_writer
        else:
            assert len(chosen) < (count or 1)
        return
    finally:
        real.annotate("mark", None)
    if count:
        firsts = subset.read(fields=["action", "t"])
        rest = iter(chosen)  # those drawn keep their order
        chosen = [
            next(episode for episode in rest if episode[0]["action"] == action)
            for action in firsts.action[firsts.t == 0]
        ]
        assert len(chosen) == count
    steps = [step for episode in chosen for step in episode]
    names = (*STORED, "next_known", "t", "stream")
    assert_steps(subset.read(fields=names), steps, names, ignore=("id",))
    assert marks(subset) == [step["action"] if step["id"] in marked else None for step in steps]
    actions, stats = [step["action"] for step in steps], subset.stats("action", quantiles=[0.3])
    assert stats.quantile(0.3) == np.quantile(actions, 0.3)
    np.testing.assert_allclose((stats.mean, stats.std), (np.mean(actions), np.std(actions)))
