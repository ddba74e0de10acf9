import numpy as np
import pytest
from gymnasium.wrappers.vector import DictInfoToList

from replaybank import Buffer, InputError, record

AtariVectorEnv = pytest.importorskip("ale_py.vector_env").AtariVectorEnv


@pytest.mark.parametrize(
    "options",
    [
        {"life_loss_info": True},
        {"life_loss_info": True, "max_num_frames_per_episode": 240, "batch_size": 2},
        {"episodic_life": True},
        {},
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_every_step_that_is_played_is_recorded(mode, options):
    inner = AtariVectorEnv("breakout", 2, autoreset_mode=mode, num_threads=1, **options)
    buffer, played, lives = Buffer(400, frame_stack=4), [], np.full(2, 5)
    envs = record(DictInfoToList(inner) if "batch_size" in options else inner, buffer)
    obs, over = envs.reset(seed=0)[0], np.zeros(2, bool)
    for _ in range(200):
        next_obs, _, terminated, truncated, info = envs.step(np.ones(2, int))
        before = lives
        lives = np.array([i["lives"] for i in info]) if isinstance(info, list) else info["lives"]
        played += [(obs[i], terminated[i], truncated[i]) for i in np.flatnonzero(~over)]
        ends = terminated & ((before == 1) | ("episodic_life" in options)) | truncated
        obs, over = next_obs, ends & (mode == "NextStep")
    steps = buffer.read()
    for name, values in zip(
        ("obs", "terminated", "truncated"), zip(*played, strict=True), strict=True
    ):
        assert np.array_equal(steps[name], values)
    assert steps.terminated.any()
    assert np.array_equal(steps.next_obs[:, :-1], steps.obs[:, 1:])


def test_asynchronous_batches_are_refused():
    with pytest.raises(InputError, match="returns 2 of 3; make it without batch_size"):
        record(AtariVectorEnv("breakout", 3, batch_size=2), Buffer(10))
