import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

from replaybank import Buffer, InputError, Sampler, Transition, UnknownIdError, returns
from replaybank._store import store


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_ROWS", 4)


def test_a_wide_annotation_comes_back_aligned_with_any_batch():
    buffer, seen = buffer_of(9, 8, capacity=10), []

    def gradients(steps):
        seen.extend(steps.id)
        return {"w": steps.obs[:, None] * np.ones(500, np.float32), "b": steps.reward}

    buffer.annotate("grad", gradients)
    batch = Sampler(buffer, view=Transition(3, 0.9), seed=0).sample(50)
    assert seen == buffer.ids.tolist() and (batch.grad["w"] == batch.obs[:, None]).all()
    assert list(buffer.read(fields=["grad.b"]).grad) == ["b"]


def test_newer_steps_lack_an_annotation_until_it_is_written():
    buffer = buffer_of(3)
    buffer.annotate("ret", returns(buffer, 1.0))
    sampler = Sampler(buffer, reward="ret")
    (new,) = add_episode(buffer, 100, 1)
    assert sampler.read([1, 2]).reward.tolist() == [2, 1]
    with pytest.raises(InputError, match="step 3 has no 'ret'"):
        sampler.read([1, new])
    assert buffer.read(fields=["obs"]).size == 3
    buffer.update(new, ret=7)
    assert buffer.read().ret.tolist() == [2, 1, 7]


def test_clear_drops_annotations_so_that_new_steps_can_be_read():
    buffer = buffer_of(3)
    buffer.annotate("advantage", [1, 2, 3])
    buffer.clear()
    add_episode(buffer, 0, 2)
    assert "advantage" not in buffer.episodes[0]


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("note", [1, 2], r"note must have shape \(6,\)"),
        ("note", lambda steps: np.zeros(4), r"note must have shape \(2,\)"),
        ("note", lambda steps: None, "must hold numbers"),
        ("note", lambda steps: steps.obs * np.nan, "gave NaN"),
        ("reward", np.zeros(6), "reserved"),
        ("cost", np.zeros(6), "extra field"),
    ],
)
def test_a_failed_annotation_keeps_the_old_one(name, values, named):
    buffer = Buffer(6)
    add_episode(buffer, 0, 6, cost=1)
    buffer.annotate("note", np.arange(6))
    before = buffer.read()
    with pytest.raises(InputError, match=named):
        buffer.annotate(name, values)
    assert buffer.read() == before


@pytest.mark.parametrize(
    ("ids", "fields", "error"),
    [
        ([0, 1], {"reward": [5, 5], "cost": [1.5, 1]}, "cost is stored as int64"),
        ([0, 1], {"cost": [5, 5], "reward": [1, np.nan]}, "reward must be finite"),
        ([0, 1], {"reward": [5]}, "must have shape"),
        ([0], {"obs": [5.0]}, "'obs' cannot be updated"),
        ([0, 3], {"reward": [5, 5]}, "id 3 was never"),
        ([0], {}, "needs a field"),
    ],
)
def test_a_refused_update_changes_nothing(ids, fields, error):
    buffer = Buffer(6)
    add_episode(buffer, 0, 3, cost=1)
    before = buffer.read()
    with pytest.raises((InputError, UnknownIdError), match=error):
        buffer.update(ids, **fields)
    assert buffer.read() == before


def test_padding_may_hold_anything_in_an_update():
    buffer = buffer_of(3)
    assert buffer.update([[2, -1]], reward=[[9, np.nan]]) == 1
    assert buffer.read().reward.tolist() == [1, 1, 9]


def test_stats_are_exact_far_from_zero_and_keep_constant_dimensions_finite():
    rng = np.random.default_rng(0)
    x = np.stack([1e9 + rng.standard_normal(51), np.full(51, 0.1)], axis=1)
    pixels = rng.integers(0, 256, (51, 2), np.uint8)
    buffer, none = Buffer(50), np.zeros(50)
    buffer.extend(
        {"x": x[:-1], "p": pixels[:-1]}, none, none, {"x": x[1:], "p": pixels[1:]}, none, none
    )
    before, stats = buffer.read(), buffer.stats()
    np.testing.assert_allclose(stats.std["x"], [x[:-1, 0].std(), 0], rtol=1e-6)
    assert stats.max["p"].tolist() == pixels[:-1].max(axis=0).tolist()
    assert stats.max["p"].dtype == np.float64
    rows = Sampler(buffer, transform={"obs": stats.standardize}).read(buffer.ids)
    np.testing.assert_allclose(rows.obs["x"].std(axis=0), [1, 0], rtol=1e-6)
    assert rows.next_obs["p"].dtype == np.float32 and (rows.obs["x"][:, 1] == 0).all()
    np.testing.assert_allclose(stats.unstandardize(rows.obs)["x"], x[:-1])
    unit = buffer.stats("obs.p").to_unit_range(pixels[:-1])
    assert (unit.min(), unit.max()) == (0, 1) and buffer.read() == before
    np.testing.assert_allclose(stats.from_unit_range({"p": unit})["p"], pixels[:-1], atol=1e-4)
    with pytest.raises(InputError, match="values.p has shape"):
        stats.standardize({"p": np.zeros((4, 3))})
    with pytest.raises(InputError, match="empty"):
        Buffer(1).stats()


def test_a_subset_is_a_sealed_copy_of_whole_episodes():
    buffer = buffer_of(2, 9, 3, 4, end="unknown")
    buffer.annotate("note", buffer.ids)
    subset = buffer.subset(where=lambda episode: episode.size > 2, indices=[-1, 0, 1])
    assert [episode.note.tolist() for episode in subset.episodes] == [
        [14, 15, 16, 17],
        [*range(2, 11)],
    ]
    assert subset.read().next_known.sum() == 11
    with pytest.raises(InputError, match="capacity="):
        add_episode(subset, 0, 1)
    roomy = buffer.subset(where=np.array([True, False, False, False]), capacity=5)
    assert add_episode(roomy, 500, 3) == [2, 3, 4]


def test_a_counted_subset_takes_episodes_alike_and_by_seed():
    buffer = buffer_of(1, 5, 2)
    sizes = [len(buffer.subset(count=2, seed=seed)) for seed in range(300)]
    assert_drawn_as(sizes, {6: 1, 3: 1, 7: 1})
    assert buffer.subset(count=2, seed=4).read() == buffer.subset(count=2, seed=4).read()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"count": 4}, "3 of the buffer's 3 whole episodes qualify"),
        ({"indices": [3]}, "indices has 3"),
        ({"where": lambda episode: False}, "0 of"),
        ({"where": lambda episode: episode.reward > 0}, "one True or False"),
        ({"capacity": 2}, "capacity must be at least 8"),
    ],
)
def test_an_impossible_subset_is_refused(options, named):
    with pytest.raises(InputError, match=named):
        buffer_of(1, 5, 2).subset(**options)
