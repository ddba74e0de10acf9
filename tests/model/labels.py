"""Labels, the episode table and copied episodes, compared with what the model says."""

import numpy as np

from model.checks import check_masses, check_reading
from model.rows import STORED
from model.sampler import ModelSampler
from model.targets import model_return
from model.world import assert_steps
from replaybank import Buffer, InputError, Sampler, Timesteps, Uniform, returns

NAMES = ("task", "score", "context")


def values_for(name, number):
    if name == "task":  # some are longer than any before them
        return ["lift", "push", "poussez ✓" * (1 + number)][number % 3]
    return float(number % 3) if name == "score" else np.full(3, number)


def write(world, ids, names, numbers):
    """A value for each episode, or with one number the same for all."""
    model = world.model
    episodes = [model.steps[i]["episode"] for i in ids]
    picked = [numbers[episode % len(numbers)] for episode in episodes]
    labels = {name: [values_for(name, number) for number in picked] for name in names}
    if len(ids) == 1:
        given = ids[0], {name: values[0] for name, values in labels.items()}
    elif len(numbers) == 1 and "context" not in names:
        given = [*ids, -1], {name: values[0] for name, values in labels.items()}
    else:
        given = ids, labels
    held = [row for row, step_id in enumerate(ids) if model.holds(model.steps[step_id])]
    assert world.writer.label(given[0], **given[1]) == len(held)
    for name, values in labels.items():
        for row in held:
            model.labels.setdefault(name, {})[episodes[row]] = values[row]


def label_of(buffer, step_id, name):
    try:
        return buffer.read([step_id], [name])[name][0].tolist()
    except InputError as error:
        if "has no" not in str(error):
            raise


def check(world):
    real, model = world.real, world.model
    for name in NAMES:
        expected = [np.asarray(model.value(step, name)).tolist() for step in model.held]
        assert [label_of(real, step["id"], name) for step in model.held] == expected
    table, whole = real.episodes.table(), model.whole_episodes()
    expected = {
        "first_id": [episode[0]["id"] for episode in whole],
        "length": [len(episode) for episode in whole],
        "reward_sum": [sum(step["reward"] for step in episode) for episode in whole],
        "terminated": [episode[-1]["terminated"] for episode in whole],
    }
    for name in model.labels:
        values = [np.asarray(model.value(episode[0], name)).tolist() for episode in whole]
        if None not in values:
            expected[name] = values
    assert {name: column.tolist() for name, column in table.items()} == expected
    if scored := [step for step in model.held if model.value(step, "score") is not None]:
        ids, scores = [step["id"] for step in scored], [model.value(s, "score") for s in scored]
        assert real.stats("score", quantiles=[0.5], ids=ids).quantile(0.5) == np.median(scores)
        found = returns(real, 0.9, value=lambda obs, score: score, fields=["score"], ids=ids)
        pairs = zip(scored, scores, strict=True)
        expected = [model_return(model, step, 0.9, lambda _, v=score: v) for step, score in pairs]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert list(world.writer.open_streams) == list(model.open)
    if whole:
        subset = real.subset()
        firsts = subset.episodes.table().first_id
        for name in NAMES:
            expected = [np.asarray(model.value(episode[0], name)).tolist() for episode in whole]
            assert [label_of(subset, first, name) for first in firsts] == expected


def check_across_episodes(world):
    """Each element has its own episode's label, if all episodes have one."""
    model, view = world.model, Timesteps(5, across_episodes=True, pad="zeros")
    if model.held and all(model.value(step, "score") is not None for step in model.held):
        real = Sampler(world.real, view=view, fields=["*", "score"])
        check_reading(real, ModelSampler(model, Uniform(), view, None, None, labels=["score"]))


def copy_an_episode(world, step_id):
    """Into a new buffer, and back into its own."""
    model = world.model
    steps = [dict(step) for step in filter(model.holds, model.episode_of(model.steps[step_id]))]
    steps[-1]["truncated"] = not steps[-1]["terminated"]
    episode, other = world.real.episode_of(step_id), Buffer(len(steps))
    other.add_episode(episode)
    assert_steps(other.episodes[0], steps, (*STORED, "next_known"), ignore=("id",))
    lacking = {name: values for name, values in episode.items() if name != "bonus"}
    lacking["action"] = np.array([next(world.numbers) for _ in steps])  # which tell steps apart
    ids = world.writer.add_episode(lacking, bonus=2.0)
    for step, action, new_id in zip(steps, lacking["action"], ids, strict=True):
        given = {name: step[name] for name in STORED}
        given.update(action=action, bonus=2.0)
        given.update(next_obs=step["next_obs"] if step["next_known"] else None)
        assert model.add(**given, stream="added episodes") == new_id


def follow_an_annotation(world, samplers, rounds):
    """Samplers see it appear, change in part, be replaced and go."""
    model = world.model

    def compare():
        for real, modelled in samplers:
            check_masses(real, modelled)

    for replaces, ids, looks in rounds:
        held = [model.steps[i] for i in sorted(set(ids)) if model.holds(model.steps[i])]
        values = [(step["id"] + len(ids)) % 3 for step in held]
        if held and (replaces or not any("mark" in step for step in model.held)):
            world.writer.annotate("mark", values, ids=[step["id"] for step in held])
            for step in model.steps:
                step.pop("mark", None)
        elif held:
            world.writer.update([step["id"] for step in held], mark=values)
        for step, value in zip(held, values, strict=True):
            step["mark"] = value
        if looks:
            compare()
    world.writer.annotate("mark", None)
    for step in model.steps:
        step.pop("mark", None)
    compare()
