"""Transition's chunk, fold, next_fields and timeouts; Sequence(next_action=); Episode(length=)."""

import itertools
import pickle

import numpy as np
import pytest

import replaybank as rb
from replaybank._nested import named_leaves

pytestmark = pytest.mark.filterwarnings("error")
GAMMA = 0.5
ENDS = ("terminated", "truncated", "cut", "terminated unknown", "truncated unknown")


def observation(at):
    return {"achieved_goal": np.float32([at % 3]), "desired_goal": np.float32([-1]), "at": at}


def played(capacity=48, **storage):
    """A buffer of two interleaved streams, some evicted, and each held step's episode from it."""
    rng, buffer = np.random.default_rng(0), rb.Buffer(capacity, **storage)
    ends, episodes = itertools.cycle(ENDS), [[], []]
    everything = list(episodes)
    for number in range(1, 61):
        stream = int(rng.integers(2))
        episode = episodes[stream]
        at = episode[-1]["next_at"] if episode else 100 * number
        end = next(ends) if rng.random() < 0.25 and number < 54 else ""
        step = {
            "at": at,
            "next_at": at + 1,
            "action": np.float32([number, -number]),
            "reward": float(number % 7),
            "terminated": end.startswith("terminated"),
            "truncated": end.startswith(("truncated", "cut")),
            "known": not end.endswith("unknown"),
            "cost": np.int16([number, 1]),
            "legal": rng.random(3) < 0.7,
        }
        step["id"] = buffer.add(
            observation(at),
            step["action"],
            step["reward"],
            observation(at + 1) if step["known"] else None,
            step["terminated"],
            end.startswith("truncated"),
            stream=stream,
            cost=step["cost"],
            legal=step["legal"],
        )
        episode.append(step)
        if end == "cut":
            buffer.cut(stream)
        if end:
            episodes[stream] = []
            everything.append(episodes[stream])
    onward = {step["id"]: episode[i:] for episode in everything for i, step in enumerate(episode)}
    return buffer, {step_id: onward[step_id] for step_id in buffer.ids.tolist()}


@pytest.fixture(scope="module")
def data():
    return played()


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def for_goal(steps, goal):
    """The steps as they would have been for another goal, as far as their outcomes are known."""
    changed = []
    for step in steps:
        won = step["next_at"] % 3 == goal
        ended = step["terminated"] or step["truncated"]
        changed.append(step | {"reward": won, "terminated": won, "truncated": ended and not won})
    return changed


def window(steps, view, most, relabeled=False):
    taken = []
    for step in steps[:most]:
        stops_before = relabeled or (step["truncated"] and view.timeouts == "bootstrap")
        if taken and not step["known"] and stops_before:
            break
        taken.append(step)
        if step["terminated"]:
            break
    last = taken[-1]
    return taken, last["terminated"] or (last["truncated"] and view.timeouts == "terminate")


def is_eligible(steps, view):
    taken, ended = window(steps, view, view.n_step)
    if view.next_action or view.next_fields:
        return len(steps) > len(taken) or ended
    return ended or taken[-1]["known"] or not view.require_next


def expected_row(steps, view, most, relabeled):
    taken, ended = window(steps, view, most, relabeled)
    last, after = taken[-1], None if ended else steps[len(taken) :][:1]
    row = {
        "reward": sum(GAMMA**i * step["reward"] for i, step in enumerate(taken)),
        "discount": 0 if ended or not last["known"] else GAMMA ** len(taken),
        "terminated": ended,
        "truncated": last["truncated"] and not ended,
        "next_obs.at": last["next_at"] if last["known"] else last["at"],
        "action": taken[0]["action"],
        "cost": taken[0]["cost"],
        "legal": taken[0]["legal"],
    }
    if view.chunk:
        row["action"] = [s["action"] for s in taken] + [[0, 0]] * (view.n_step - len(taken))
        row["chunk_mask"] = np.arange(view.n_step) < len(taken)
    if view.fold:
        row["cost"] = sum(GAMMA**i * step["cost"] for i, step in enumerate(taken))
    if view.next_fields:
        row["next.legal"] = after[0]["legal"] if after else [False] * 3
        row["next.cost"] = after[0]["cost"] if after else [0, 0]
    if view.next_action:
        row["next_action"] = after[0]["action"] if after else [0, 0]
    return row


CHOICES = {
    "n_step": (1, 3),
    "chunk": (False, True),
    "fold": ((), ["cost"]),
    "next_fields": ((), ["legal", "cost"]),
    "timeouts": ("bootstrap", "terminate"),
    "one_step": (False, True),
    "next_action": (False, True),
    "require_next": (True, False),
}
SAMPLERS = {
    "stored": {},
    "constant": {"reward": 2.0},
    "function": {"reward": lambda steps: np.full(steps.size, 2.0)},
    "hindsight": {"hindsight": rb.Hindsight(reached, terminated=reached)},
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_every_combination_gives_the_rows_of_a_plain_walk(data, kind):
    buffer, onward = data
    shortened = 0
    for choice in itertools.product(*CHOICES.values()):
        view = rb.Transition(gamma=GAMMA, **dict(zip(CHOICES, choice, strict=True)))
        batch = next(rb.Sampler(buffer, view=view, seed=0, **SAMPLERS[kind]).epoch(100))
        assert set(batch.id) == {i for i, steps in onward.items() if is_eligible(steps, view)}, view
        rows = []
        for at, step_id in enumerate(batch.id):
            steps, relabeled = onward[step_id], "relabeled" in batch and batch.relabeled[at]
            if "reward" in SAMPLERS[kind]:
                steps = [step | {"reward": 2.0} for step in steps]
            if relabeled:
                steps = for_goal(steps, batch.obs["desired_goal"][at, 0])
                shortened += steps[0]["terminated"] and len(steps) > 1
            row = expected_row(steps, view, view.n_step, relabeled)
            if view.one_step:
                first = expected_row(steps, view, 1, relabeled)
                names = ["reward", "discount", "terminated", "next_obs.at"]
                names += ["cost"] * bool(view.fold) + [f"next.{name}" for name in view.next_fields]
                row |= {f"one_step.{name}": first[name] for name in names}
            rows.append(row)
        found = dict(named_leaves(batch))
        for name in rows[0]:
            assert np.array_equal(found[name], [row[name] for row in rows]), (name, view)
        assert all(leaf.flags.c_contiguous for leaf in found.values())
    assert (shortened > 100) == (kind == "hindsight")


def test_chunks_are_those_of_q_chunking():
    """Its rows are runs of consecutive steps, of which those after an episode's end are invalid."""
    rng, size, horizon, gamma = np.random.default_rng(0), 300, 5, 0.9
    obs, actions, rewards = (rng.normal(size=(size + 1, n)).astype("f") for n in (3, 2, 1))
    ends = rng.random(size) < 0.1
    won = ends & (rng.random(size) < 0.5)
    next_obs = obs[1:] + ends[:, None]
    buffer = rb.Buffer(size)
    buffer.extend(obs[:-1], actions[:-1], rewards[:-1, 0], next_obs, won, ends & ~won)

    runs = np.lib.stride_tricks.sliding_window_view(np.arange(size), horizon)
    valid = ends[runs].cumsum(axis=1) - ends[runs] == 0
    whole = valid[:, -1]  # the critic's loss has only these rows
    returns = rewards[runs, 0] @ gamma ** np.arange(horizon)
    bootstraps = gamma**horizon * ~won[runs].any(axis=1)

    batch = rb.Sampler(buffer, view=rb.Transition(horizon, gamma, chunk=True)).read(runs[:, 0])
    assert 50 < whole.sum() < 250 and (bootstraps[whole] == 0).any()
    np.testing.assert_array_equal(batch.obs, obs[runs[:, 0]])
    np.testing.assert_array_equal(batch.chunk_mask, valid)
    np.testing.assert_array_equal(batch.action, actions[runs] * valid[..., None])
    np.testing.assert_array_equal(batch.next_obs[whole], next_obs[runs[whole, -1]])
    np.testing.assert_allclose(batch.reward[whole], returns[whole], atol=1e-6)
    np.testing.assert_allclose(batch.discount[whole], bootstraps[whole], rtol=1e-6)


ALL = rb.Transition(3, GAMMA, one_step=True, chunk=True, fold=["cost"], next_fields=["legal"])


def counting(steps=6, **extras):
    buffer = rb.Buffer(20)
    for t in range(steps):
        fields = {name: make(t) for name, make in extras.items()}
        buffer.add(t, t + 1, 1.0, t + 1, t == steps - 1, False, **fields)
    return buffer


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
def test_annotations_are_folded_and_followed_whatever_fields_are_gathered(options):
    buffer, _ = played()
    buffer.annotate("twice", lambda steps: {"cost": 2.0 * steps.cost, "other": steps.reward})
    view = rb.Transition(3, GAMMA, fold=["cost", "twice.cost"], next_fields=["twice.cost", "cost"])
    batch = rb.Sampler(buffer, view=view, fields=["obs"], seed=0, **options).sample(50)
    assert batch.keys() - {"relabeled"} == {"obs", "cost", "twice", "next", "discount", "id"}
    assert batch.twice.keys() == {"cost"}
    assert (batch.cost.dtype, batch.twice["cost"].dtype) == (np.float32, np.float64)
    np.testing.assert_array_equal(batch.twice["cost"], 2 * batch.cost)
    np.testing.assert_array_equal(batch.next.twice["cost"], 2 * batch.next.cost)


def test_nested_and_large_fields_are_chunked_and_folded_in_part():
    buffer = rb.Buffer(10, compress=True)
    for t in range(3):
        action = {"arm": np.full(5000, t + 1, np.uint8), "grip": (t + 1, 0.5)}
        buffer.add(t, action, 0.0, t + 1, t == 2, False, info={"hit": True, "speed": t + 7})
    view = rb.Transition(2, GAMMA, chunk=True, fold="info.hit")
    batch = rb.Sampler(buffer, view=view).read([0, 2])
    assert batch.action["arm"][..., -1].tolist() == [[1, 2], [3, 0]]
    assert batch.action["grip"][0].tolist() == [[1, 2], [3, 0]]
    assert batch.info["hit"].tolist() == [1.5, 1] and batch.info["speed"].tolist() == [7, 9]
    assert rb.Sampler(buffer, view=view, fields=["action.grip"]).read([0]).action.keys() == {"grip"}


def test_n_step_sizes_no_array_without_a_chunk():
    view = rb.Transition(2**31 - 1, 1.0, fold=["cost"], next_fields=["cost"], timeouts="terminate")
    assert rb.Sampler(counting(cost=float), view=view).read([0, 4]).cost.tolist() == [15, 9]


def test_a_fields_function_covers_its_counterparts_and_sees_padding():
    buffer = counting(cost=lambda t: 4.0, legal=lambda t: t + 1)
    plus = {name: (lambda values: values + 100) for name in ("action", "cost", "legal")}
    batch = rb.Sampler(buffer, view=ALL, transform=plus).read([0, 4])
    assert batch.action.tolist() == [[101, 102, 103], [105, 106, 100]]
    assert batch.cost.tolist() == [107, 106] and batch.one_step.cost.tolist() == [104, 104]
    assert batch.next.legal.tolist() == [104, 100]
    assert batch.one_step.next.legal.tolist() == [102, 106]

    own = {"next.legal": np.negative, **plus}
    batch = rb.Sampler(buffer, view=ALL, transform=own).read([0])
    assert (batch.legal, batch.next.legal, batch.one_step.next.legal) == (101, -4, -2)


def test_a_function_of_the_batch_can_change_next_fields_and_is_warned_if_it_forgets():
    buffer, view = counting(legal=lambda t: t + 1), rb.Transition(next_fields=["legal"])

    def both(batch):
        return {"legal": -batch.legal, "next.legal": -batch.next.legal}

    assert rb.Sampler(buffer, view=view, transform=both).read([0]).next.legal == -2
    sampler = rb.Sampler(buffer, view=view, transform=lambda batch: {"legal": -batch.legal})
    with pytest.warns(rb.ReplayWarning, match=r"changes 'legal' but not 'next\.legal'"):
        sampler.read([0])


def test_next_stays_a_batch_through_rows_and_pickles(data):
    batch = rb.Sampler(data[0], view=ALL, seed=0).sample(8)
    for made in (batch[:8], pickle.loads(pickle.dumps(batch))):
        np.testing.assert_array_equal(made.next.legal, batch.next.legal)
        np.testing.assert_array_equal(made.one_step.next.legal, batch.one_step.next.legal)


def test_stored_fields_called_next_or_chunk_mask_clash_only_when_written_over():
    buffer = counting(next=lambda t: {"legal": t}, chunk_mask=int, legal=int)
    batch = rb.Sampler(buffer, transform={"legal": np.negative}).read([2])
    assert type(batch.next) is type(batch[:1].next) is dict and batch.next["legal"] == 2
    for view in (rb.Transition(chunk=True), rb.Transition(next_fields=["legal"])):
        with pytest.raises(rb.InputError, match="would write over the stored field"):
            rb.Sampler(buffer, view=view)
    view = rb.Transition(chunk=True, next_fields=["legal"])
    batch = rb.Sampler(buffer, view=view, fields=["action"], reward=lambda s: s.reward).read([2])
    assert batch.chunk_mask.tolist() == [[True]] and batch.next.legal == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": ["reward"]}, "always folded"),
        ({"next_fields": ["obs.image"]}, "extra fields and annotations"),
        ({"fold": 3}, "list of field names"),
        ({"chunk": 5}, "True or False"),
        ({"timeouts": "ignore"}, "'bootstrap', 'terminate'"),
        ({"fold": ["score"]}, "is a label"),
        ({"next_fields": ["score"]}, "is a label"),
        ({"next_fields": ["legl"]}, "no field 'legl'"),
    ],
)
def test_bad_options_are_refused(options, message):
    buffer = counting()
    buffer.label(0, score=1.0)
    with pytest.raises(rb.ReplayError, match=message):
        rb.Sampler(buffer, view=rb.Transition(**options)).sample(1)


def test_a_mix_has_its_sources_rows_even_while_one_is_empty(data):
    demo, late = rb.Sampler(data[0], view=ALL), rb.Sampler(rb.Buffer(10), view=ALL)
    other = rb.Sampler(played(20)[0], view=ALL, transform={"next.legal": np.logical_not})
    mix = rb.Mix({"demo": demo, "other": other, "late": late}, seed=0)
    batch = mix.sample(16)
    for number, (name, ids) in enumerate(list(mix.split(batch.id).items())[:2]):
        mixed, own = batch[batch.source == number], mix.samplers[name].read(ids)
        assert rb.Batch({key: mixed[key] for key in own}, id=ids) == own
        assert mixed.next.legal.shape == (8, 3)


@pytest.mark.parametrize(
    "views",
    [
        (rb.Transition(2, GAMMA, chunk=True), rb.Transition(3, GAMMA, chunk=True)),
        (rb.Transition(2, GAMMA, fold=["cost"]), rb.Transition(2, GAMMA)),
        (rb.Episode(9), rb.Episode()),
    ],
)
def test_a_mix_whose_rows_would_not_be_alike_is_refused(data, views):
    with pytest.raises(rb.InputError, match="the sources differ in"):
        rb.Mix({str(at): rb.Sampler(data[0], view=view) for at, view in enumerate(views)})


def test_checkpoints_and_pickles_keep_the_options(tmp_path):
    sampler = rb.Sampler(played()[0], view=ALL, seed=0)
    rb.save(sampler, tmp_path / "saved")
    restored, copied = rb.Sampler(rb.Buffer(48), view=ALL), pickle.loads(pickle.dumps(sampler))
    rb.restore(restored, tmp_path / "saved")
    assert restored.sample(8) == copied.sample(8) == sampler.sample(8)
    with pytest.raises(rb.InputError, match=r"view\."):
        rb.restore(rb.Sampler(rb.Buffer(48), view=rb.Transition(3, GAMMA)), tmp_path / "saved")


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("pad", [None, "zeros", "edge"])
def test_each_real_step_of_a_sequence_has_its_next_action(data, kind, pad):
    buffer, onward = data
    view = rb.Sequence(3, burn_in=1, pad=pad, obs_steps=2, next_action=True)
    batch = next(rb.Sampler(buffer, view=view, seed=0, **SAMPLERS[kind]).epoch(100))
    usable = {i: min(3, len(steps) - (not steps[-1]["terminated"])) for i, steps in onward.items()}
    assert set(batch.id) == {i for i, count in usable.items() if count >= (1 if pad else 3)}
    if kind != "hindsight":
        assert batch.mask[:, 1:].sum(axis=1).tolist() == [usable[i] for i in batch.id]
    for at in zip(*batch.mask.nonzero(), strict=True):
        action = [0, 0] if batch.terminated[at] else onward[batch.step_id[at]][1]["action"]
        np.testing.assert_array_equal(batch.next_action[at], action)
    assert pad == "edge" or not batch.next_action[~batch.mask].any()


def test_episodes_have_one_length_and_a_longer_one_raises():
    view = rb.Episode(length=5)
    mix = rb.Mix({str(steps): rb.Sampler(counting(steps), view=view) for steps in (2, 5)})
    batch = mix.sample(2)
    assert sorted(batch.action.tolist()) == [[1, 2, 0, 0, 0], [1, 2, 3, 4, 5]]
    assert mix.samplers["2"].sample(1).step_id.tolist() == [[0, 1, -1, -1, -1]]
    with pytest.raises(rb.InputError, match=r"has 6 steps, more than Episode\(length=5\)"):
        rb.Sampler(counting(6), view=view).sample(1)
