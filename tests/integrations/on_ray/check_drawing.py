"""Shards of unequal size and priority, beside one buffer that holds the same steps."""

import numpy as np
import pytest
from helpers import add_episode, add_goal_episode, assert_drawn_as, chi_square, sparse_reward

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay

SIZES, SCALES = (4, 12, 30), (9.0, 3.0, 1.0)
SELECT = rb.Prioritized(alpha=0.8, beta=0.7, epsilon=0.01, initial="error")
VIEW = rb.Transition(n_step=3, gamma=0.9, one_step=True)


def fill(target, shard, with_errors=True):
    """Shard k's observations start at 100 * k, and each action equals its observation."""
    obs = 100.0 * shard + np.arange(SIZES[shard])
    ends = np.arange(len(obs)) == len(obs) - 1
    extras = {"error": SCALES[shard] * (1 + obs % 4)} if with_errors else {}
    target.extend(obs, obs.astype(int), obs / 10, obs + 1, ends, ~ends & False, **extras)


def filled(select, shards=3, **options):
    """A sharded replay, and a sampler of one buffer with the same steps."""
    replay, whole = ShardedReplay([40] * shards, select, VIEW, seed=0, **options), rb.Buffer(200)
    for shard in range(shards):
        with replay.writer() as writer:
            fill(writer, shard)
        fill(whole, shard)
    return replay, rb.Sampler(whole, select, VIEW, seed=0)


def masses(whole):
    steps = whole.buffer.read()
    return dict(zip(steps.action.tolist(), (steps.error + 0.01) ** 0.8, strict=True))


def by_action(batch, field):
    return dict(zip(batch.action.tolist(), batch[field].tolist(), strict=True))


def assert_same_weights(ours, theirs):
    ours, theirs = by_action(ours, "weight"), by_action(theirs, "weight")
    assert ours == pytest.approx(theirs, rel=1e-5) and len(set(ours.values())) > 1


def demos(select):
    buffer = rb.Buffer(10)
    for at in range(6):
        add_episode(buffer, 900 + 10 * at, 1, error=5.0 * (at + 1))
    return rb.Sampler(buffer, select, VIEW)


@pytest.fixture(scope="module")
def pair():
    replay, whole = filled(SELECT)
    with replay:
        yield replay, whole


def test_draws_follow_one_buffers_distribution(pair):
    replay, whole = pair
    drawn = np.concatenate([replay.sample(500).action for _ in range(60)])
    exact = masses(whole)
    assert_drawn_as(drawn, exact)
    # The test can tell this from a split that is even, or by size.
    totals = [sum(mass for at, mass in exact.items() if at // 100 == k) for k in range(3)]
    for shares in ((1, 1, 1), SIZES):
        wrong = {at: mass / totals[at // 100] * shares[at // 100] for at, mass in exact.items()}
        assert chi_square(drawn, wrong) < 1e-9
    # Nor are rows grouped by shard: the first rows of batches follow it too.
    assert_drawn_as(drawn.reshape(60, 500)[:, :50].ravel(), exact)


def test_rows_and_weights_are_one_buffers(pair):
    replay, whole = pair
    assert_same_weights(replay.sample(5000), whole.sample(5000))
    assert_same_weights(replay.sample(5000, beta=0.2), whole.sample(5000, beta=0.2))
    batch = replay.sample(7)
    mass = np.array([masses(whole)[at] for at in batch.action])
    assert batch.weight == pytest.approx((mass.min() / mass) ** 0.7, rel=1e-5)
    assert batch.weight.dtype == np.float32
    plain_ids = by_action(whole.buffer.read(), "id")
    expected = whole.read([plain_ids[at] for at in batch.action])
    expected.id = batch.id
    assert replay.read(batch.id) == expected
    assert {name: batch[name] for name in expected} == expected
    assert isinstance(batch.one_step, rb.Batch) and batch.obs.flags.writeable
    assert replay.read([]).size == 0


@pytest.mark.parametrize("shares", ["priority", {"demo": 1, "online": 3}])
def test_a_mix_with_demonstrations_is_as_with_one_buffer(pair, shares):
    ours, theirs = (rb.Mix({"demo": demos(SELECT), "online": s}, shares, seed=1) for s in pair)
    batch = ours.sample(30_000)
    assert_same_weights(batch, theirs.sample(30_000))
    assert ((batch.action >= 900) == (batch.source == 0)).all()
    if shares == "priority":
        assert_drawn_as(batch.action, {**masses(pair[1]), **masses(ours.samplers["demo"])})
    else:
        assert (batch.source == 0).sum() == 7500
    assert (ours.read(batch.id[:50]).action == batch.action[:50]).all()
    only_demos = batch.id[batch.source == 0][:3]
    assert ours.read(only_demos).keys() == ours.read(batch.id[:50]).keys()
    assert ours.update_priorities(batch.id[:50], batch.error[:50]) == 50


def test_bad_updates_change_nothing(pair):
    replay, whole = pair
    ids = replay.sample(100).id
    for bad in (np.nan, np.inf, 1e300):
        with pytest.raises(rb.ReplayError, match=r"errors\[99\].*no priority was changed"):
            replay.update_priorities(ids, [50.0] * 99 + [bad])
    for stranger in (3, -2, ids[0] + 1000, ids[0] + 2**40, ids[0] + 2**52, ids[0] | 3 << 38):
        with pytest.raises(rb.ReplayError, match="not from this replay's batches"):
            replay.update_priorities([*ids, stranger], np.full(101, 50.0))
    with pytest.raises(rb.ReplayError, match="one for each id"):
        replay.update_priorities(ids, [1.0, 2.0])
    assert_same_weights(replay.sample(5000), whole.sample(5000))


def test_rows_are_written_into_an_earlier_batch(pair):
    replay = pair[0]
    out = replay.sample(32).to_torch()
    obs, before = out.obs, out.obs.clone()
    assert replay.sample(32, out=out).obs is obs and not obs.equal(before)
    assert obs.tolist() == replay.read(out.id).obs.tolist()
    with pytest.raises(rb.InputError, match="batch_size is 8"):
        replay.sample(8, out=out)


def test_what_cannot_be_done_says_so(pair, tmp_path):
    replay = pair[0]
    with pytest.raises(rb.ReplayError, match="'online'.*ShardedReplay"):
        rb.save(rb.Mix({"online": replay}), tmp_path)
    with pytest.raises(rb.ReplayError, match="cannot be Prioritized"):
        replay.epoch(4)
    with pytest.raises(rb.ReplayError, match="needs a path"):
        replay.save()


def test_updates_and_the_highest_priority_reach_every_shard():
    select = rb.Prioritized(alpha=0.8, beta=0.7, weights="buffer")
    replay, whole = filled(select, shards=2)
    mixes = [
        rb.Mix({"demo": demos(select), "online": s}, "priority", seed=0) for s in (replay, whole)
    ]
    with replay:
        # First a step of shard 0 becomes the highest, and then a demonstration.
        for start, top, error in ((500, 2, 20.0), (600, 910, 40.0)):
            with replay.writer(shard=1) as writer:
                for mix, sink in zip(mixes, (writer, whole.buffer), strict=True):
                    batch = mix.sample(2000)
                    errors = np.where(batch.action == top, error, 2 + batch.action % 7)
                    assert mix.update_priorities(batch.id, errors) == 2000
                    add_episode(sink, start, 2, error=0.0)
            assert_same_weights(batch := mixes[0].sample(5000), mixes[1].sample(5000))
            weights = by_action(batch, "weight")
            assert weights[start] == pytest.approx(weights[top]) != weights[3]
        weights = by_action(whole.sample(5000), "weight")
        for _ in range(10):  # a lone row is weighed against the least of all the shards
            row = replay.sample(1)
            assert row.weight[0] == pytest.approx(weights[row.action[0]], rel=1e-5)


def test_uniform_shards_are_split_by_eligible_steps():
    view = rb.Sequence(4, burn_in=1)
    with ShardedReplay([5, 30], view=view, fields=["obs", "state", "episode"], seed=0) as replay:
        assert not replay.can_sample()
        with pytest.raises(rb.ReplayError, match="nothing to sample: the buffer is empty"):
            replay.sample(1)
        for start, length in ((0, 8), (100, 12)):
            with replay.writer() as writer:
                add_episode(writer, start, length, state=0.0)
        starts = [3, 4, *range(100, 109)]
        assert len(replay) == 17 and [shard.steps for shard in replay.status()] == [5, 12]
        batch = replay.sample(5000)
        assert_drawn_as(batch.obs[:, 1], dict.fromkeys(starts, 1))
        assert ((batch.step_id == -1) == ~batch.mask).all()
        assert (batch.step_id[:, 1] == batch.id).all() and len(set(batch.episode[:, 1])) == 2

        seen = np.concatenate([rows.obs[:, 1] for rows in replay.epoch(4)]).tolist()
        assert sorted(seen) == starts != seen

        with pytest.raises(rb.ReplayError, match="shard 0: 'other' cannot be updated"):
            replay.update(batch.step_id, other=batch.obs)
        errors = np.where(batch.mask, 1.0, np.nan)
        assert replay.update_priorities(batch.step_id, errors) == batch.mask.sum() < errors.size
        assert replay.update(batch.step_id, state=-batch.obs) == batch.mask.sum()
        assert (replay.read(batch.id).state == -batch.obs).all()

        evicted = batch.id[batch.obs[:, 1] == 3][:1]
        with replay.writer(shard=0) as writer:
            add_episode(writer, 200, 5, state=0.0)
        assert replay.update_priorities(evicted, [1.0]) == 0
        with pytest.raises(rb.ReplayError, match="shard 0: "):
            replay.read(evicted)


def test_episodes_hindsight_and_callbacks_run_in_the_shards(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()  # too long for a socket, so the relay is a thread
    monkeypatch.setattr("tempfile.tempdir", str(folder))

    def doubled(action):
        if (action == 666).any():
            raise ZeroDivisionError("from the transform")
        return 2 * action

    options = {"hindsight": rb.Hindsight(sparse_reward), "transform": {"action": doubled}}
    with ShardedReplay(100, view=rb.Episode(), prefetch=1, seed=0, **options) as replay:
        for start, length in ((0, 2), (100, 5)):
            with replay.writer() as writer:
                add_goal_episode(writer, start, length)
        widths = set()
        for size in [1, 2, 3] * 10:
            batch = replay.sample(size)
            achieved, lengths = batch.obs["achieved_goal"][..., 0], batch.mask.sum(axis=1)
            assert (lengths == np.where(achieved[:, 0] == 0, 2, 5)).all()
            assert (batch.action == 2 * achieved).all() and batch.mask.shape[1] == lengths.max()
            ahead = batch.obs["desired_goal"][:, 0, 0] - achieved[:, 0]
            assert ((ahead > 0) & (ahead <= lengths) == batch.relabeled).all()
            widths.add(batch.mask.shape[1])
        assert widths == {2, 5}
        with replay.writer() as writer:
            add_goal_episode(writer, 666, 1)
        with pytest.raises(ZeroDivisionError, match="from the transform"):
            [replay.sample(100) for _ in range(4)]


def test_chunks_folds_and_next_fields_are_one_buffers(uniform):
    view = rb.Transition(3, 0.9, one_step=True, chunk=True, fold=["error"], next_fields=["error"])
    whole = rb.Buffer(20)
    replay = uniform
    for shard in range(2):
        with replay.writer() as writer:
            fill(writer, shard)
        fill(whole, shard)
    replay.view = view
    batch, ids = replay.sample(50), by_action(whole.read(), "id")
    expected = rb.Sampler(whole, view=view).read([ids[at] for at in batch.action[:, 0]])
    expected.id = batch.id
    assert batch == expected == replay.read(batch.id) and batch.next.error.any()


def test_filters_and_weights_span_the_shards_and_follow_updates():
    where = [rb.Initial(6), {"error": [2, 3, 4, 6, 9, 18]}]
    replay, whole = filled(rb.Weighted("error"), where=where)
    steps = whole.buffer.read()
    passing = (steps.action % 100 < 6) & np.isin(steps.error, where[1]["error"])
    weights = dict(zip(steps.action[passing].tolist(), steps.error[passing], strict=True))
    with replay:
        batch = replay.sample(20_000)
        assert_drawn_as(batch.action, weights)
        assert "weight" not in batch
        ids = [batch.id[batch.action == action][0] for action in (1, 202)]
        with pytest.raises(rb.InputError, match="error is -1.0, which cannot be a step's weight"):
            replay.update(ids, error=[2.0, -1.0])
        with replay.writer() as writer, pytest.raises(rb.InputError, match="a step's weight"):
            writer.add(0.0, 0, 0.0, 1.0, True, False, error=-2.0)
        replay.update(ids, error=[5.0, 18.0])
        del weights[1]
        assert_drawn_as(replay.sample(20_000).action, {**weights, 202: 18})


def test_a_filter_on_a_field_that_cannot_match_says_so():
    with ShardedReplay(10, where={"error": "high"}, shards=1) as replay:
        with replay.writer() as writer:
            fill(writer, 0)
        with pytest.raises(rb.InputError, match="'error' holds numbers"):
            replay.sample(1)
