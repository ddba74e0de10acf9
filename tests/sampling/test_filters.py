"""`where=` and `Weighted`."""

import multiprocessing
import pickle

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, buffer_of

import replaybank as rb
from replaybank import Buffer, Has, InputError, NothingToSampleError, Sampler, Weighted
from replaybank._sampling import filters

DRAWS = 40_000


def episodes_of(length, count, capacity=None, **extras):
    steps = np.arange(length * count)
    buffer, ends = Buffer(capacity or len(steps)), steps % length == length - 1
    buffer.extend(steps, steps, steps % 5, steps + 1 + ends, ends, np.zeros_like(ends), **extras)
    return buffer


def drawn(sampler):
    return set(sampler.sample(2000).id.tolist())


@pytest.mark.parametrize("passing", [3, 40, 200, 1000, 2900])
def test_filtered_draws_are_uniform_however_few_pass(passing):
    good = np.isin(np.arange(3500), 500 + np.random.default_rng(0).permutation(3000)[:passing])
    buffer = episodes_of(10, 350, capacity=3000, good=good)
    ids = Sampler(buffer, where="good", seed=0).sample(DRAWS).id
    assert_drawn_as(ids, dict.fromkeys(np.flatnonzero(good).tolist(), 1))


def test_a_large_sparse_selection_lists_and_draws_exactly_its_steps():
    good = np.random.default_rng(0).random(330_000) < np.repeat([0.001, 0, 0.02], 110_000)
    sampler = Sampler(episodes_of(10, 33_000, capacity=300_000, good=good), where="good", seed=0)
    expected = np.flatnonzero(good[30_000:]) + 30_000
    assert np.array_equal(np.sort(next(sampler.epoch(10**4)).id), expected)
    assert np.array_equal(np.unique(sampler.sample(60_000).id), expected)


@pytest.mark.parametrize("kind", ["extra", "annotation", "label", "reward"])
def test_weighted_draws_are_in_proportion_and_follow_changes(kind):
    weights = np.repeat([1.0, 0, 3, 6, 2], 4)
    buffer = episodes_of(4, 5, **({"w": weights} if kind == "extra" else {}))
    name = "reward" if kind == "reward" else "w"
    if kind == "annotation":
        buffer.annotate("w", weights)
    write = buffer.label if kind == "label" else buffer.update
    write(buffer.ids, **{name: weights})
    sampler = Sampler(buffer, Weighted(name), where=rb.Earliest(16), seed=0)
    for changed in (0.0, 9.0):
        weights[4:8] = changed
        write([4, 5, 6, 7], **{name: [changed] * 4})
        batch = sampler.sample(DRAWS)
        assert_drawn_as(batch.id, {i: weight for i, weight in enumerate(weights[:16]) if weight})
        assert "weight" not in batch


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        (rb.Recent(5), range(7, 12)),
        (rb.Earliest(5), range(5)),
        (rb.Initial(), [0, 4, 8]),
        ([rb.Initial(2), rb.Recent(8), rb.Initial(3)], [4, 5, 8, 9]),
        ({"kind": [0, 2]}, [0, 2, 3, 5, 6, 8, 9, 11]),
    ],
)
def test_priorities_and_weights_count_only_the_steps_that_pass(where, ids):
    buffer, ids = episodes_of(4, 3, kind=np.arange(12) % 3), np.array(ids)
    select = rb.Prioritized(1, 0.5, 0, weights="buffer")
    sampler = Sampler(buffer, select, where=where, seed=0)
    sampler.update_priorities(buffer.ids, buffer.ids + 1)
    shares = np.bincount(ids, ids + 1) / (ids + 1).sum()
    batch = sampler.sample(DRAWS)
    assert_drawn_as(batch.id, {i: shares[i] for i in ids.tolist()})
    np.testing.assert_allclose(batch.weight, ((batch.id + 1) / (ids[0] + 1)) ** -0.5, rtol=1e-5)
    mixed = rb.Mix({"a": sampler, "b": Sampler(buffer)}, seed=0).sample(64)
    np.testing.assert_allclose(mixed.weight[1], (len(ids) * shares[ids[0]]) ** 0.5, rtol=1e-5)


def test_a_step_keeps_its_priority_while_it_is_filtered_out():
    buffer = buffer_of(1, 1)
    buffer.label([0, 1], kept=[True, False])
    sampler = Sampler(buffer, rb.Prioritized(1, epsilon=0), where="kept", seed=0)
    sampler.update_priorities([0, 1], [1, 3])
    assert drawn(sampler) == {0}
    buffer.label(1, kept=True)
    assert_drawn_as(sampler.sample(DRAWS).id, {0: 1, 1: 3})


@pytest.mark.parametrize("select", [rb.Prioritized(), Weighted("reward")])
def test_masses_for_whole_episodes_warn_without_the_filter(select):
    buffer = buffer_of(1, 9)
    buffer.update(buffer.ids, reward=np.ones(10))
    with pytest.warns(rb.ReplayWarning, match=r"where=Initial\(\)"):
        Sampler(buffer, select, rb.Episode())
    assert drawn(Sampler(buffer, select, rb.Episode(), where=rb.Initial())) == {0, 1}


def test_values_are_compared_as_they_are_stored():
    info = {"level": np.float32([0.1, 0.2, 0.1, 0.3]), "seed": np.uint8([[1], [2], [3], [255]])}
    buffer = episodes_of(1, 4, info=info)
    assert drawn(Sampler(buffer, where={"info.level": 0.1})) == {0, 2}
    assert drawn(Sampler(buffer, where={"info.seed": {-1, 2, 258, 3.5}})) == {1}
    assert drawn(Sampler(buffer, where={"info.seed": range(3, 300)})) == {2, 3}
    sampler = Sampler(buffer, where={"info.level": 0.1, "info.seed": np.array([1, 2])})
    assert drawn(sampler) == {0}
    buffer.update([1], info={"level": [0.1], "seed": [[2]]})
    assert drawn(sampler) == {0, 1}
    assert drawn(Sampler(buffer, where=[])) == {0, 1, 2, 3}


def test_following_a_change_reads_only_the_steps_that_it_touches(monkeypatch):
    buffer = episodes_of(10, 500, kind=np.zeros(5000, int))
    buffer.label(buffer.episodes.table().first_id, split="train")
    buffer.annotate("mark", [1, 1], ids=[7, 8])
    sampler = Sampler(buffer, where=[{"split": "train", "kind": 0}, Has("mark")])
    assert drawn(sampler) == {7, 8}
    tested, passing = [], filters._Test.passes
    monkeypatch.setattr(
        filters._Test, "passes", lambda test, ids: (tested.append(len(ids)), passing(test, ids))[1]
    )
    changes = [
        (lambda: buffer.annotate("mark", [1, 1, 1], ids=[8, 9, 4000]), {8, 9, 4000}, 5),
        (lambda: buffer.label(5, split="a name that is longer than any so far"), {4000}, 10),
        (lambda: buffer.update([20], mark=[0]), {20, 4000}, 1),
        (lambda: buffer.update([20], kind=[1]), {4000}, 1),
        (lambda: buffer.update(buffer.ids, reward=np.zeros(5000)), {4000}, 0),
        (lambda: buffer.label(4000, split="train"), {4000}, 0),
    ]
    for change, ids, most in changes:
        tested.clear()
        change()
        assert drawn(sampler) == ids
        assert max(tested, default=0) == most


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("reward", "none can be called 'reward'"),
        ({"obs.x": 1}, "none can be called 'obs.x'"),
        ({"_x": 1}, "none can be called"),
        ({"": 1}, "none can be called"),
        ({1: 1}, "must be a str"),
        ({"a": None}, "must be a number"),
        ({"a": np.nan}, "must be a real number"),
        ({"a": [[1]]}, "must be a real number"),
        ({"a": ["x", 1]}, "both text and 1"),
        (rb.Initial, r"write Initial\(...\)"),
        (rb.Prioritized(), "where takes"),
        (np.ones(3, bool), "store it with annotate"),
        (lambda steps: True, "store it with annotate"),
    ],
)
def test_a_filter_that_can_never_hold_is_refused_when_built(where, message):
    with pytest.raises(InputError, match=message):
        Sampler(buffer_of(3), where=where)


def test_names_that_can_never_exist_are_refused():
    for make in (Has, Weighted):
        with pytest.raises(InputError, match="none can be called 'weight'"):
            make("weight")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": {"task": 1}}, InputError, "'task' holds text"),
        ({"where": {"score": "1"}}, InputError, "'score' holds numbers"),
        ({"where": {"context": 1}}, InputError, "'context' has several"),
        ({"select": Weighted("context")}, InputError, "one number for each step"),
        ({"select": Weighted("task")}, InputError, "must hold numbers"),
        ({"where": {"taks": "a"}}, NothingToSampleError, "no 'taks', only task, score, context"),
        (
            {"where": [Has("task"), {"score": 7}]},
            NothingToSampleError,
            "={'score': 7} excludes all",
        ),
        ({"where": {"task": []}}, NothingToSampleError, r"={'task': \[\]} excludes all"),
        ({"where": {"task": "a", "score": 1}}, NothingToSampleError, "'a'}, {'score': 1}. covers"),
        ({"select": Weighted("w")}, NothingToSampleError, "covers none.*has no 'w'"),
        ({"select": Weighted("score"), "where": {"task": "a"}}, NothingToSampleError, "weight 0"),
        ({"view": rb.Sequence(9), "where": "score"}, NothingToSampleError, "long enough"),
    ],
)
def test_a_draw_says_why_no_step_passes(options, error, message):
    buffer = buffer_of(2, 2)
    buffer.label([0, 2], task=["a", "b"], score=[0, 1], context=np.ones((2, 3)))
    with pytest.raises(error, match=message):
        Sampler(buffer, **options).sample(1)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf, 1e39])
def test_a_bad_weight_stops_draws_until_it_is_corrected_and_changes_nothing(bad):
    buffer = buffer_of(2, 2)
    buffer.label([0, 2], w=[1.0, 2.0], task=["a", "b"])
    sampler, twin = (Sampler(buffer, Weighted("w"), seed=0) for _ in range(2))
    assert sampler.sample(9) == twin.sample(9)
    buffer.label(2, w=bad)
    for _ in range(2):
        with pytest.raises(InputError, match="step 2 has w=.*correct it"):
            sampler.sample(1)
    assert drawn(Sampler(buffer, Weighted("w"), where={"task": "a"})) == {0, 1}
    buffer.label(2, w=2)
    assert sampler.sample(9) == twin.sample(9)


def test_a_filtered_and_weighted_sampler_resumes_with_the_same_batches(tmp_path):
    def build(buffer, split="train"):
        return Sampler(buffer, Weighted("w"), where=[{"split": split}, rb.Recent(9)], seed=0)

    buffer = buffer_of(3, 3, 3, 3, capacity=11)
    buffer.label([2, 3, 6, 9], w=[1, 2, 3, 4], split=["train", "train", "test", "train"])
    sampler, restored = build(buffer), build(Buffer(11))
    sampler.sample(5)
    rb.save(sampler, tmp_path)
    rb.restore(restored, tmp_path)
    batches = []
    for each in (pickle.loads(pickle.dumps(sampler)), restored, sampler):
        add_episode(each.buffer, 100, 2)
        each.buffer.label(12, w=5, split="train")
        batches.append(each.sample(50))
    assert batches[0] == batches[1] == batches[2]
    with pytest.raises(InputError, match="where is .*'train'.* in the checkpoint, but .*'test'"):
        rb.restore(build(Buffer(11), "test"), tmp_path)


def test_a_mix_warns_of_a_source_that_a_misspelt_filter_leaves_empty():
    buffer = buffer_of(2, 2)
    buffer.label([0, 2], task=["a", "b"])
    for call in ("sample", "epoch"):
        mix = rb.Mix({"a": Sampler(buffer), "b": Sampler(buffer, where={"tsak": "b"})})
        with pytest.warns(rb.ReplayWarning, match="gives no rows.*no 'tsak', only task"):
            getattr(mix, call)(4)
        assert not mix.sample(4).source.any()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_forked_filter_never_draws_steps_that_its_parent_has_changed_on_disk(tmp_path):
    steps = {"obs": np.arange(4), "action": np.arange(4), "reward": [0] * 4, "good": [True] * 4}
    buffer = rb.load(
        {**steps, "truncated": [0, 1, 0, 1], "next_obs": [1, 9, 3, 9]}, directory=tmp_path
    )
    buffer.label([0, 2], split=["train", "test"])
    by_field, by_label = Sampler(buffer, where="good"), Sampler(buffer, where={"split": "train"})
    context = multiprocessing.get_context("fork")
    turn = context.Barrier(2, timeout=60)

    def child():
        assert drawn(by_field) == {0, 1, 2, 3}
        turn.wait(), turn.wait()
        assert drawn(by_label) == {0, 1}  # by the labels as they were at the fork
        with pytest.raises(InputError, match="shared=True"):
            by_field.sample(1)

    (process := context.Process(target=child)).start()
    turn.wait()
    buffer.update([0, 1], good=[False, False])
    buffer.label(0, split="test")
    turn.wait()
    process.join()
    assert process.exitcode == 0 and drawn(by_field) == {2, 3}
