"""`sample(out=)` over shards."""

import pytest

import replaybank as rb
from replaybank.integrations.ray import ShardedReplay


def test_rows_are_written_into_an_earlier_batch():
    with ShardedReplay([40, 40], select=rb.Prioritized(), seed=0) as replay:
        for number in range(2):
            writer = replay.writer()
            for t in range(20):
                writer.add(100.0 * number + t, t, 0.0, 100.0 * number + t + 1, False, False)
            writer.flush()
        out = replay.sample(32).to_torch()
        obs, before = out.obs, out.obs.clone()
        assert replay.sample(32, out=out).obs is obs and not obs.equal(before)
        assert obs.tolist() == replay.read(out.id).obs.tolist()
        with pytest.raises(rb.InputError, match="batch_size is 8"):
            replay.sample(8, out=out)
