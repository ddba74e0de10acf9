"""The caller's cluster, and the errors that come back from it."""

from typing import Any

import ray

from replaybank._errors import ReplayError


class ShardError(ReplayError, ConnectionError):
    """A shard that the call needs cannot be reached."""


def require_cluster() -> None:
    """Ray starts a cluster of its own at the first call that finds none."""
    if not ray.is_initialized():
        raise ShardError("this process has not joined a Ray cluster; call ray.init first")


def is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


def raised_in(shard: int, error: Any) -> BaseException:
    """What a shard's method raised, out of Ray's wrapping."""
    cause: BaseException = error.cause
    if isinstance(cause, ReplayError):
        cause.args = (f"shard {shard}: {cause}",)
    else:
        cause.add_note(f"in shard {shard}: {error}")
    return cause
