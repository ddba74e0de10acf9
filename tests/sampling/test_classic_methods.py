"""The options that `sqil` and `dqfd` pass on to their samplers."""

import numpy as np
import pytest
from helpers import buffer_of

from replaybank import dqfd, sqil


@pytest.mark.parametrize("method", [sqil, dqfd])
def test_fields_and_transform_serve_both_sources(method):
    demos, online = buffer_of(4), buffer_of(4, first=100)
    fields = iter(["obs", "action", "reward", "t"])
    batch = method(demos, online, fields=fields, transform={"obs": np.negative}, seed=0).sample(64)
    assert set(batch.source) == {0, 1} and "next_obs" not in batch
    assert (batch.obs == -batch.action).all() and (batch.t == batch.action % 100).all()


def test_dqfd_can_scale_weights_by_the_least_likely_step_of_either_source():
    mix = dqfd(buffer_of(1), buffer_of(1), alpha=1, beta=1, weights="buffer", seed=0)
    batch = mix.sample(64)
    mix.update_priorities(batch.id, np.where(batch.source == 0, 999.0, 0.0))
    batch = mix.sample(4)
    assert not batch.source.any()
    np.testing.assert_allclose(batch.weight, 0.001 / 1000, rtol=1e-5)
