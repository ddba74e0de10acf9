"""Shards that are killed, saved and restored."""

import contextlib
import os
import shutil
import signal
import time

import numpy as np
import pytest
from helpers import add_episode, wait_until

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay, ShardError


def count_up(writer, start, stop):
    """All observations are equal, so nothing but a cut keeps steps from joining."""
    for step in range(start, stop):
        writer.add(0.0, step, 0.0, 0.0, False, False)
    writer.flush()


def holding_restarts(path):
    """A transform that changes nothing, and that a shard cannot unpickle while this file exists."""

    def unpickle():
        while path.exists():
            time.sleep(0.01)
        return {}

    return type("Holding", (dict,), {"__reduce__": lambda _: (unpickle, ())})()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_killed_shard_comes_back_from_its_checkpoint(tmp_path, warned, prefetch):
    select, view = rb.Prioritized(alpha=1, beta=1), rb.Sequence(4, pad="zeros")
    options = {"prefetch": prefetch, "checkpoints": tmp_path, "checkpoint_every": 1e6, "seed": 0}
    # Ray can take as long to report a death as the restart takes, which would then go unseen.
    options["transform"] = holding_restarts(hold := tmp_path / "hold")
    with ShardedReplay(1000, select, view, **options) as replay:
        busy, idle, other = (replay.writer(shard=shard) for shard in (0, 0, 1))
        count_up(other, 1000, 1010)
        count_up(busy, 0, 10)
        count_up(idle, 500, 505)
        replay.save()
        count_up(busy, 10, 20)
        count_up(idle, 505, 510)
        early = replay.sample(2000)
        pid = replay.status()[0].pid
        count_up(busy, 20, 27)  # of which the client never hears
        hold.touch()
        os.kill(pid, signal.SIGKILL)

        # Sampling and writing go on without it.
        batches = [replay.sample(100) for _ in range(prefetch + 2)]
        assert len(warned("shard 0 is down (")) == 1 and (batches[-1].action[:, 0] >= 1000).all()
        assert all(batch.size == 100 for batch in batches)
        count_up(busy, 27, 35)

        hold.unlink()
        wait_until(lambda: replay.status()[0].up)
        assert len(warned("shard 0 came back from its checkpoint, and lost at least 22 steps")) == 1
        assert replay.status()[0][2:4] == (1, 22) and replay.status()[1][2:4] == (0, 0)

        # The lost steps' local ids are given out again, and late updates must not reach them.
        count_up(idle, 510, 540)
        late = early[early.action[:, 0] < 1000]
        assert replay.update_priorities(late.id, np.full(late.size, 1e6)) == 0
        assert replay.update(late.id, reward=np.ones(late.size)) == 0
        with pytest.raises(rb.ReplayError, match="before shard 0 was restarted"):
            replay.read(late.id)
        batch = [replay.sample(3000) for _ in range(2 * prefetch + 1)][-1]
        assert (batch.weight == 1).all() and not batch.reward.any()
        kept = {*range(10), *range(27, 35), *range(500, 505), *range(510, 540), *range(1000, 1010)}
        assert set(batch.action[:, 0]) == kept
        assert (np.diff(batch.action)[batch.mask[:, 1:]] == 1).all()

        # A writer that had moved returns with its next episode.
        def writes_at_home():
            before = replay.status()[0].steps
            busy.cut()
            count_up(busy, 40, 41)
            return replay.status()[0].steps > before

        wait_until(writes_at_home)


def test_an_update_on_its_way_misses_a_shard_that_restarted_unnoticed(tmp_path, warned):
    options = {"shards": 1, "prefetch": 1, "checkpoints": tmp_path, "checkpoint_every": 0.05}
    with ShardedReplay(100, rb.Prioritized(alpha=1, beta=1), **options) as replay:
        writer = replay.writer()
        count_up(writer, 0, 10)
        place = tmp_path / "shard-0-of-1"
        wait_until(lambda: any(place.glob("*.json")))  # it saves itself
        late = replay.sample(1)
        pid = replay.status()[0].pid
        for part in (place / "parts").iterdir():
            part.write_bytes(b"damaged")
        os.kill(pid, signal.SIGKILL)
        count_up(writer, 100, 110)  # with no other shard, it waits
        replay.update_priorities(late.id, [1e6])
        assert replay.status()[0][:4] == (True, 10, 1, 10)
        assert warned("lost at least 10 steps") and warned("started empty")
        assert len(list(tmp_path.glob("*.unreadable"))) == 1
        batch = [replay.sample(500) for _ in range(3)][-1]
        assert set(batch.action) == set(range(100, 110)) and (batch.weight == 1).all()


def test_a_restored_replay_draws_as_the_saved_one_did(tmp_path):
    def build(**options):
        return ShardedReplay([20, 30], rb.Prioritized(), **options)

    def without_ids(batch):
        return rb.Batch({name: value for name, value in batch.items() if name != "id"})

    saved = tmp_path / "saved"
    with build(seed=0) as replay:
        for start in (0, 100):
            with replay.writer() as writer:
                add_episode(writer, start, 25)
        first = replay.sample(100)
        replay.update_priorities(first.id, first.obs)
        replay.save(saved)
        expected = [without_ids(replay.sample(50)) for _ in range(3)]
        with replay.writer() as writer:
            add_episode(writer, 200, 5)

        # If one shard cannot read its part, none changes.
        shutil.copytree(saved / "shard-0-of-2", tmp_path / "half" / "shard-0-of-2")
        with pytest.raises(rb.ReplayError, match="shard 1: cannot open the checkpoint"):
            replay.restore(tmp_path / "half")
        assert replay.sample(2000).obs.max() == 204

        replay.restore(saved)
        assert [without_ids(replay.sample(50)) for _ in range(3)] == expected
        assert replay.update_priorities(first.id, first.obs) == 0
        assert all(shard.restarts == shard.steps_lost == 0 for shard in replay.status())

    with pytest.raises(rb.ReplayError, match="holds shard-.-of-2, but this replay has 1 shards"):
        ShardedReplay(50, shards=1, checkpoints=saved, resume=True)
    with pytest.raises(rb.ReplayError, match="pass resume=True"):
        build(checkpoints=saved)
    with build(checkpoints=saved, resume=True) as replay:
        assert [shard.steps for shard in replay.status()] == [20, 25]
    assert len(rb.load(saved / "shard-1-of-2")) == 25


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused_and_does_not_hang(uniform):
    with (replay := uniform).writer() as writer:
        count_up(writer, 0, 3)
        writer.flush()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            refused = 0
            for call in (lambda: replay.sample(1), writer.flush):
                with contextlib.suppress(ShardError):
                    refused += 1
                    call()
                    refused -= 1
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert replay.sample(1).size == 1
