"""`transform=` as one function of a Batch."""

import pickle

import numpy as np
import pytest
from helpers import add_goal_episode, buffer_of

import replaybank as rb


def relative(batch):
    return {"action": batch.action - batch.obs + 1, "moved": batch.next_obs - batch.obs}


def goals():
    buffer = rb.Buffer(3)
    add_goal_episode(buffer, 0, 3)
    return buffer


@pytest.mark.parametrize("view", [rb.Transition(), rb.Sequence(2)])
def test_it_changes_and_adds_fields(view):
    buffer = buffer_of(4, 3)
    plain = rb.Sampler(buffer, rb.Prioritized(), view, seed=0)
    sampler = rb.Sampler(buffer, rb.Prioritized(), view, transform=relative, seed=0)
    copy, expected = pickle.loads(pickle.dumps(sampler)), plain.sample(9)
    ones = np.ones_like(expected.obs)
    assert sampler.sample(9) == {**expected, "action": ones, "moved": ones} == copy.sample(9)


def test_it_may_return_the_whole_batch():
    def double(batch):
        batch.reward = batch.reward * 2
        return batch

    sampler = rb.Sampler(buffer_of(3), None, rb.Sequence(2), transform=double, fields=["reward"])
    batch = sampler.read([1])
    assert batch.reward.tolist() == [[2, 2]] and batch.step_id.tolist() == [[1, 2]]


def test_dotted_names_change_parts_and_nothing_else_does():
    def shift(batch):
        batch.obs["desired_goal"] = None
        batch.id[:] = 0
        return {
            f"{key}.achieved_goal": batch[key]["achieved_goal"] + 10 for key in ("obs", "next_obs")
        }

    batch = rb.Sampler(goals(), transform=shift).read([2])
    assert (batch.obs["achieved_goal"], batch.next_obs["achieved_goal"]) == (12, 13)
    assert batch.obs["desired_goal"] == -1 and batch.id == 2


def test_results_are_copied():
    kept = np.zeros(1)
    batch = rb.Sampler(buffer_of(3), transform=lambda batch: {"action": kept}).read([2])
    kept += 1
    assert batch.action == 0


@pytest.mark.parametrize(
    ("view", "names", "forgotten"),
    [
        (rb.Transition(), ["obs"], "next_obs"),
        (rb.Transition(), ["obs.desired_goal", "next_obs.achieved_goal"], "next_obs.desired_goal"),
        (rb.Transition(next_action=True), ["action"], "next_action"),
        (rb.Transition(2, 0.9, one_step=True), ["reward"], "one_step.reward"),
        (rb.Transition(2, 0.9, one_step=True), ["obs", "next_obs", "one_step"], None),
        (rb.Transition(), ["obs", "next_obs.achieved_goal"], None),
        (rb.Transition(), ["next_obs", "action"], None),
    ],
)
def test_it_warns_once_of_a_twin_that_was_left_as_it_was(view, names, forgotten, recwarn):
    def same(batch):
        parts = {name: name.partition(".") for name in names}
        return {name: batch[a][b] if b else batch[a] for name, (a, _, b) in parts.items()}

    sampler = rb.Sampler(goals(), view=view, transform=same)
    sampler.sample(2), sampler.sample(2)
    assert [f"but not {forgotten!r}" in str(own.message) for own in recwarn] == [True] * bool(
        forgotten
    )


def spoil(batch):
    batch.reward[0] = np.nan
    return {}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda batch: None, "must return a dict"),
        (lambda batch: batch.action, "must return a dict"),
        (lambda batch: {0: batch.action}, "must return a dict"),
        (lambda batch: batch[::-1], "'id' cannot be transformed"),
        (lambda batch: {"weight": batch.reward}, "'weight' cannot be transformed"),
        (lambda batch: {"source": batch.reward}, "reserved"),
        (lambda batch: {"obs.typo": batch.reward}, "names 'obs.typo'"),
        (lambda batch: {"action": batch.action[:1]}, "keep the 2 rows"),
        (lambda batch: {"new": 1.0}, "keep the 2 rows"),
        (lambda batch: {"reward": batch.reward[:, None]}, "keep its shape"),
        (lambda batch: {"action": batch.action * np.nan}, "gave NaN"),
        (lambda batch: {"new": batch.action * np.nan}, "gave NaN"),
        (lambda batch: {"action": ["a", "b"]}, "must hold numbers"),
        (spoil, "gave NaN"),
    ],
)
def test_bad_results_are_refused(transform, message):
    with pytest.raises(rb.InputError, match=message):
        rb.Sampler(goals(), transform=transform).read([0, 1])


def test_its_own_error_passes_through_with_a_note():
    with pytest.raises(ZeroDivisionError) as raised:
        rb.Sampler(goals(), transform=lambda batch: 1 / 0).sample(1)
    assert "transform function" in raised.value.__notes__[0]


def test_text_goes_in_and_may_come_out():
    def prompt(batch):
        tasks = [f"please {task}" for task in batch.task]
        return {"task": tasks, "tokens": np.char.str_len(batch.task), "stream": batch.stream}

    buffer = buffer_of(1, 1)
    buffer.label([0, 1], task=["go", "stop"])
    batch = rb.Sampler(buffer, transform=prompt, fields=["task", "stream"]).read([1, 0])
    assert batch.task.tolist() == ["please stop", "please go"] and batch.tokens.tolist() == [4, 2]
    by_field = rb.Sampler(buffer, transform={"task": np.char.upper}, fields=["*", "task"])
    assert by_field.read([0]).task.tolist() == ["GO"]


def test_a_mix_keeps_its_fields_while_a_source_gives_no_rows():
    sources = {name: rb.Sampler(buffer_of(3), transform=relative) for name in ("a", "b")}
    mix = rb.Mix(sources, {"a": 0.5, "b": 0.5}, seed=0)
    batches = [mix.sample(size) for size in (1, 1, 1, 4)]
    assert all((batch.moved == 1).all() and (batch.action == 1).all() for batch in batches)
