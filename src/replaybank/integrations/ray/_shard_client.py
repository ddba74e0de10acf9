"""Starts the shards, calls them, and tracks each one's report, generation and health."""

import itertools
import math
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from replaybank._arguments import instance_of
from replaybank._errors import InputError, ReplayError, ShutdownError, warn
from replaybank._nested import Fields
from replaybank.integrations.ray._messages import MAX_GENERATIONS, IdLayout, with_prefix
from replaybank.integrations.ray._shard import (
    Assigned,
    Job,
    PriorityUpdate,
    Report,
    Shard,
    ShardConfig,
)

# A shard must take its calls one at a time and in order, and a failed call must not be repeated.
_FIXED_OPTIONS = {"max_concurrency": 1, "max_task_retries": 0}
_REFUSED_OPTIONS = {*_FIXED_OPTIONS, "name", "allow_out_of_order_execution"}
_DEFAULT_OPTIONS = {"max_restarts": -1, "scheduling_strategy": "SPREAD"}
_SECONDS_BETWEEN_PROBES = 0.2


class ShardError(ReplayError, ConnectionError):
    """A shard that the call needs cannot be reached."""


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


def is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


class Call(NamedTuple):
    """A request whose answer has not been collected."""

    reference: Any
    sequence: int  # a shard answers in this order, so a higher one brings a later report
    id_prefix: np.int64  # of the generation that it was sent to


@dataclass
class ShardState:
    """What the client knows of one shard."""

    number: int
    actor: Any
    report: Report
    up: bool = True
    generation: int = 1
    last_answered: int = 0  # that call's sequence
    restarts: int = 0
    steps_lost: int = 0
    updates: list[PriorityUpdate] = field(default_factory=list)  # sent with the next call
    probe: Call | None = None  # asks whether it is back, while it is down
    next_probe_time: float = 0.0

    @property
    def steps(self) -> int:
        return self.report.next_id - self.report.first_id


class ShardClient:
    """The one caller of a replay's shards. It is not thread-safe."""

    def __init__(self, config: ShardConfig, resume: bool, options: Any) -> None:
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
            opened = [actor.open.remote(resume) for actor in actors]
            self.shards = [
                ShardState(n, a, _first_report(n, opened[n])) for n, a in enumerate(actors)
            ]
        except BaseException:
            for actor in actors:
                ray.kill(actor)
            raise
        self.id_layout = IdLayout(len(actors))
        self.highest_mass = max(shard.report.highest_mass for shard in self.shards)
        self.assigned: Assigned | None = None  # every call repeats it, for a shard that restarts
        self._sequences = itertools.count(1)
        self._warnings: list[str] = []  # given only once every answer is in, as they may raise
        self._running = True

    @property
    def up(self) -> list[ShardState]:
        return [shard for shard in self.shards if shard.up]

    def masses(self) -> list[float]:
        """Each shard's total mass by its latest report, and 0 while it is down."""
        return [shard.report.stats.total_mass * shard.up for shard in self.shards]

    def send(self, jobs: Mapping[int, Job]) -> dict[int, Call]:
        """Call every shard that is up, since even one with no job has a report to give."""
        self.require_running()
        calls = {shard.number: self._call(shard, jobs.get(shard.number)) for shard in self.up}
        for shard in self.shards:
            if not shard.up:  # only now, since the jobs' ids are not its next generation's
                self._probe(shard)
        return calls

    def collect(self, calls: Mapping[int, Call], restoring: bool = False) -> dict[int, Any]:
        """The results by shard, without those that went down, came back or had nothing to give."""
        self.require_running()
        results, errors = {}, []
        for number, call in calls.items():
            try:
                if self.shards[number].up:
                    results[number] = self._receive(self.shards[number], call, restoring)
            except ray.exceptions.RayTaskError as error:
                errors.append(_cause(number, error))
        while self._warnings:
            warn(self._warnings.pop(0))
        if errors:
            raise errors[0]
        return {number: result for number, result in results.items() if result is not None}

    def collect_rows(self, calls: Mapping[int, Call]) -> dict[int, Fields]:
        """As `collect`, for rows, whose local ids become the client's."""
        return {n: with_prefix(rows, calls[n].id_prefix) for n, rows in self.collect(calls).items()}

    def ask(self, jobs: Mapping[int, Job]) -> dict[int, Any]:
        return self.collect(self.send(jobs))

    def to_all(self, *job: Any) -> dict[int, Job]:
        return dict.fromkeys(range(len(self.shards)), job)

    def refresh(self) -> None:
        """Send the waiting updates, and get a new report from every shard."""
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
        calls = self.send(self.to_all(Shard.finish_restore, True))
        self.highest_mass, (generator, assigned) = 0.0, saved[0]
        self._require_all(self.collect(calls, restoring=True), "restore")
        return generator, assigned

    def set_highest(self, mass: float) -> None:
        calls = self.send(self.to_all(Shard.set_highest, mass))
        self.highest_mass = mass
        self.collect(calls)

    def shut_down(self) -> None:
        for shard in self.shards:
            if self._running and ray.is_initialized():
                ray.kill(shard.actor)
            shard.up = False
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

    def _call(self, shard: ShardState, job: Job | None) -> Call:
        updates, shard.updates = shard.updates, []
        request = (shard.report.token, updates, self.highest_mass, self.assigned, job)
        reference = shard.actor.serve.remote(request)
        prefix = self.id_layout.prefix(shard.number, shard.generation)
        return Call(reference, next(self._sequences), prefix)

    def _probe(self, shard: ShardState) -> None:
        if shard.probe is not None and is_ready(shard.probe.reference):
            probe, shard.probe = shard.probe, None
            shard.next_probe_time = time.monotonic() + _SECONDS_BETWEEN_PROBES
            try:
                self._receive(shard, probe, False)
            except ray.exceptions.RayTaskError as error:
                self._warnings.append(f"a shard cannot come back, and is left out: {error.cause}")
                shard.next_probe_time = math.inf
        elif shard.probe is None and time.monotonic() >= shard.next_probe_time:
            shard.probe = self._call(shard, None)

    def _receive(self, shard: ShardState, call: Call, restoring: bool) -> Any:
        """A call's result, or None if the shard is down. Only a later call changes its state."""
        try:
            report, result = ray.get(call.reference)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            if call.sequence > shard.last_answered:
                shard.last_answered = call.sequence
                self._note_down(shard, error)
            return None
        if call.sequence > shard.last_answered:
            shard.last_answered = call.sequence
            self._note_report(shard, report, restoring and result is not None)
        return result

    def _note_down(self, shard: ShardState, error: Exception) -> None:
        if shard.up:
            shard.up, shard.updates = False, []
            self._warnings.append(
                f"shard {shard.number} is down ({type(error).__name__}), so batches leave out "
                f"its {shard.steps:,} steps until it is back"
            )

    def _note_report(self, shard: ShardState, report: Report, restored: bool) -> None:
        if report.token != shard.report.token:
            if shard.generation == MAX_GENERATIONS:
                raise ShardError(
                    f"shard {shard.number} has been restarted or restored {MAX_GENERATIONS:,} "
                    "times, and has no ids left; build the replay again, with resume=True"
                )
            shard.generation, shard.updates = shard.generation + 1, []
            if not restored:
                self._note_restart(shard, report)
        if report.warning and report.warning != shard.report.warning:
            self._warnings.append(f"shard {shard.number} {report.warning}")
        shard.report, shard.up = report, True
        self.highest_mass = max(self.highest_mass, report.highest_mass)

    def _note_restart(self, shard: ShardState, report: Report) -> None:
        before, kept = shard.report, report.initial_next_id
        lost = max(report.steps_lost - before.steps_lost, before.next_id - kept, 0)
        shard.restarts, shard.steps_lost = shard.restarts + 1, shard.steps_lost + lost
        origin = "from its checkpoint" if kept else "empty, having no checkpoint"
        self._warnings.append(
            f"shard {shard.number} came back {origin}, and lost at least {lost:,} steps; "
            "its earlier ids now count as evicted"
        )


def _first_report(number: int, opening: Any) -> Report:
    """A shard's answer to `open`."""
    try:
        report: Report = ray.get(opening)
    except ray.exceptions.RayTaskError as error:
        raise _cause(number, error) from None
    except ray.exceptions.RayError as error:
        raise ShardError(f"shard {number} could not start: {error}") from None
    return report


def _cause(number: int, error: Any) -> BaseException:
    """The error that a shard raised, out of Ray's wrapper and naming the shard."""
    cause: BaseException = error.cause
    if isinstance(cause, ReplayError):
        cause.args = (f"shard {number}: {cause}",)
    else:
        cause.add_note(f"in shard {number}: {error}")
    return cause
