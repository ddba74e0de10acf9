"""What outlives a Ray cluster. No cluster is started."""

from released.scenarios import value
from replaybank.integrations.ray import ShardError, ShardStatus

SCENARIOS = {
    "status": value(lambda: ShardStatus(True, 10, 1, 2, 300), lambda status: status._asdict()),
    "error": value(lambda: ShardError("a shard is down"), lambda error: (error, str(error))),
}
