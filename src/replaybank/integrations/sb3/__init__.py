"""Replay buffers for Stable-Baselines3, each used as `replay_buffer_class=`."""

from replaybank._optional import require

require("stable_baselines3", extra="sb3", purpose="replaybank.integrations.sb3")

from replaybank.integrations.sb3._buffers import ReplayBuffer, SQILReplayBuffer  # noqa: E402
from replaybank.integrations.sb3._dqn import PrioritizedDQN  # noqa: E402
from replaybank.integrations.sb3._her import HerReplayBuffer  # noqa: E402

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "ReplayBuffer", "SQILReplayBuffer"]

# Saved models and buffers name their classes, so they must name the public place.
for _kind in (HerReplayBuffer, PrioritizedDQN, ReplayBuffer, SQILReplayBuffer):
    _kind.__module__ = __name__
