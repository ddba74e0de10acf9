"""Compares what real samplers and mixes give with what their models say."""

import numpy as np
import pytest

from model.world import assert_row
from replaybank import InputError, Mix, NothingToSampleError, Prioritized, Weighted

BATCH = 8
IGNORED = ("id", "weight", "source", "relabeled")


def raw_weight(masses, key, beta):
    return (len(masses) * masses[key] / sum(masses.values())) ** -beta


def positive(masses):
    return [key for key, mass in masses.items() if mass > 0]


def check_row(batch, index, model, step_id):
    goal = None
    if "relabeled" in batch and batch.relabeled[index]:
        goals = batch.obs["desired_goal"][index]
        goal = np.max(goals)  # padding is 0 or a repeat, and every goal is above 0
        allowed = model.goals(model.buffer.steps[step_id])
        if goal == 0:  # obs_steps left only padding, so any allowed goal has to explain the row
            assert any(matches(batch, index, model, step_id, goal) for goal in allowed)
            return
        assert goal in allowed
    assert_row(batch, index, expected_row(batch, model, step_id, goal), IGNORED)


def expected_row(batch, model, step_id, goal):
    return model.row(step_id, goal, batch.mask.shape[1] if "mask" in batch else None)


def matches(batch, index, model, step_id, goal):
    try:
        assert_row(batch, index, expected_row(batch, model, step_id, goal), IGNORED)
    except AssertionError:
        return False
    return True


def check_masses(real, model):
    """Returns the masses, or None if a weight is rightly refused."""
    if model.has_a_bad_weight():
        with pytest.raises(InputError, match="a weight must be"):
            real.sample(1)
        return None
    masses = model.masses()
    assert real.can_sample() == bool(positive(masses))
    assert real._source.priority_stats().total_mass == pytest.approx(sum(masses.values()), rel=1e-6)
    assert real.ids.tolist() == positive(masses)
    if isinstance(model.select, Prioritized):
        held = [step["id"] for step in model.buffer.held]
        expected = [model.priorities[step_id] ** model.select.alpha for step_id in held]
        np.testing.assert_allclose(real.priorities(held), expected, rtol=1e-6)
    return masses


def check_reading(real, model, **options):
    """Every held step gives its row, or is refused."""
    held = model.buffer.held
    served = [s["id"] for s in held if model.serves(s) and not model.is_too_long(s["id"])]
    if served:
        rows = real.read(served, **options)
        assert rows.id.tolist() == served
        for index, step_id in enumerate(served):
            check_row(rows, index, model, step_id)
    for step in held:
        if step["id"] not in served:
            with pytest.raises(InputError):
                real.read([step["id"]], **options)


def check_distinct(real, ids):
    """Returns all the rows, drawn without replacement."""
    assert len(set(real.sample(few := (len(ids) + 1) // 2, replace=False).id) & set(ids)) == few
    with pytest.raises(NothingToSampleError):
        real.sample(len(ids) + 1, replace=False)
    batch = real.sample(len(ids), replace=False)
    assert sorted(batch.id) == ids
    return batch


def drawn(source, steps):
    """A batch; for an odd number of steps, one that is written over another."""
    return source.sample(BATCH, out=source.sample(BATCH) if steps % 2 else None)


def check_sampler(real, model):
    if (masses := check_masses(real, model)) is None:
        return
    if not positive(masses):
        with pytest.raises(NothingToSampleError):
            real.sample(1)
        return
    if too_long := list(filter(model.is_too_long, masses)):
        with pytest.raises(InputError, match="length"):
            real.read(too_long[:1])
        return
    batch = drawn(real, len(masses))
    assert set(batch.id.tolist()) <= set(positive(masses))
    if model.hindsight and all(model.goals(model.buffer.steps[i]) for i in batch.id):
        assert batch.relabeled.sum() == BATCH * 3 // 4
    if isinstance(model.select, Prioritized):
        among = batch.id if model.select.weights == "batch" else positive(masses)
        largest = max(raw_weight(masses, step_id, model.beta) for step_id in among)
        expected = [raw_weight(masses, step_id, model.beta) / largest for step_id in batch.id]
        np.testing.assert_allclose(batch.weight, expected, rtol=1e-5)
    if isinstance(model.select, Prioritized | Weighted):
        others = [real.read(list(masses))]
        with pytest.raises(InputError, match="replace"):
            real.sample(1, replace=False)
    else:
        others = list(real.epoch(5))
        distinct = check_distinct(real, list(masses))
        check_row(distinct, 0, model, distinct.id[0])
        check_ranks(real, list(masses), lambda batch: batch.id.tolist())
    assert sorted(np.concatenate([rows.id for rows in others])) == list(masses)
    for rows in (batch, *others):
        for index, step_id in enumerate(rows.id):
            check_row(rows, index, model, step_id)


def check_ranks(source, covered, keys_in, ranks=3):
    """A numbered epoch, whose ranks together see every step, and which resumes anywhere."""
    epochs = [source.epoch(4, number=1, rank=rank, world_size=ranks) for rank in range(ranks)]
    (length,) = set(map(len, epochs))
    batches = [list(epoch) for epoch in epochs]
    assert [len(own) for own in batches] == [length] * ranks
    seen = [key for own in batches for batch in own for key in keys_in(batch)]
    assert set(seen) == set(covered)
    if not isinstance(source, Mix):  # only a last round with fewer steps than ranks is filled up
        rest = len(covered) % (4 * ranks)
        assert len(seen) == len(covered) + (ranks - rest if 0 < rest < ranks else 0)
    resumed = source.epoch(4, number=1, rank=1, world_size=ranks, start=length - 1)
    assert list(resumed) == batches[1][-1:]


def keys_of(mix, ids):
    """Each id's (source, own id); padding gives (0, -1)."""
    splits = [mix.split([mixed]) for mixed in ids]
    return [(len(own["b"]), int(np.concatenate([*own.values(), [-1]])[0])) for own in splits]


def check_mix(mix, models):
    """Returns the ids drawn."""
    masses = [model.masses() for model in models]
    ready = [bool(positive(own)) for own in masses]
    assert mix.can_sample() == any(ready)
    if not any(ready):
        return []
    batch = drawn(mix, len(masses[0]))
    keys = keys_of(mix, batch.id)
    assert [source for source, _ in keys] == batch.source.tolist()
    if "step_id" in batch:
        batch.step_id = np.array([[own for _, own in keys_of(mix, row)] for row in batch.step_id])
    for index, (source, step_id) in enumerate(keys):
        assert masses[source][step_id] > 0
        check_row(batch, index, models[source], step_id)
    np.testing.assert_allclose(batch.weight, mixed_weights(mix, models, masses, keys), rtol=1e-5)
    if mix.shares != "priority" and all(ready):
        assert np.bincount(batch.source).tolist() == [2, 6]
    if not any(isinstance(model.select, Prioritized | Weighted) for model in models):
        covered = [(source, step_id) for source, own in enumerate(masses) for step_id in own]
        check_ranks(mix, covered, lambda batch: keys_of(mix, batch.id), ranks=2)
        if len(masses[0]) >= 1 and len(masses[1]) >= 3:
            distinct = keys_of(mix, mix.sample(4, replace=False).id)
            assert sorted(source for source, _ in set(distinct) & set(covered)) == [0, 1, 1, 1]
    return batch.id


def mixed_weights(mix, models, masses, keys):
    union = {(s, step_id): mass for s, own in enumerate(masses) for step_id, mass in own.items()}

    def raw(key):
        if (beta := models[key[0]].beta) is None:
            return 1.0
        if mix.shares == "priority":
            return raw_weight(union, key, beta)
        return raw_weight(masses[key[0]], key[1], beta)

    anywhere = [
        key for key in positive(union) if getattr(models[key[0]].select, "weights", "") == "buffer"
    ]
    return np.array([raw(key) for key in keys]) / max(map(raw, keys + anywhere))
