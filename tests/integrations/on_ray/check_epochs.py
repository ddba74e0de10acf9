"""Numbered epochs over shards."""

import numpy as np
from helpers import add_goal_episode, sparse_reward

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay


def achieved(batches):
    return [int(goal) for batch in batches for goal in batch.obs["achieved_goal"][:, 0]]


def test_ranks_cover_the_shards_and_resume(tmp_path):
    hindsight = rb.Hindsight(sparse_reward, goals=1)
    with ShardedReplay([13, 30], hindsight=hindsight, seed=4) as replay:
        for shard, length in enumerate((13, 20)):
            with replay.writer(shard=shard) as writer:
                add_goal_episode(writer, 100 * shard, length)

        def epoch(rank, source=replay, **options):
            return source.epoch(4, number=1, rank=rank, world_size=2, **options)

        first, second = list(epoch(0)), list(epoch(1))
        assert len(first) == len(second) == len(epoch(0)) == 5
        assert set(seen := achieved(first + second)) == {*range(13), *range(100, 120)}
        assert len(seen) == 34 and any(batch.relabeled.any() for batch in first)
        replay.sample(50)
        assert list(epoch(0, start=2)) == first[2:]

        replay.save(tmp_path)
        replay.restore(tmp_path)  # which gives the steps new ids
        for found, expected in zip(epoch(1), second, strict=True):
            assert found == {**expected, "id": found.id}

        local = rb.Buffer(3)
        add_goal_episode(local, 500, 3)
        mix = rb.Mix({"shards": replay, "local": rb.Sampler(local)}, {"shards": 3, "local": 1})
        batches = [*epoch(0, mix), *epoch(1, mix)]
        assert sorted(goal for goal in achieved(batches) if goal < 500) == sorted(set(seen))
        assert np.bincount(batches[0].source).tolist() == [3, 1]

        waiting = epoch(0, drop_last=True)
        with replay.writer(shard=0) as writer:
            add_goal_episode(writer, 200, 13)
        batches = list(waiting)
        assert [batch.size for batch in batches] == [4] * 4 and min(achieved(batches)) >= 100
