"""A buffer whose ids pass 2**32 behaves as one that starts from 0."""

import numpy as np
import pytest
from helpers import add_goal_episode, sparse_reward

import replaybank as rb

CAPACITY = 64
SAMPLERS = {
    "uniform": {},
    "prioritized": {"select": rb.Prioritized(), "view": rb.Transition(3, 0.9, next_action=True)},
    "recent": {"select": rb.Recent(20), "view": rb.Sequence(4, burn_in=2, pad="edge")},
    "episodes": {"view": rb.Episode()},
    "hindsight": {"hindsight": rb.Hindsight(sparse_reward)},
}


def run(first_id, settings, folder):
    """Its batches, with their ids counted from the first."""
    buffer, batches = rb.Buffer(CAPACITY), []
    add_goal_episode(buffer, 0, 1)
    buffer._store.skip_to(first_id, first_id)  # billions of real adds would take an hour
    mix = rb.Mix({"only": rb.Sampler(buffer, **settings)}, seed=0)
    for episode in range(20):
        add_goal_episode(buffer, 100 * episode, 9, stream=episode % 2)
        buffer.annotate("value", rb.returns(buffer, 0.9))
        batch = mix.sample(8)
        assert mix.update_priorities(batch.id, np.arange(8)) == 8
        assert mix.update(batch.id, reward=np.arange(8)) == 8
        if episode in (6, 19):
            rb.save(mix, folder)
            rb.restore(mix, folder)
        batches.append(rb.Batch(batch, id=mix.split(batch.id)["only"] - first_id, step_id=0))
    held = rb.load(folder).read(fields=["obs", "reward", "episode"])
    return [*batches, rb.Batch(held, id=held.id - first_id, episode=held.episode - first_id)]


@pytest.mark.parametrize("settings", SAMPLERS.values(), ids=SAMPLERS)
def test_ids_beyond_32_bits(settings, tmp_path):
    expected = run(0, settings, tmp_path / "small")
    for bits in (31, 32, 51):
        assert run(2**bits - CAPACITY, settings, tmp_path / str(bits)) == expected
