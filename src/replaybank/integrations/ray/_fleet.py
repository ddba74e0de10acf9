"""The client's calls to its shards, and what it knows of each: its report, its life, its health."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray

from replaybank._errors import ShutdownError, warn
from replaybank.integrations.ray._cluster import ShardError, is_ready, raised_in, require_cluster
from replaybank.integrations.ray._ids import MOST_LIVES
from replaybank.integrations.ray._shard import Job, Report, Update

_SECONDS_BETWEEN_PROBES = 0.2


class Call(NamedTuple):
    reference: Any
    ticket: int  # a shard answers in this order, so a higher one brings later news
    life: int


class Member:
    def __init__(self, number: int, actor: Any, report: Report) -> None:
        self.number, self.actor, self.report = number, actor, report
        self.up, self.life, self.ticket = True, 1, 0
        self.restarts = self.lost = 0
        self.updates: list[Update] = []  # they ride with the next call
        self.probe: Call | None = None
        self.probe_after = 0.0

    @property
    def steps(self) -> int:
        return self.report.next_id - self.report.first_id


class Fleet:
    def __init__(self, actors: list[Any], reports: list[Report]) -> None:
        self.members = [
            Member(n, *pair) for n, pair in enumerate(zip(actors, reports, strict=True))
        ]
        self.highest = max(report.highest for report in reports)
        self._tickets = itertools.count(1)
        self._news: list[str] = []
        self._running = True

    @property
    def up(self) -> list[Member]:
        return [member for member in self.members if member.up]

    def masses(self) -> list[float]:
        return [member.report.census.total_mass * member.up for member in self.members]

    def send(self, jobs: Mapping[int, Job]) -> dict[int, Call]:
        """Call every shard that is up, since even one with no job has a report to give."""
        self.require_running()
        calls = {member.number: self._call(member, jobs.get(member.number)) for member in self.up}
        for member in self.members:
            if not member.up:  # only now, since the jobs' ids are not those of its next life
                self._probe(member)
        return calls

    def collect(self, calls: Mapping[int, Call], restoring: bool = False) -> dict[int, Any]:
        """The results by shard, without those that went down, came back or had nothing to give."""
        self.require_running()
        results, errors = {}, []
        for number, call in calls.items():
            try:
                if self.members[number].up:
                    results[number] = self._answer(self.members[number], call, restoring)
            except ray.exceptions.RayTaskError as error:
                errors.append(raised_in(number, error))
        while self._news:
            warn(self._news.pop(0))
        if errors:
            raise errors[0]
        return {number: result for number, result in results.items() if result is not None}

    def ask(self, jobs: Mapping[int, Job]) -> dict[int, Any]:
        return self.collect(self.send(jobs))

    def refresh(self) -> None:
        self.ask({})

    def ask_all(self, job: Job, purpose: str) -> dict[int, Any]:
        """For a job that every shard must do."""
        self.refresh()
        results = self.ask(dict.fromkeys(range(len(self.members)), job))
        self._require_answers(results, purpose)
        return results

    def restore(self, folder: Path | None) -> list[int]:
        """Every shard reads its part before any gives up its steps. Returns the saved generator."""
        numbers = range(len(self.members))
        try:
            generators = self.ask_all(("_prepare_restore", folder), "restore")
        except BaseException:
            self.send(dict.fromkeys(numbers, ("_finish_restore", False)))
            raise
        calls = self.send(dict.fromkeys(numbers, ("_finish_restore", True)))
        self.highest = 0.0
        self._require_answers(self.collect(calls, restoring=True), "restore")
        return list(generators[0])

    def shut_down(self) -> None:
        if self._running and ray.is_initialized():
            for member in self.members:
                ray.kill(member.actor)
        self._running = False
        for member in self.members:
            member.up = False

    def require_running(self) -> None:
        if not self._running:
            raise ShutdownError("this replay has been shut down")
        require_cluster()

    def _require_answers(self, results: Mapping[int, Any], purpose: str) -> None:
        if missing := [own.number for own in self.members if own.number not in results]:
            raise ShardError(
                f"shard {', '.join(map(str, missing))} could not {purpose}, being down; "
                "try again when status() shows it up"
            )

    def _call(self, member: Member, job: Job | None) -> Call:
        updates, member.updates = member.updates, []
        reference = member.actor.serve.remote((member.report.life, updates, self.highest, job))
        return Call(reference, next(self._tickets), member.life)

    def _probe(self, member: Member) -> None:
        if member.probe is not None and is_ready(member.probe.reference):
            probe, member.probe = member.probe, None
            member.probe_after = time.monotonic() + _SECONDS_BETWEEN_PROBES
            try:
                self._answer(member, probe, False)
            except ray.exceptions.RayTaskError as error:
                self._news.append(f"a shard cannot come back, and is left out: {error.cause}")
                member.probe_after = float("inf")
        elif member.probe is None and time.monotonic() >= member.probe_after:
            member.probe = self._call(member, None)

    def _answer(self, member: Member, call: Call, restoring: bool) -> Any:
        try:
            report, result = ray.get(call.reference)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            if call.ticket > member.ticket:
                member.ticket = call.ticket
                self._note_down(member, error)
            return None
        if call.ticket > member.ticket:
            member.ticket = call.ticket
            self._note_report(member, report, restoring and result is not None)
        return result

    def _note_down(self, member: Member, error: Exception) -> None:
        if member.up:
            member.up, member.updates = False, []
            self._news.append(
                f"shard {member.number} is down ({type(error).__name__}), so batches leave out "
                f"its {member.steps:,} steps until it is back"
            )

    def _note_report(self, member: Member, report: Report, restored: bool) -> None:
        before = member.report
        if report.life != before.life:
            if member.life == MOST_LIVES:
                raise ShardError(
                    f"shard {member.number} has been restarted or restored {MOST_LIVES:,} times, "
                    "and has no ids left; build the replay again, with resume=True"
                )
            member.life, member.updates = member.life + 1, []
            if not restored:
                self._note_restart(member, report)
        if report.trouble and report.trouble != before.trouble:
            self._news.append(f"shard {member.number} {report.trouble}")
        member.report, member.up = report, True
        self.highest = max(self.highest, report.highest)

    def _note_restart(self, member: Member, report: Report) -> None:
        before = member.report
        lost = max(report.lost - before.lost, before.next_id - report.born_with, 0)
        member.restarts, member.lost = member.restarts + 1, member.lost + lost
        origin = "from its checkpoint" if report.born_with else "empty, having no checkpoint"
        self._news.append(
            f"shard {member.number} came back {origin}, and lost at least {lost:,} steps; "
            "its earlier ids now count as evicted"
        )
