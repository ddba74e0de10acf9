"""Assigning a view or beta, reading with another view, and what saves hold of them."""

import copy
import json
import pickle
import threading

import numpy as np
import pytest
from helpers import add_episode, buffer_of

import replaybank as rb
from replaybank.integrations.lerobot import LeRobotView

VIEWS = [
    rb.Transition(),
    rb.Transition(3, 0.9),
    rb.Transition(2, 0.5, next_action=True),
    rb.Transition(require_next=False),
    rb.Transition(2, 0.5, chunk=True, timeouts="terminate"),
    rb.Sequence(3),
    rb.Sequence(2, burn_in=1, pad="zeros", stride=2),
    rb.Timesteps(3),
    rb.Timesteps(5, across_episodes=True),
    rb.Episode(),
]
ENDS = ["terminated", "truncated", "unknown", None, None]


def write(buffer, random):
    """A few steps, on one of three streams."""
    start, end = int(random.integers(1000)), ENDS[random.integers(len(ENDS))]
    stream = int(random.integers(3))
    buffer.cut(stream)
    length, keep = int(random.integers(1, 7)), bool(random.random() < 0.7)
    add_episode(buffer, start, length, end, stream=stream, keep=keep, error=random.random() + 0.1)


@pytest.mark.filterwarnings("ignore:with .* long episodes come more often")
@pytest.mark.parametrize("where", [None, "keep", ["keep", rb.Recent(15)]], ids=str)
@pytest.mark.parametrize(
    "select",
    [None, rb.Prioritized(), rb.Prioritized(initial="error"), rb.Weighted("error")],
    ids=str,
)
def test_an_assigned_view_is_as_if_the_sampler_had_always_had_it(select, where):
    random, buffer = np.random.default_rng(0), rb.Buffer(23)
    sampler = rb.Sampler(buffer, select, where=where)
    always = [rb.Sampler(buffer, select, view, where=where) for view in VIEWS]
    for _ in range(60):
        write(buffer, random)
        sampler.view = (twin := always[random.integers(len(VIEWS))]).view
        if random.random() < 0.5:
            write(buffer, random)
        assert sampler.select == twin.select
        ids = sampler.ids
        assert np.array_equal(ids, twin.ids)
        assert np.array_equal(sampler.priorities(buffer.ids), twin.priorities(buffer.ids))
        if len(ids):
            assert sampler.read(ids) == twin.read(ids) == always[0].read(ids, view=twin.view)
            assert set(sampler.sample(20).id) <= set(ids)
        chosen, errors = random.choice(buffer.ids, 3), random.random(3) * 5
        for each in (sampler, *always):
            each.update_priorities(chosen, errors)


def test_reading_with_a_view_goes_by_its_steps_and_leaves_the_sampler_alone():
    sampler = rb.Sampler(buffer_of(5), view=rb.Sequence(3), reward=2.0, seed=0)
    twin = copy.deepcopy(sampler)
    assert sampler.read([3, 4], view=rb.Transition(2, 0.5)).reward.tolist() == [3, 2]
    with pytest.raises(rb.InputError, match=r"step 2 has no row: Sequence\(length=4"):
        sampler.read([2], view=rb.Sequence(4))
    assert sampler.sample(9) == twin.sample(9)


@pytest.mark.parametrize("bad", [None, rb.Transition, "view", rb.Uniform()])
def test_what_is_not_a_view_changes_nothing(bad):
    sampler = rb.Sampler(buffer_of(5), view=rb.Sequence(3))
    for target in (sampler, rb.Mix({"a": sampler})):
        with pytest.raises(rb.InputTypeError, match="view must be"):
            target.view = bad
        assert target.view == rb.Sequence(3) and target.sample(2).obs.shape == (2, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": ["cost"]}, "cost"),
        ({"next_fields": ["cost"]}, "cost"),
        ({"chunk": True}, "chunk_mask"),
    ],
)
def test_a_view_that_does_not_suit_one_source_changes_none(options, message):
    add_episode(suits := rb.Buffer(9), 0, 9, cost=1.0)
    add_episode(other := rb.Buffer(9), 0, 9, chunk_mask=True)
    samplers = {"a": rb.Sampler(suits, fields=["*"]), "b": rb.Sampler(other)}
    view = rb.Transition(2, 0.9, next_action=True, **options)
    for target in (samplers["b"], rb.Mix(samplers)):
        with pytest.raises(rb.InputError, match=message):
            target.view = view
    with pytest.raises(rb.InputError, match=message):
        samplers["b"].read([0], view=view)
    assert all(sampler.view == rb.Transition() for sampler in samplers.values())
    assert "discount" not in samplers["b"].sample(3)


def test_a_view_whose_rows_lack_a_transformed_field_is_refused():
    sampler = rb.Sampler(buffer_of(5), transform={"next_obs": lambda obs: obs})
    with pytest.raises(rb.InputError, match="transform names 'next_obs'"):
        sampler.view = rb.Timesteps(2)
    assert "next_obs" in sampler.sample(1)


def test_an_assigned_beta_is_as_if_it_were_passed_with_every_batch():
    sampler = rb.Sampler(buffer_of(9), rb.Prioritized(beta=0.4), seed=0)
    sampler.update_priorities(np.arange(9), np.arange(1, 10))
    twin, sampler.beta = copy.deepcopy(sampler), 0.9
    for bad in (-1, float("nan"), None, "1"):
        with pytest.raises(rb.ReplayError, match="beta must"):
            sampler.beta = bad
    assert sampler.beta == sampler.select.beta == 0.9
    assert sampler.sample(20) == twin.sample(20, beta=0.9)


def test_beta_needs_priorities():
    sampler = rb.Sampler(buffer_of(3))
    for target in (sampler, rb.Mix({"a": sampler})):
        assert target.beta is None
        with pytest.raises(rb.InputError, match="beta needs Prioritized"):
            target.beta = 0.5


def test_an_open_epoch_keeps_its_steps_and_takes_the_new_view():
    sampler = rb.Sampler(buffer_of(10), seed=0)
    first = next(epoch := sampler.epoch(2))
    sampler.view = rb.Sequence(3)
    rest = list(epoch)
    assert all(batch.obs.shape[1:] == (3,) for batch in rest)
    assert sorted(np.concatenate([b.id for b in rest])) == sorted(set(range(8)) - set(first.id))


def mix_of(select=None, view=None, shares=None):
    buffers = {"a": buffer_of(4, 6), "b": buffer_of(8, first=500)}
    return rb.Mix({n: rb.Sampler(b, select, view) for n, b in buffers.items()}, shares, seed=0)


@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_mix_follows_its_sources_views(view):
    whole, one_by_one, always = mix_of(), mix_of(), mix_of(view=view)
    reader = mix_of()
    for mix in (whole, one_by_one):
        mix.read(mix.ids[:1])  # which keeps the fields of the source that gives no rows
    whole.view = view
    for sampler in one_by_one.samplers.values():
        sampler.view = view
    assert whole.view == one_by_one.view == view
    batch = always.sample(12)
    assert whole.sample(12) == one_by_one.sample(12) == batch
    for ids in (batch.id, batch.id[batch.source == 0]):
        assert whole.read(ids) == always.read(ids) == reader.read(ids, view=view)


def test_a_mix_refuses_to_draw_while_its_sources_disagree():
    mix = mix_of(rb.Prioritized(), rb.Sequence(3, pad="zeros"), "priority")
    a, b = mix.samplers.values()
    a.view = rb.Sequence(2, burn_in=1, pad="zeros")
    for _ in range(2):
        with pytest.raises(rb.InputError, match="differ in burn_in"):
            mix.sample(4)
    b.view, a.beta = a.view, 0.8
    assert mix.beta is None
    with pytest.raises(rb.InputError, match="needs one beta"):
        mix.sample(4)
    mix.beta = 0.9
    assert a.beta == b.beta == 0.9 and mix.sample(4).obs.shape == (4, 3)


def test_a_mix_refuses_to_fold_a_field_in_only_one_source():
    add_episode(buffer := rb.Buffer(9), 0, 9, cost=1.0)
    mix = rb.Mix({name: rb.Sampler(buffer, view=rb.Transition(2, 0.5)) for name in "ab"})
    mix.samplers["a"].view = rb.Transition(2, 0.5, fold=["cost"])
    for call in (lambda: mix.sample(4), lambda: mix.read(mix.ids), lambda: next(mix.epoch(4))):
        with pytest.raises(rb.InputError, match="differ in fold"):
            call()


def test_a_batch_has_one_view_even_if_it_is_assigned_between_two_sources():
    def assign(steps):
        mix.view = rb.Sequence(2, burn_in=1)
        return steps.reward

    samplers = {n: rb.Sampler(buffer_of(9), view=rb.Sequence(3), reward=assign) for n in "ab"}
    batch = (mix := rb.Mix(samplers)).sample(20)
    assert np.array_equal(batch.step_id[:, 1], batch.id)


def test_a_drawing_thread_never_gets_the_steps_of_one_view_in_the_rows_of_another():
    sampler = rb.Sampler(buffer_of(6, 6), rb.Prioritized(), rb.Sequence(2))
    batches = []
    thread = threading.Thread(target=lambda: batches.extend(sampler.sample(8) for _ in range(2000)))
    thread.start()
    while thread.is_alive():
        sampler.view = rb.Sequence(7 - sampler.view.length)
    assert len(batches) == 2000 and all(batch.mask.all() for batch in batches)


def built(view=rb.Transition(5, 0.9), **options):  # noqa: B008
    return rb.Sampler(rb.Buffer(30), rb.Prioritized(**options), view, seed=0)


def annealed(view):
    sampler = built()
    add_episode(sampler.buffer, 0, 20, None, cost=1.0)
    sampler.update_priorities(np.arange(20), np.linspace(0.1, 0.5, 20))
    sampler.view, sampler.beta = view, 0.7
    sampler.reset_highest()
    return sampler


def going_on(sampler):
    add_episode(sampler.buffer, 20, 5, cost=2.0)
    return sampler.sample(50)


@pytest.mark.parametrize("view", [*VIEWS[1:-1], rb.Transition(2, 0.5, fold=["cost"])], ids=str)
def test_an_annealed_sampler_resumes_with_the_same_batches(tmp_path, view):
    rb.save(sampler := annealed(view), tmp_path)
    unpickled, moved_on = pickle.loads(pickle.dumps(sampler)), annealed(rb.Sequence(4))
    expected = going_on(sampler)
    for target in (built(), built(view, beta=0.7), moved_on):
        rb.restore(target, tmp_path)
        assert (target.view, target.beta) == (view, 0.7)
        assert going_on(target) == expected
    rb.save(unpickled, tmp_path)  # it still knows how it was built
    rb.restore(target := built(), tmp_path)
    assert going_on(target) == going_on(unpickled) == expected


def test_a_view_with_nested_settings_is_restored(tmp_path):
    view = LeRobotView({"action": [0, 0.1]}, fps=10)
    rb.save(sampler := annealed(view), tmp_path)
    rb.restore(resumed := built(), tmp_path)
    assert resumed.view == view and going_on(resumed) == going_on(sampler)


def test_restoring_undoes_an_assignment(tmp_path):
    rb.save(built(), tmp_path)
    rb.restore(sampler := annealed(rb.Sequence(2)), tmp_path)
    assert (sampler.view, sampler.beta) == (rb.Transition(5, 0.9), 0.4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": rb.Transition(4, 0.9)}, "view.n_step is 5 in the checkpoint, but 4"),
        ({"beta": 0.5}, "select.beta is 0.4"),
        ({"alpha": 1}, "select.alpha"),
        ({"floor": 1}, "select.floor"),
    ],
)
def test_a_target_that_was_never_like_the_saved_sampler_is_refused(tmp_path, options, message):
    rb.save(annealed(rb.Transition(3, 0.99)), tmp_path)
    with pytest.raises(rb.InputError, match=message):
        rb.restore(target := built(**options), tmp_path)
    assert len(target.buffer) == 0


def test_an_annealed_mix_resumes_with_the_default_selector_of_its_view(tmp_path):
    mix = mix_of()
    mix.view = rb.Episode()
    rb.save(mix, tmp_path)
    rb.restore(resumed := mix_of(), tmp_path)
    unpickled = pickle.loads(pickle.dumps(mix))
    assert resumed.sample(9) == unpickled.sample(9) == mix.sample(9)
    unpickled.view = rb.Transition()
    assert len(unpickled.ids) == 18


def test_a_manifest_has_only_the_first_releases_settings_unless_others_are_used(tmp_path):
    rb.save(built(rb.Sequence(2)), tmp_path)
    entry = json.loads((tmp_path / "manifest.json").read_text())["content"]["samplers"][0]
    assert set(entry) == {"settings", "generator", "highest_mass"}
    assert {name.rpartition(".")[2] for name in entry["settings"]} == {
        *("reward", "fields", "hindsight", "select", "alpha", "beta", "epsilon", "weights"),
        *("initial", "view", "length", "burn_in", "pad", "stride", "obs_steps"),
    }
