"""Assigned views and beta, masses and distinct draws, over shards."""

import os
import signal

import numpy as np
import pytest
from helpers import add_episode, assert_drawn_as, wait_until

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay


def write(replay, shard, start, length):
    with replay.writer(shard=shard) as writer:
        add_episode(writer, start, length)


@pytest.mark.filterwarnings("ignore:shard 0")
def test_views_beta_and_masses_reach_the_shards_and_outlast_them(tmp_path):
    arguments = (100, rb.Prioritized(1, epsilon=0, floor=0.125), rb.Transition(3, 0.5))
    options = {"checkpoints": tmp_path / "own", "checkpoint_every": 1e6, "prefetch": 2}
    with ShardedReplay(*arguments, **options) as replay:
        write(replay, 0, 0, 5)
        ids = replay.ids
        for errors in ([90] * 5, [0, 0.25, 0.25, 0.5, 0.25]):
            replay.update_priorities(ids, errors)
        replay.sample(8)
        replay.reset_highest()
        write(replay, 1, 100, 3)
        ids, masses = replay.ids, [0.125, 0.25, 0.25, 0.5, 0.25, 0.5, 0.5, 0.5]
        assert replay.priorities([*ids, -1]).tolist() == [*masses, 0]
        replay.save()

        with pytest.raises(rb.InputError, match="cost"):
            replay.view = rb.Transition(2, 0.5, fold=["cost"])
        assert replay.read(ids[:1]).reward == 1.75
        assert replay.read(ids[:1], view=rb.Transition(2, 0.5)).reward == 1.5
        assert replay.read(ids[[0, 7]], view=rb.Episode()).mask.sum(axis=1).tolist() == [5, 3]
        with pytest.raises(rb.InputError, match="cannot be Prioritized"):
            replay.sample(2, replace=False)

        replay.sample(2000)  # so that rows of the old view are on their way
        replay.view, replay.beta = rb.Sequence(3), 1
        batch = replay.sample(2000)
        assert_drawn_as(batch.obs[:, 0], {0: 1, 1: 2, 2: 2, 100: 4})
        assert np.array_equal(batch.weight, 0.125 / replay.priorities(batch.id))

        os.kill(replay.status()[0].pid, signal.SIGKILL)
        wait_until(lambda: replay.status()[0].restarts)
        assert replay.read(replay.ids).obs[:, 0].tolist() == [0, 1, 2, 100]

        replay.save()
        replay.save(tmp_path / "copy")
        replay.view, replay.beta = rb.Transition(), 0.1
        replay.restore(tmp_path / "copy")
        assert (replay.view, replay.beta) == (rb.Sequence(3), 1)
        assert replay.sample(4).obs.shape == (4, 3)
    with ShardedReplay(*arguments, **options, resume=True) as replay:
        assert (replay.view, replay.beta) == (rb.Sequence(3), 1)
        write(replay, 0, 200, 3)
        assert replay.priorities(replay.ids).tolist() == [0.125, 0.25, 0.25, 0.5, 0.5]


def test_distinct_rows_are_chosen_as_from_one_buffer(uniform):
    replay = uniform
    write(replay, 0, 0, 1)
    write(replay, 1, 1, 2)
    pairs = np.array([replay.sample(2, replace=False).action for _ in range(90)])
    assert_drawn_as(pairs @ [10, 1], dict.fromkeys([1, 2, 10, 12, 20, 21], 1))
    with pytest.raises(rb.NothingToSampleError, match="needs 4 different steps, but only 3"):
        replay.sample(4, replace=False)

    add_episode(local := rb.Buffer(3), 3, 3)
    mix = rb.Mix({"shards": replay, "local": rb.Sampler(local)})
    assert sorted(mix.sample(6, replace=False).action) == list(range(6))
    mix.view = rb.Episode()
    assert sorted(mix.read(mix.ids).mask.sum(axis=1)) == [1, 2, 3]
