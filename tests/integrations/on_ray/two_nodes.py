"""A cluster of two nodes on loopback loses one, and recovers. `make test-nodes` runs it."""

import contextlib
import runpy

import numpy as np
import pytest
import ray
from helpers import ROOT, assert_drawn_as, wait_until

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay

node = runpy.run_path(str(ROOT / "examples" / "local_ray.py"))["node"]


def write(writer, start, stop):
    """All observations are equal, so nothing but a cut keeps steps from joining."""
    for step in range(start, stop):
        writer.add(0.0, step, 0.0, 0.0, False, False)
    writer.flush()


def held(replay):
    return sorted(replay.read(replay.ids).action[:, 0].tolist())


def node_of(pid):
    (actor,) = (actor for actor in ray._private.state.actors().values() if actor["Pid"] == pid)
    return actor["Address"]["NodeID"]


def test_a_lost_nodes_shard_comes_back_on_its_replacement(tmp_path, warned):
    select, view = rb.Prioritized(alpha=1, beta=1, epsilon=0), rb.Sequence(3, pad="zeros")
    # Each node has room for one shard, so the lost one must wait for a new node.
    options = {"actor_options": {"num_cpus": 2}, "prefetch": 2, "seed": 0}
    options |= {"checkpoints": tmp_path, "checkpoint_every": 1e6}
    with contextlib.ExitStack() as stack:
        with node(cpus=2) as second:
            replay = stack.enter_context(ShardedReplay(1000, select, view, **options))
            far = [node_of(shard.pid) for shard in replay.status()].index(second)
            writer, neighbour = replay.writer(shard=far), replay.writer(shard=1 - far)
            write(neighbour, 100, 110)
            write(writer, 0, 10)
            replay.update_priorities(ids := replay.ids, 1 + replay.read(ids).action[:, 0] % 4)
            replay.save()
            write(writer, 10, 15)  # in no checkpoint
            early = replay.sample(1000)

        write(writer, 15, 20)
        assert warned(f"shard {far} is down, so this writer's episodes go on")
        assert [replay.sample(50).size for _ in range(5)] == [50] * 5
        assert warned(f"shard {far} is down (") and not replay.status()[far].up
        assert held(replay) == [*range(15, 20), *range(100, 110)]

        with node(cpus=2) as third:
            wait_until(lambda: replay.status()[far].up)
            assert node_of(replay.status()[far].pid) == third
            assert replay.status()[far][1:4] == (10, 1, 5)
            write(replay.writer(shard=far), 200, 205)  # they take the lost steps' local ids
            late = early.id[early.action[:, 0] < 100]
            assert replay.update_priorities(late, np.full(len(late), 1e6)) == 0

            masses = {step: 1 + step % 4 for step in (*range(10), *range(100, 110))}
            masses |= dict.fromkeys([*range(15, 20), *range(200, 205)], 4)
            assert held(replay) == sorted(masses)
            batch = [replay.sample(10_000) for _ in range(5)][-1]
            assert_drawn_as(batch.action[:, 0], masses)
            assert batch.weight == pytest.approx([1 / masses[at] for at in batch.action[:, 0]])
            assert (np.diff(batch.action)[batch.mask[:, 1:]] == 1).all()
