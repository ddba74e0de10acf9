"""Sends the steps in a writer's staging buffer to the shards, in order and across failures.

A message that got no answer may have been stored. So it is sent again to the same shard, which
knows it by its number. It goes to another only once the first one's process is certainly gone, and
only if it is not in the checkpoint that the first will come back from.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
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
from replaybank.integrations.ray._fan_out import is_ready
from replaybank.integrations.ray._messages import StepMessage, read_steps
from replaybank.integrations.ray._shard_client import ShardError, require_cluster

_RETRY_SECONDS = 0.05
_KEPT = "seconds; the steps that wait are kept, and the next call tries again"
_Problems = list[str | InputError]  # warnings and errors that the writer has yet to give


class Settings(NamedTuple):
    """What a writer is made from."""

    actors: list[Any]
    home: int  # the shard that it sends to while that is up
    pinned: bool  # whether its copies keep the same home
    max_pending: int
    down_timeout: float  # seconds, for all the shards to be down
    answer_timeout: float  # and for one that may be alive to answer
    batch_steps: int
    max_delay: float
    like: Schema | None
    frame_stack: FrameStack
    select: Selector
    # Given the shards that a writer in the learner's process is about to send to. Not pickled.
    before_write: Callable[[list[int]], None] | None = None


class Outbox:
    """Makes messages of the unsent steps, keeping each episode on one route."""

    def __init__(self, stage: Store, settings: Settings) -> None:
        self._stage, self._settings, self._first_unsent = stage, settings, 0
        self._problems: _Problems = []
        self._routes = [_Route(settings, self._problems)]  # new episodes take the last
        self._open: dict[int, tuple[_Route, Stream]] = {}  # the episodes that shards hold open
        self._probe: Any = None
        self._has_sent = False  # since the last wait

    @property
    def unsent(self) -> int:
        return self._stage.next_id - self._first_unsent

    @property
    def shut_down(self) -> bool:
        """Whether a route has found that the replay is gone."""
        return any(route.shut_down for route in self._routes)

    def send(self) -> None:
        """Send the unsent steps and cuts, without waiting for an answer."""
        require_cluster()
        self._return_home()
        if self._settings.before_write:
            self._settings.before_write([route.shard for route in self._routes])
        ids = np.arange(self._first_unsent, self._stage.next_id, dtype=np.int64)
        episodes = self._by_episode(ids)
        still_open = set(self._stage.episode_table(only_open=True).serial.tolist())
        for serial, (stream, _) in episodes.items():
            self._open.setdefault(serial, (self._routes[-1], stream))
        messages = {}
        for route in self._routes:
            streams = {serial: name for serial, (its, name) in self._open.items() if its is route}
            cuts = [streams[serial] for serial in streams.keys() - still_open - episodes.keys()]
            parts = [part for serial, part in episodes.items() if serial in streams]
            if parts:
                steps = read_steps(self._stage, np.concatenate([part for _, part in parts]))
                segments = [(name, len(part)) for name, part in parts]
                messages[route] = StepMessage(cuts, segments, *steps)
            elif cuts:
                messages[route] = StepMessage(cuts, [])
        # The steps change hands apart from the slow parts, in which Ctrl-C would come.
        self._open = {serial: kept for serial, kept in self._open.items() if serial in still_open}
        self._first_unsent, self._has_sent = self._first_unsent + len(ids), True
        for route, message in messages.items():
            route.unanswered.append(message)
        for route in self._routes:
            route.transmit()
        in_use = {route for route, _ in self._open.values()}
        for route in self._routes[:-1]:
            if not route.unanswered and route not in in_use:
                self._routes.remove(route)
                route.confirm(closing=True)

    def keep_pace(self) -> bool:
        """Whether there has been a send. If so, it waits while too many messages are unanswered."""
        has_sent, self._has_sent = self._has_sent, False
        for route in self._routes if has_sent else ():
            route.wait(self._settings.max_pending)
        return has_sent

    def flush(self, closing: bool = False) -> None:
        self.send()
        for route in self._routes:
            route.wait(0)
            route.confirm(closing)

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
    """An ordered queue of messages to one shard, which moves to the next if that one dies.

    Its name prefixes its streams. Each move takes a new name, so no episode spans a gap.
    """

    _answers: deque[Any]  # Ray's references, for the unanswered messages that have been sent

    def __init__(self, settings: Settings, problems: _Problems) -> None:
        self._settings, self._actors, self._problems = settings, settings.actors, problems
        self.shut_down = False
        self._move(settings.home, [])

    def transmit(self) -> None:
        """Send the messages that are not on their way."""
        for at in range(len(self._answers), len(self.unanswered)):
            self._confirmed, write = False, self._actors[self.shard].write
            sequence = self._answered + at
            self._answers.append(write.remote(self._name, sequence, at == 0, self.unanswered[at]))

    def wait(self, limit: int) -> None:
        """Take the answers that have come, and wait until at most `limit` are outstanding."""
        failing_since = None
        while len(self.unanswered) > limit or (self._answers and is_ready(self._answers[0])):
            self.transmit()
            try:
                if not self._answer(self.shard, self._answers[0]):
                    self._resend()
                    continue
            except ray.exceptions.RayTaskError as error:
                self._problems.append(
                    InputError(
                        f"shard {self.shard} refused {self.unanswered[0].size:,} steps written "
                        f"earlier, which are dropped: {error.cause}"
                    )
                )
            except ray.exceptions.RayError:
                if failing_since is None:
                    failing_since = time.monotonic()
                else:
                    self._pause(failing_since, self._settings.answer_timeout)
                self._recover()
                continue
            del self._answers[0], self.unanswered[0]
            self._answered += 1
            failing_since = None

    def confirm(self, closing: bool) -> None:
        """Tell the shard that every answer has come, so that it need not save their numbers."""
        if closing or not self._confirmed:
            # A copy of a message that was sent twice could yet be on its way.
            self._actors[self.shard].confirm.remote(self._name, closing and not self._resent)
            self._confirmed = True

    def _answer(self, shard: int, reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=self._settings.answer_timeout)
        except ray.exceptions.GetTimeoutError:
            seconds = self._settings.answer_timeout
            raise ShardError(f"shard {shard} gave no answer in {seconds:g} {_KEPT}") from None

    def _pause(self, since: float, timeout: float) -> None:
        if time.monotonic() - since > timeout:
            raise ShardError(f"no shard has taken this writer's steps for {timeout:g} {_KEPT}")
        time.sleep(_RETRY_SECONDS)

    def _recover(self) -> None:
        """After a failure, send the unanswered messages to where they cannot be stored twice."""
        for reference in self._answers:  # or one could reach the shard's next process
            with contextlib.suppress(ray.exceptions.RayError):
                self._answer(self.shard, reference)
        since, deaths, count = time.monotonic(), 0, len(self._actors)
        while (failure := self._ping()) is not None and not _is_gone(failure):
            self._pause(since, self._settings.answer_timeout)
        since = time.monotonic()
        while failure is not None:
            # A call that a crash interrupts can say "died" too, but the next one does not.
            deaths = deaths + 1 if isinstance(failure, ray.exceptions.ActorDiedError) else 0
            for shard in ((self.shard + ahead) % count for ahead in range(1, count)):
                asking = self._actors[shard].saved_by.remote(self.shard, self._name)
                try:
                    return self._hand_over(shard, self._answer(shard, asking))
                except ray.exceptions.RayError as error:
                    deaths *= isinstance(error, ray.exceptions.ActorDiedError)
            if deaths == 2:
                self.shut_down = True
                raise ShutdownError("the replay has been shut down, so no shard takes steps")
            if not deaths:
                self._pause(since, self._settings.down_timeout)
            failure = self._ping()
        return self._resend()

    def _ping(self) -> Exception | None:
        """Ray's error, if the shard cannot be reached."""
        try:
            self._answer(self.shard, self._actors[self.shard].__ray_ready__.remote())
        except ray.exceptions.RayError as error:
            failure: Exception = error
            return failure
        return None

    def _resend(self) -> None:
        self._answers, self._resent = deque(), True
        self.transmit()

    def _hand_over(self, shard: int, saved: int) -> None:
        """Go on in another shard, with the messages from number `saved` on."""
        self._problems.append(
            f"shard {self.shard} is down, so this writer's episodes go on in shard {shard}, as "
            "new ones"
        )
        self._move(shard, list(self.unanswered)[max(0, saved - self._answered) :])
        self.transmit()

    def _move(self, shard: int, messages: list[StepMessage]) -> None:
        self._name, self.unanswered = os.urandom(8).hex(), deque(messages)
        self._answers = deque()
        self.shard, self._answered, self._confirmed, self._resent = shard, 0, True, False


def _is_gone(failure: Exception) -> bool:
    """Whether Ray has given up the shard's process, which otherwise may only be out of reach."""
    return isinstance(failure, ray.exceptions.ActorDiedError) or "is restarting" in str(failure)
