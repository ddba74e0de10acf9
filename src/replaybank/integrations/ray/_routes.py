"""A writer's ordered queue of parcels to one shard, which moves on when that shard fails."""

import os
import time
from collections import deque
from typing import Any

import ray

from replaybank._errors import InputError, ShutdownError
from replaybank.integrations.ray._cluster import ShardError, is_ready
from replaybank.integrations.ray._parcels import Parcel

_PAUSE = 0.05


class Route:
    """Its name prefixes its streams. Each move takes a new one, so no episode spans a gap."""

    def __init__(self, actors: list[Any], shard: int, timeout: float, news: list[Any]) -> None:
        self._actors, self._timeout = actors, timeout
        self._news = news  # warnings, as text, and errors, for the writer to pass on
        self._unanswered: deque[tuple[Parcel, Any]] = deque()
        self.shut_down = False
        self._open(shard)

    @property
    def idle(self) -> bool:
        return not self._unanswered

    def post(self, parcel: Parcel) -> None:
        reference = self._actors[self.shard].write.remote(self._name, self._turn, parcel)
        self._unanswered.append((parcel, reference))
        self._turn += 1

    def settle(self, most: int) -> None:
        """Take the answers that have come, and wait until at most `most` are outstanding."""
        began, deaths, failing_since = self.shard, 0, None
        while self._unanswered and (
            len(self._unanswered) > most or failing_since or is_ready(self._unanswered[0][1])
        ):
            failure = self._take_answer()
            if failure is None:
                deaths, failing_since = 0, None
                continue
            failing_since = failing_since or time.monotonic()
            # A call that a crash interrupts can say "died" too, but the next one does not.
            deaths = deaths + 1 if isinstance(failure, ray.exceptions.ActorDiedError) else 0
            if deaths >= 2 * len(self._actors):
                self.shut_down = True
                raise ShutdownError("the replay has been shut down, so no shard takes steps")
            if time.monotonic() - failing_since > self._timeout:
                raise ShardError(
                    f"no shard has taken steps for {self._timeout:g} seconds; those that wait "
                    "are kept, and the next call tries again"
                ) from failure
            time.sleep(0 if deaths else _PAUSE)
            self._open((self.shard + 1) % len(self._actors))
        if self.shard != began:
            self._news.append(
                f"shard {began} is down, so this writer's episodes go on in shard {self.shard}, "
                "as new ones"
            )

    def close(self) -> None:
        self._actors[self.shard].forget.remote(self._name)

    def _take_answer(self) -> Exception | None:
        """The failure, if the shard could not be reached."""
        parcel, reference = self._unanswered[0]
        try:
            if not ray.get(reference):  # the shard has been restarted or restored
                self._open(self.shard)
                return None
        except ray.exceptions.RayTaskError as error:
            self._news.append(
                InputError(
                    f"shard {self.shard} refused {parcel.size:,} steps written earlier, which "
                    f"are dropped: {error.cause}"
                )
            )
        except ray.exceptions.RayError as error:
            failure: Exception = error
            return failure
        self._unanswered.popleft()
        return None

    def _open(self, shard: int) -> None:
        self.shard, self._name, self._turn = shard, os.urandom(8).hex(), 0
        waiting, self._unanswered = self._unanswered, deque()
        for parcel, _ in waiting:
            self.post(parcel)
