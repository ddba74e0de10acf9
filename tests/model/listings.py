"""A second writer acts between a listing of the steps and the call that is handed the result.

Each use is a function that lists, calls `meanwhile`, and checks that the call which follows is
right for the steps that were listed. That call may be refused instead.
"""

import numpy as np

from model.derived import is_wanted, marks
from model.targets import model_advantage, model_return
from model.world import value_of
from replaybank import ReplayError, advantages, returns


def actions_of(steps):
    return [step["action"] for step in steps]


def annotate_with_a_view(world, meanwhile):
    actions = world.real.read().action[:]
    meanwhile()
    world.real.annotate("mark", actions)
    assert marks(world.real) == actions_of(world.model.held)


def annotate_with_a_copy(world, meanwhile):
    actions = world.real.read().action + 0
    meanwhile()
    world.real.annotate("mark", actions)
    # One value is a constant, which is taken to suit any step.
    assert len(actions) == 1 or marks(world.real) == actions_of(world.model.held)


def annotate_with_returns(world, meanwhile):
    model, found = world.model, returns(world.real, 0.9)
    expected = {step["id"]: model_return(model, step, 0.9, None) for step in model.held}
    meanwhile()
    world.real.annotate("mark", found)
    np.testing.assert_allclose(
        marks(world.real), [expected[step["id"]] for step in model.held], atol=1e-4
    )


def annotate_with_ids(world, meanwhile):
    steps = world.real.read()
    meanwhile()
    world.real.annotate("mark", steps.action + 0, ids=steps.id)
    assert_listed_are_marked(world, steps.id)


def annotate_with_a_function(world, meanwhile):
    ids = [step["id"] for step in world.model.held]
    world.real.annotate("mark", lambda steps: (meanwhile(), steps.action)[1])
    assert_listed_are_marked(world, ids)


def assert_listed_are_marked(world, ids):
    assert marks(world.real) == [s["action"] if s["id"] in ids else None for s in world.model.held]


def advantages_of_a_pair(world, meanwhile, with_ids=False):
    model, steps = world.model, world.real.read()
    pair, ids = (value_of(steps.obs), value_of(steps.next_obs)), steps.id.tolist()
    meanwhile()
    found = advantages(world.real, pair, 0.9, 0.8, ids=steps.id if with_ids else None)
    if with_ids or min(len(set(values)) for values in pair) > 1:  # constants suit any steps
        assert with_ids or ids == [step["id"] for step in model.held]
        expected = [model_advantage(model, model.steps[i], 0.9, 0.8, value_of, ids) for i in ids]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def advantages_of_a_pair_with_ids(world, meanwhile):
    advantages_of_a_pair(world, meanwhile, with_ids=True)


def subset_by_mask(world, meanwhile):
    listed = list(world.real.episodes)
    mask = np.array([is_wanted(episode.action[0]) for episode in listed], bool)
    meanwhile()
    subset = world.real.subset(where=mask)
    if not mask.all():  # a constant again
        assert_episodes(subset, [e.action for e in listed if is_wanted(e.action[0])])


def subset_by_function(world, meanwhile):
    model, listed, waiting = world.model, world.model.whole_episodes(), [meanwhile]

    def where(episode):
        while waiting:
            waiting.pop()()
        return is_wanted(episode.action[0])

    subset = world.real.subset(where=where)
    kept = [e for e in listed if model.holds(e[0]) and is_wanted(e[0]["action"])]
    assert_episodes(subset, map(actions_of, kept))


def assert_episodes(subset, actions):
    assert [episode.action.tolist() for episode in subset.episodes] == list(map(list, actions))


# These say exactly which steps they mean, so only a change to those excuses a refusal.
EXACT = [
    annotate_with_a_view,
    annotate_with_returns,
    annotate_with_ids,
    annotate_with_a_function,
    advantages_of_a_pair_with_ids,
]
USES = [*EXACT, annotate_with_a_copy, advantages_of_a_pair, subset_by_mask, subset_by_function]


def check(world, use, interlude, list_again):
    real, model = world.real, world.model
    # An array that does not know its listing is protected only if that showed something new.
    world.add(0, "terminated")
    before = [step["id"] for step in model.held]

    def meanwhile():
        world.interlude(*interlude)
        if list_again:
            returns(real, 0.5), list(real.episodes)

    try:
        use(world, meanwhile)
    except ReplayError:
        unchanged = before == [step["id"] for step in model.held]
        assert use not in EXACT or not (unchanged or use in EXACT[2:4])
    real.annotate("mark", None)
