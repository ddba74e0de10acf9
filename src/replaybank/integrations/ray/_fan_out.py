"""Takes the client's requests to every shard, and makes one reply of their answers."""

import pickle
import time
from typing import Any, NamedTuple

import numpy as np
import ray

from replaybank._casting import Ids
from replaybank._errors import ReplayError
from replaybank.integrations.ray._messages import IdLayout, merge_rows, with_prefix
from replaybank.integrations.ray._shard import (
    NO_MASS,
    Answer,
    Job,
    PriorityUpdate,
    Report,
    Shard,
    ShardRequest,
)

_SECONDS_TO_FETCH = 2
Draw = tuple[bytes, list[int], bool]  # each row's shard, a seed, and whether rows differ in length


class Request(NamedTuple):
    """What the client asks of all the shards at once. Carrying it out again does no harm."""

    tokens: list[bytes]  # of the generation that it is meant for, by shard
    id_prefixes: list[int]  # likewise
    updates: list[tuple[bytes, bytes]]  # ids and errors, which pickle faster than as arrays
    highest_mass: float
    assigned: bytes | None
    jobs: dict[int, Job]
    draw: Draw | None  # in place of jobs


class Figures(NamedTuple):
    """Numbers that change with every call, each by shard. One that is down has no mass."""

    first_id: list[int]
    next_id: list[int]
    eligible: list[int]
    total_mass: list[float]
    least_mass: list[float]
    highest_mass: list[float]


class Down(NamedTuple):
    """Why a shard is left out."""

    reason: str
    is_error: bool = False  # whether the learner gets an error, and not a warning


class Reply(NamedTuple):
    """The answer to a Request, laid out so that the client need not go through the shards."""

    reports: bytes  # a pickle of each shard's Report or Down by number, which seldom changes
    figures: list[list[Any]]  # the fields of Figures
    result: Any  # merged rows, or the jobs' results by shard
    error: BaseException | None


def is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


class FanOut:
    """Calls the shards. One that has failed is left out, at no wait, until it answers again."""

    def __init__(self, actors: list[Any], timeout: float, serial: int) -> None:
        self._actors, self._timeout, self._id_layout = actors, timeout, IdLayout(len(actors))
        self._serial = serial  # a shard that has heard from a higher one ignores this one
        self._down: dict[int, Down] = {}
        self._probes: dict[int, Any] = {}  # by failed shard, a call that asks whether it is back

    def exchange(self, requests: list[Request]) -> list[Reply]:
        """Carry out these requests in order, with one call to each shard."""
        shares = zip(*map(self._shares, requests), strict=True)
        calls = {
            number: actor.serve.remote(self._serial, share)
            for number, (actor, share) in enumerate(zip(self._actors, shares, strict=True))
            if number not in self._probes or self._is_back(number)
        }
        deadline, answers = time.monotonic() + self._timeout, {}
        for number, call in calls.items():
            # After a hung shard has used up the time, the others' answers must still be fetched.
            left = max(deadline - time.monotonic(), min(self._timeout, _SECONDS_TO_FETCH))
            try:
                answers[number] = ray.get(call, timeout=left)
                self._down.pop(number, None)
            except ray.exceptions.GetTimeoutError:
                self._leave_out(number, Down(f"no answer in {self._timeout:g} seconds", True))
            except ray.exceptions.RayTaskError as error:  # as when it cannot start again
                self._leave_out(number, Down(str(error.cause), number not in self._down))
            except ray.exceptions.RayError as error:
                self._leave_out(number, Down(type(error).__name__))
        return [
            self._reply(request, {number: each[at] for number, each in answers.items()})
            for at, request in enumerate(requests)
        ]

    def _shares(self, request: Request) -> list[ShardRequest]:
        """Each shard's part of a request. An id of another generation is no shard's."""
        jobs = request.jobs
        if request.draw:
            row_shards, seed, _ = request.draw
            counts = enumerate(np.bincount(np.frombuffer(row_shards, np.int64)).tolist())
            jobs = {number: (Shard.draw, rows, seed) for number, rows in counts if rows}
        updates: list[list[PriorityUpdate]] = [[] for _ in self._actors]
        for ids, errors in request.updates:
            for prefix, its_updates in zip(request.id_prefixes, updates, strict=True):
                local_ids: Ids = np.frombuffer(ids, np.int64) ^ prefix
                if (own := (local_ids >= 0) & (local_ids < self._id_layout.max_steps)).any():
                    its_updates.append((local_ids[own], np.frombuffer(errors, np.float64)[own]))
        return [
            (token, updates[number], request.highest_mass, request.assigned, jobs.get(number))
            for number, token in enumerate(request.tokens)
        ]

    def _reply(self, request: Request, answers: dict[int, Answer]) -> Reply:
        reports: dict[int, Report | Down] = dict(self._down)
        figures: list[tuple[Any, ...]] = [(0, 0, *NO_MASS)] * len(self._actors)
        results, errors = {}, []
        for number, answer in answers.items():
            reports[number], figures[number], result, error = answer
            if error is not None:
                errors.append(naming_shard(number, error))
            elif result is not None:
                results[number] = result
        merged: Any = results
        if request.draw and results:
            row_shards, _, ragged = request.draw
            parts = {n: with_prefix(rows, request.id_prefixes[n]) for n, rows in results.items()}
            try:
                merged = merge_rows(parts, np.frombuffer(row_shards, np.int64), ragged)
            except (ReplayError, MemoryError) as error:
                errors.append(error)
        columns = list(map(list, zip(*figures, strict=True)))
        return Reply(pickle.dumps(reports), columns, merged, errors[0] if errors else None)

    def _leave_out(self, number: int, why: Down) -> None:
        self._down[number], self._probes[number] = why, self._actors[number].__ray_ready__.remote()

    def _is_back(self, number: int) -> bool:
        if not is_ready(self._probes[number]):
            return False
        try:
            ray.get(self._probes.pop(number))
        except ray.exceptions.RayError:
            self._probes[number] = self._actors[number].__ray_ready__.remote()
        return number not in self._probes


def naming_shard(number: int, error: BaseException) -> BaseException:
    """An error that a shard raised, saying which."""
    if isinstance(error, ReplayError):
        error.args = (f"shard {number}: {error}",)
    else:
        error.add_note(f"in shard {number}")
    return error
