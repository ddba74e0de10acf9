"""LeRobot's rows from shards."""

import numpy as np
from helpers import add_episode

from replaybank.integrations.lerobot import LeRobotView


def test_each_row_has_its_own_episodes_steps(uniform):
    replay, uniform.view = uniform, LeRobotView({"action": [-1, 0, 2]}, fps=1)
    for start in (0, 100):
        with replay.writer() as writer:
            add_episode(writer, start, 5)
    batch = replay.sample(64)
    drawn = batch["observation.state"][:, None]
    wanted, first = drawn + np.array([-1, 0, 2]), drawn // 100 * 100
    assert set(first.ravel()) == {0, 100}
    np.testing.assert_array_equal(batch["action"], wanted.clip(first, first + 4))
    np.testing.assert_array_equal(batch["action_is_pad"], wanted != batch["action"])
