"""Timesteps over shards."""

import numpy as np

import replaybank as rb


def test_rows_run_along_one_writers_stream_and_are_written_back(uniform):
    replay, uniform.view = uniform, rb.Timesteps(4, across_episodes=True)
    writers = [replay.writer() for _ in range(3)]  # two of them share a shard
    for start in (0, 3, 6):
        for number, writer in enumerate(writers):
            for t in (0, 1):
                obs = 100.0 * number + start + t
                writer.add(obs, obs + 1, 0.0, obs + 1, t == 1, False, latent=-1.0)
            writer.flush()
    batch = replay.sample(256)
    assert len(np.unique(batch.id)) == 12 and (np.diff(batch.obs) == 1).all()
    assert (batch.action == batch.obs * ~batch.is_first).all()
    assert ((batch.step_id == -1) == batch.is_terminal).all()
    replay.update(batch.step_id, latent=batch.obs)
    again = replay.sample(64)
    assert (again.latent == again.obs * ~again.is_last).all()
