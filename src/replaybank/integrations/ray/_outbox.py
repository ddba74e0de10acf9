"""Sends the steps in a writer's staging buffer to the shards, in order and across failures."""

import os
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import ray

from replaybank._casting import Ids
from replaybank._errors import InputError, ShutdownError, warn
from replaybank._sampling.selectors import Selector
from replaybank._store.schema import Schema
from replaybank._store.storage import FrameStack
from replaybank._store.store import Store
from replaybank._store.streams import Stream
from replaybank.integrations.ray._messages import StepMessage, read_steps
from replaybank.integrations.ray._shard_client import ShardError, is_ready, require_cluster

_RETRY_SECONDS = 0.05
_Problems = list[str | InputError]  # warnings and errors that the writer has yet to give


class Settings(NamedTuple):
    """What a writer is made from, and all that its pickle holds."""

    actors: list[Any]
    home: int  # the shard that it sends to while that is up
    pinned: bool  # whether its copies keep the same home
    max_pending: int
    timeout: float
    batch_steps: int
    max_delay: float
    like: Schema | None
    frame_stack: FrameStack
    select: Selector


class Outbox:
    """Makes messages of the unsent steps, keeping each episode on one route."""

    def __init__(self, stage: Store, settings: Settings) -> None:
        self._stage, self._settings, self._first_unsent = stage, settings, 0
        self._problems: _Problems = []
        self._routes = [_Route(settings, self._problems)]  # new episodes take the last
        self._open: dict[int, tuple[_Route, Stream]] = {}  # the episodes that shards hold open
        self._probe: Any = None

    @property
    def unsent(self) -> int:
        return self._stage.next_id - self._first_unsent

    @property
    def shut_down(self) -> bool:
        """Whether a route has found that the replay is gone."""
        return any(route.shut_down for route in self._routes)

    def send(self) -> None:
        """Send the unsent steps and cuts, first waiting if too many messages are unanswered."""
        require_cluster()
        for route in self._routes:
            route.wait(self._settings.max_pending - 1)
        self._return_home()
        ids = np.arange(self._first_unsent, self._stage.next_id, dtype=np.int64)
        episodes = self._by_episode(ids)
        still_open = set(self._stage.episode_table(only_open=True).serial.tolist())
        for serial, (stream, _) in episodes.items():
            self._open.setdefault(serial, (self._routes[-1], stream))
        for route in self._routes:
            streams = {serial: name for serial, (its, name) in self._open.items() if its is route}
            cuts = [streams[serial] for serial in streams.keys() - still_open - episodes.keys()]
            parts = [part for serial, part in episodes.items() if serial in streams]
            if parts:
                steps = read_steps(self._stage, np.concatenate([part for _, part in parts]))
                route.send(StepMessage(cuts, [(name, len(part)) for name, part in parts], *steps))
            elif cuts:
                route.send(StepMessage(cuts, []))
        self._open = {serial: kept for serial, kept in self._open.items() if serial in still_open}
        self._first_unsent += len(ids)
        in_use = {route for route, _ in self._open.values()}
        for route in self._routes[:-1]:
            if not route.unanswered and route not in in_use:
                self._routes.remove(route)
                route.close()

    def flush(self) -> None:
        self.send()
        for route in self._routes:
            route.wait(0)

    def close(self) -> None:
        for route in self._routes:
            route.close()

    def report_problems(self) -> None:
        """Warn of each move to another shard, and raise if a shard refused a message."""
        problems, self._problems[:] = list(self._problems), []
        for problem in problems:
            if isinstance(problem, str):
                warn(problem)
        if errors := [problem for problem in problems if not isinstance(problem, str)]:
            for later in errors[1:]:
                errors[0].add_note(str(later))
            raise errors[0]

    def _by_episode(self, ids: Ids) -> dict[int, tuple[Stream, Ids]]:
        """Each episode's stream and ids by its serial, the oldest episode first."""
        if len(ids) == 0:
            return {}
        rows = self._stage.read(ids, ("episode", "stream"))
        order = np.argsort(rows["episode"], kind="stable")
        serials, starts = np.unique(rows["episode"][order], return_index=True)
        streams, parts = rows["stream"][order[starts]].tolist(), np.split(ids[order], starts[1:])
        return dict(zip(serials.tolist(), zip(streams, parts, strict=True), strict=True))

    def _return_home(self) -> None:
        """Send new episodes to the home shard once it is back, or it would get no more steps."""
        if self._routes[-1].shard == self._settings.home:
            self._probe = None
        elif self._probe is None:
            self._probe = self._settings.actors[self._settings.home].__ray_ready__.remote()
        elif is_ready(self._probe):
            probe, self._probe = self._probe, None
            try:
                ray.get(probe)
            except ray.exceptions.RayError:
                return
            self._routes.append(_Route(self._settings, self._problems))


class _Route:
    """An ordered queue of messages to one shard, which moves to the next if that one fails.

    Its name prefixes its streams. Each move takes a new name, so no episode spans a gap.
    """

    def __init__(self, settings: Settings, problems: _Problems) -> None:
        self._actors, self._timeout, self._problems = settings.actors, settings.timeout, problems
        self.unanswered: deque[tuple[StepMessage, Any]] = deque()
        self.shut_down = False
        self._connect(settings.home)

    def send(self, message: StepMessage) -> None:
        reference = self._actors[self.shard].write.remote(self._name, self._sequence, message)
        self.unanswered.append((message, reference))
        self._sequence += 1

    def wait(self, limit: int) -> None:
        """Take the answers that have come, and wait until at most `limit` are outstanding."""
        first_shard, deaths, failing_since = self.shard, 0, None
        while self.unanswered and (
            len(self.unanswered) > limit or failing_since or is_ready(self.unanswered[0][1])
        ):
            failure = self._receive()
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
            time.sleep(0 if deaths else _RETRY_SECONDS)
            self._connect((self.shard + 1) % len(self._actors))
        if self.shard != first_shard:
            self._problems.append(
                f"shard {first_shard} is down, so this writer's episodes go on in shard "
                f"{self.shard}, as new ones"
            )

    def close(self) -> None:
        self._actors[self.shard].close_route.remote(self._name)

    def _receive(self) -> Exception | None:
        """Take the oldest answer, and return Ray's error if the shard could not be reached."""
        message, reference = self.unanswered[0]
        try:
            if not ray.get(reference):  # the shard has been restarted or restored
                self._connect(self.shard)
                return None
        except ray.exceptions.RayTaskError as error:
            self._problems.append(
                InputError(
                    f"shard {self.shard} refused {message.size:,} steps written earlier, which "
                    f"are dropped: {error.cause}"
                )
            )
        except ray.exceptions.RayError as error:
            failure: Exception = error
            return failure
        self.unanswered.popleft()
        return None

    def _connect(self, shard: int) -> None:
        """Start again under a new name, and resend the unanswered messages."""
        self.shard, self._name, self._sequence = shard, os.urandom(8).hex(), 0
        waiting, self.unanswered = self.unanswered, deque()
        for message, _ in waiting:
            self.send(message)
