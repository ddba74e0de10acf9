"""Starts the shards, calls them, and tracks each one's report, generation and health."""

import itertools
import os
import pickle
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from replaybank._arguments import instance_of
from replaybank._casting import Ids
from replaybank._errors import InputError, ReplayError, ShutdownError, warn
from replaybank._native import count_held
from replaybank._nested import Fields
from replaybank.integrations.ray._fan_out import (
    Down,
    Draw,
    FanOut,
    Figures,
    Reply,
    Request,
    naming_shard,
)
from replaybank.integrations.ray._messages import MAX_GENERATIONS, IdLayout, with_prefix
from replaybank.integrations.ray._relay import Call, Relay
from replaybank.integrations.ray._shard import Assigned, Job, Report, Shard, ShardConfig

# A shard must take its calls one at a time and in order, and a failed call must not be repeated.
_FIXED_OPTIONS = {"max_concurrency": 1, "max_task_retries": 0}
_REFUSED_OPTIONS = {*_FIXED_OPTIONS, "name", "allow_out_of_order_execution"}
_DEFAULT_OPTIONS = {"max_restarts": -1, "scheduling_strategy": "SPREAD"}


class ShardError(ReplayError, ConnectionError):
    """A shard that the call needs cannot be reached, or has not answered in time."""


def require_cluster() -> None:
    """Raise unless Ray is running, since it would start a cluster at the first call without one."""
    if not ray.is_initialized():
        raise ShardError("this process has not joined a Ray cluster; call ray.init first")


class ProcessLock:
    """A recursive lock that a forked child is refused, since its calls to Ray would never end."""

    def __init__(self) -> None:
        self._lock, self._pid = threading.RLock(), os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise ShardError(
                "a forked process cannot use its parent's connection to Ray; use Prefetcher or "
                "num_workers=0 to draw, and Ray's own tasks or actors to write"
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


@dataclass
class ShardState:
    """What the client knows of one shard, beside its figures."""

    number: int
    actor: Any
    report: Report
    down: Down | None = None
    generation: int = 1
    restarts: int = 0
    steps_lost: int = 0

    @property
    def up(self) -> bool:
        return self.down is None


class ShardClient:
    """The one caller of a replay's shards, by a relay if it prefetches. Callers hold `lock`."""

    def __init__(
        self, config: ShardConfig, resume: bool, options: Any, timeout: float, prefetch: int
    ) -> None:
        options = {} if options is None else options
        instance_of("actor_options", options, Mapping)
        if refused := options.keys() & _REFUSED_OPTIONS:
            raise InputError(f"actor_options cannot set {min(refused)!r}")
        require_cluster()
        actor_class = ray.remote(Shard).options(**{**_DEFAULT_OPTIONS, **options, **_FIXED_OPTIONS})
        actors = []
        try:
            for number in range(len(config.capacities)):
                actors.append(actor_class.remote(config, number))
            opening = [actor.open.remote(resume) for actor in actors]
            reports, figures = zip(*itertools.starmap(_opened, enumerate(opening)), strict=True)
            self._fan_out = FanOut(actors, timeout, 0)
            runtime_env = options.get("runtime_env")
            self._relay = Relay(actors, timeout, prefetch, runtime_env) if prefetch else None
        except BaseException:
            for actor in actors:
                ray.kill(actor)
            raise
        self.shards = [ShardState(n, actors[n], report) for n, report in enumerate(reports)]
        self.figures = Figures(*map(list, zip(*figures, strict=True)))
        self.id_layout, self.timeout = IdLayout(len(actors)), timeout
        self.highest_mass = max(self.figures.highest_mass)
        self.updates: list[tuple[bytes, bytes]] = []  # sent with the next request
        self._assigned: bytes | None = None
        self._numbers, self._reports = itertools.count(), b""
        self._unread: deque[Call] = deque()  # those whose replies have yet to be noted
        self._warnings: list[str] = []  # given only once every reply is noted, as they may raise
        self._errors: list[str] = []
        self.lock, self._running = ProcessLock(), True
        self._thread = threading.get_ident()  # that made the last request
        self._written: set[int] = set()  # the shards that it has since sent steps to
        self._index_shards()

    def masses(self) -> list[float]:
        """Each shard's total mass by the latest reply, and 0 while it is down."""
        return self.figures.total_mass

    def steps(self, number: int) -> int:
        return self.figures.next_id[number] - self.figures.first_id[number]

    def count_held(self, ids: Ids) -> tuple[int, bool]:
        """How many of the ids are held, and whether the present generations gave them all."""
        first_ids, next_ids = self.figures[:2]
        if self._down:  # such a shard holds none
            first_ids = [(next_ids if s.down else first_ids)[s.number] for s in self.shards]
        return count_held(ids, self.id_layout.local_bits, self._id_prefixes, first_ids, next_ids)

    def assign(self, assigned: Assigned) -> None:
        """Have every request repeat this view and beta, for a shard that restarts."""
        self._assigned = cloudpickle.dumps(assigned)

    def before_write(self, shards: list[int]) -> None:
        """Keep one thread's writes and requests in order, though only these go by the relay.

        Otherwise a seed would not give a program that does both the same batches.
        """
        if self._relay and self._running and self._thread == threading.get_ident():
            with self.lock:
                self._relay.settle()
                self._written.update(shards)

    def send(self, jobs: dict[int, Job], draw: Draw | None = None) -> Call:
        """Call every shard, since even one with no job has figures to give."""
        self.require_running()
        while self._written:
            if (shard := self.shards[self._written.pop()]).up:
                ray.wait([shard.actor.__ray_ready__.remote()], timeout=self.timeout)
        updates, self.updates, self._thread = self.updates, [], threading.get_ident()
        state = (self._tokens, self._id_prefixes, updates, self.highest_mass, self._assigned)
        call = Call(next(self._numbers), Request(*state, jobs, draw))
        self._unread.append(call)
        if self._relay:
            self._relay.send(call)
        else:
            (call.reply,) = self._fan_out.exchange([call.request])
        return call

    def collect(self, call: Call, restoring: bool = False) -> Any:
        """A draw's rows, or the results by shard, without those that failed or had nothing."""
        self.require_running()
        if self._relay:
            try:
                self._relay.wait(call)
            except OSError as error:
                raise ShardError(f"the relay to the shards failed twice: {error}") from None
        assert call.reply
        while self._unread and self._unread[0].number <= call.number:
            if (earlier := self._unread.popleft()) is call:
                self._note(call.reply, restoring)
                # Not an earlier reply's, which may be from before the highest was lowered.
                self.highest_mass = max(self.highest_mass, *self.figures.highest_mass)
            elif earlier.reply:
                self._note(earlier.reply, False)
        while self._warnings:
            warn(self._warnings.pop(0))
        if self._errors:
            errors, self._errors = self._errors, []
            raise ShardError("; ".join(errors))
        if call.reply.error is not None:
            raise call.reply.error
        return call.reply.result

    def collect_rows(self, call: Call) -> dict[int, Fields]:
        """As `collect`, for each shard's rows, whose local ids become the client's."""
        prefixes = call.request.id_prefixes
        return {n: with_prefix(rows, prefixes[n]) for n, rows in self.collect(call).items()}

    def ask(self, jobs: dict[int, Job]) -> dict[int, Any]:
        results: dict[int, Any] = self.collect(self.send(jobs))
        return results

    def to_all(self, *job: Any) -> dict[int, Job]:
        return dict.fromkeys(range(len(self.shards)), job)

    def refresh(self) -> None:
        """Send the waiting updates, and get new figures from every shard."""
        self.ask({})

    def save(self, folder: Path | None, generator: list[int]) -> None:
        self.refresh()
        self._require_all(self.ask(self.to_all(Shard.save, folder, generator)), "save")

    def restore(self, folder: Path | None) -> tuple[list[int], Assigned]:
        """Restore every shard once all have read their parts, and return the client's share."""
        try:
            self.refresh()
            saved = self.ask(self.to_all(Shard.prepare_restore, folder))
            self._require_all(saved, "restore")
        except BaseException:
            self.send(self.to_all(Shard.finish_restore, False))
            raise
        call = self.send(self.to_all(Shard.finish_restore, True))
        self.highest_mass, (generator, assigned) = 0.0, saved[0]
        self._require_all(self.collect(call, restoring=True), "restore")
        return generator, assigned

    def set_highest(self, mass: float) -> None:
        call = self.send(self.to_all(Shard.set_highest, mass))
        self.highest_mass = mass
        self.collect(call)

    def shut_down(self) -> None:
        if self._relay and self._running:
            self._relay.close()
        for shard in self.shards:
            if self._running and ray.is_initialized():
                ray.kill(shard.actor)
            shard.down = Down("shut down")
        self.figures = self.figures._replace(total_mass=[0.0] * len(self.shards))
        self._running = False

    def require_running(self) -> None:
        if not self._running:
            raise ShutdownError("this replay has been shut down")
        require_cluster()

    def _require_all(self, results: Mapping[int, Any], verb: str) -> None:
        if missing := [str(shard.number) for shard in self.shards if shard.number not in results]:
            raise ShardError(
                f"shard {', '.join(missing)} could not {verb}, being down; "
                "try again when status() shows it up"
            )

    def _index_shards(self) -> None:
        """Put what each request needs of the shards' states where it takes no loop to get."""
        self._tokens = [shard.report.token for shard in self.shards]
        self._id_prefixes = [self.id_layout.prefix(s.number, s.generation) for s in self.shards]
        self._down = [shard.number for shard in self.shards if shard.down]

    def _note(self, reply: Reply, restoring: bool) -> None:
        if reply.reports != self._reports:
            try:
                for number, report in pickle.loads(reply.reports).items():
                    if isinstance(report, Down):
                        self._note_down(self.shards[number], report)
                    else:
                        restored = restoring and number in reply.result
                        self._note_report(self.shards[number], report, restored)
            finally:
                self._index_shards()
            self._reports = reply.reports
        figures = Figures(*reply.figures)
        for number in self._down:  # their ids stay as they last were
            figures.first_id[number] = self.figures.first_id[number]
            figures.next_id[number] = self.figures.next_id[number]
        self.figures = figures

    def _note_down(self, shard: ShardState, down: Down) -> None:
        if down != shard.down:
            shard.down = down
            (self._errors if down.is_error else self._warnings).append(
                f"shard {shard.number} is down ({down.reason}), so batches leave out "
                f"its {self.steps(shard.number):,} steps until it is back"
            )

    def _note_report(self, shard: ShardState, report: Report, restored: bool) -> None:
        if report.token != shard.report.token:
            if shard.generation == MAX_GENERATIONS:
                raise ShardError(
                    f"shard {shard.number} has been restarted or restored {MAX_GENERATIONS:,} "
                    "times, and has no ids left; build the replay again, with resume=True"
                )
            shard.generation += 1
            if not restored:
                self._note_restart(shard, report)
        if report.warning and report.warning != shard.report.warning:
            self._warnings.append(f"shard {shard.number} {report.warning}")
        shard.report, shard.down = report, None

    def _note_restart(self, shard: ShardState, report: Report) -> None:
        kept, taken = report.initial_next_id, self.figures.next_id[shard.number]
        lost = max(report.steps_lost - shard.report.steps_lost, taken - kept, 0)
        shard.restarts, shard.steps_lost = shard.restarts + 1, shard.steps_lost + lost
        origin = "from its checkpoint" if kept else "empty, having no checkpoint"
        self._warnings.append(
            f"shard {shard.number} came back {origin}, and lost at least {lost:,} steps; "
            "its earlier ids now count as evicted"
        )


def _opened(number: int, opening: Any) -> Any:
    """A shard's answer to `open`."""
    try:
        return ray.get(opening)
    except ray.exceptions.RayTaskError as error:
        raise naming_shard(number, error.cause) from None
    except ray.exceptions.RayError as error:
        raise ShardError(f"shard {number} could not start: {error}") from None
