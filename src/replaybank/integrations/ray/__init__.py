"""Replay spread over the actors of a Ray cluster."""

from replaybank._optional import require

require("ray", extra="ray", purpose="replaybank.integrations.ray")

from replaybank.integrations.ray._replay import ShardedReplay, ShardStatus  # noqa: E402
from replaybank.integrations.ray._shard_client import ShardError  # noqa: E402
from replaybank.integrations.ray._writer import Writer  # noqa: E402

__all__ = ["ShardError", "ShardStatus", "ShardedReplay", "Writer"]

for _kind in (ShardError, ShardStatus, ShardedReplay, Writer):
    _kind.__module__ = __name__
