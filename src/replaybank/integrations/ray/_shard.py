"""The actor that holds one shard: an ordinary buffer and sampler, for writers and one client."""

import math
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from replaybank._casting import Ids
from replaybank._checkpoint.checkpoint import restore, save
from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import InputError, NothingToSampleError, ReplayError
from replaybank._nested import Fields
from replaybank._sampling.sampler import Sampler, source_of
from replaybank._sampling.views import View
from replaybank._store.buffer import Buffer
from replaybank.integrations.ray._mass_field import mass_field_of
from replaybank.integrations.ray._messages import IdLayout, StepMessage
from replaybank.integrations.ray._recovery import ROUTES, ShardCheckpoint

Job = tuple[Any, ...]  # a method of Shard, and its arguments
PriorityUpdate = tuple[Ids, np.ndarray]
Assigned = tuple[View, float | None]  # a view and beta
# The generation's token, updates, the highest mass, a pickle of what was assigned, and a job.
ShardRequest = tuple[bytes, list[PriorityUpdate], float, bytes | None, Job | None]
# A report, the shard's entries in Figures, and the job's result or error.
Answer = tuple["Report", tuple[Any, ...], Any, BaseException | None]
NO_MASS = (0, 0.0, math.inf, 0.0)  # the entries after the two ids


class ShardConfig(NamedTuple):
    """What every shard of one replay is built from."""

    capacities: list[int]
    buffer_options: dict[str, Any]
    sampler_options: dict[str, Any]
    checkpoints: Path | None
    checkpoint_every: float
    run_id: bytes  # tells this replay's checkpoints from an earlier one's


class Report(NamedTuple):
    """What seldom changes of a shard's state. It comes with every answer to the client."""

    token: bytes  # random, and new in each generation
    pid: int
    initial_next_id: int  # as this generation began
    steps_lost: int  # in all generations, as far as the shard can tell
    warning: str | None


class Shard:
    """The actor. Ray runs the constructor again at each restart, so it must never raise."""

    def __init__(self, config: ShardConfig, number: int) -> None:
        self._config, self._number, self._steps_lost = config, number, 0
        self._max_steps = IdLayout(len(config.capacities)).max_steps
        self._save_lock = threading.RLock()
        self._checkpoint: ShardCheckpoint | None = None
        self._warning: str | None = None
        self._start_error: ReplayError | None = None
        self._restored: Sampler | None = None
        self._caller = 0  # the serial of the latest FanOut
        self._next_sequence: dict[str, int] = {}  # by route, the number of its next message
        self._refusals: dict[str, dict[int, Exception]] = {}  # by route and number
        try:
            self._begin_generation(self._new_sampler())
        except ReplayError as error:
            self._start_error = error
            return
        if config.checkpoints is not None:
            try:
                self._recover(self._checkpoint_in(config.checkpoints))
            except (ReplayError, OSError) as error:
                self._warning = f"keeps no checkpoints: {error}"
            threading.Thread(target=self._save_periodically, daemon=True).start()

    # Called through Ray.

    def open(self, resume: bool) -> tuple[Report, tuple[Any, ...]]:
        """The client's first call, which raises the errors that the constructor cannot."""
        if self._start_error is not None:
            raise self._start_error
        if self._config.checkpoints is not None and self._checkpoint is None:
            checkpoint = self._checkpoint_in(self._config.checkpoints)
            if is_checkpoint(checkpoint.path):
                if not resume:
                    raise InputError(
                        f"{checkpoint.path} is an earlier run's checkpoint; pass resume=True to go "
                        "on from it, or name a new folder"
                    )
                self._resume_from(checkpoint.path)
                self._store.info.pop(ROUTES, None)  # the earlier run's writers are gone
            checkpoint.claim(self._store.next_id)
            self._checkpoint, self._warning = checkpoint, None
        return self._report(), self._take_figures()

    def write(self, route: str, sequence: int, is_oldest: bool, message: StepMessage) -> bool:
        """Add a writer's steps unless they have come before, or return False if it is too early.

        It follows a gap only as the writer's oldest unanswered message. The rest was then answered,
        and lost with a generation, whose end cut the episodes.
        """
        expected = self._next_sequence.get(route, 0)
        if sequence < expected:
            if refusal := self._refusals.get(route, {}).get(sequence):
                raise refusal
            return True
        if sequence > expected and not is_oldest:
            return False
        try:
            with self._store.lock:  # a checkpoint gets the whole message and its number, or neither
                routes = self._store.info.setdefault(ROUTES, {})
                routes[route] = self._next_sequence[route] = sequence + 1
                if self._store.next_id + message.size > self._max_steps:
                    raise InputError(f"its ids are used up, after {self._max_steps:,} steps")
                message.add_to(self._store, route)
        except Exception as error:
            self._refusals.setdefault(route, {})[sequence] = _portable(error)
            raise
        self._changes += 1
        if self._checkpoint:
            self._checkpoint.write_count(self._steps_lost + self._store.next_id)
        return True

    def confirm(self, route: str, forget: bool) -> None:
        """Note that the writer has had every answer. With `forget`, no message can follow."""
        with self._store.lock:
            (routes := self._store.info.get(ROUTES, {})).pop(route, None)
            if not routes:
                self._store.info.pop(ROUTES, None)
        self._refusals.pop(route, None)
        if forget:
            self._next_sequence.pop(route, None)

    def saved_by(self, shard: int, route: str) -> int:
        """How many of the route's messages a shard that has died will come back with."""
        folder = self._config.checkpoints
        return 0 if folder is None else self._checkpoint_in(folder, shard).next_sequence(route)

    def serve(self, caller: int, requests: Sequence[ShardRequest]) -> list[Answer]:
        """Answer the client's requests in order. One that fails does not stop the rest."""
        if self._start_error is not None:
            raise self._start_error
        if caller < self._caller:  # its priorities would overwrite later ones
            raise InputError("the relay has been replaced")
        self._caller = caller
        answers: list[Answer] = []
        for request in requests:
            try:
                result, error = self._carry_out(request), None
                self._figures = self._take_figures()
            except Exception as raised:
                result, error = None, _portable(raised)
            answers.append((self._report(), self._figures, result, error))
        return answers

    # Jobs.

    def query(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """The result of a method of StoreSource that changes nothing."""
        return method(self._source, *arguments)

    def draw(self, count: int, seed: list[int]) -> Fields | None:
        """Rows whose `weight` is their mass, since only the client can make that a weight."""
        self._source.reseed(np.random.SeedSequence([*seed, self._number]))
        try:
            fields = self._source.draw(count, None)[0]
        except NothingToSampleError:
            return None
        if self._source.prioritized:
            fields["weight"] = self._source.masses(fields["id"])
        return fields

    def draw_distinct(self, count: int, seed: list[int]) -> Fields | None:
        self._source.reseed(np.random.SeedSequence([*seed, self._number]))
        try:
            return self._source.draw_distinct(count)
        except NothingToSampleError:
            return None

    def check_view(self, view: View) -> None:
        self._source.prepare_view(view)

    def assigned(self) -> Assigned:
        return self._source.view, self._source.beta

    def set_highest(self, mass: float) -> None:
        self._source.set_highest(mass)
        self._changes += 1

    def update(self, ids: Ids, fields: Fields, apply: bool) -> int:
        """Make a Buffer.update, or without `apply` only check it."""
        write = self._source.prepare_update(ids, fields)
        if mass_field := mass_field_of(self._source.select):
            mass_field.check_update(fields)
        self._changes += apply
        return write() if apply else 0

    def save(self, folder: Path | None, generator: list[int]) -> bool:
        """Save with the client's generator in place of the sampler's, which each draw reseeds."""
        self._source.rng.restore(generator)
        if folder is not None:
            with self._save_lock:
                save(self._sampler, self._checkpoint_in(folder).path)
        elif self._checkpoint:
            self._save_checkpoint(self._checkpoint)
        else:
            raise InputError(f"it {self._warning}")
        return True

    def prepare_restore(self, folder: Path) -> tuple[list[int], Assigned]:
        """Read a saved part beside the present steps, and return what it holds for the client."""
        restore(sampler := self._new_sampler(), self._checkpoint_in(folder).path)
        self._restored = sampler
        return source_of(sampler).state().generator, (sampler.view, sampler.beta)

    def finish_restore(self, commit: bool) -> bool:
        restored, self._restored = self._restored, None
        if commit and restored is not None:
            with self._save_lock:
                self._begin_generation(restored)
                if self._checkpoint:  # or a crash would undo the restore
                    self._checkpoint.write_count(self._steps_lost + self._store.next_id)
                    self._save_or_warn(self._checkpoint)
        return True

    def _carry_out(self, request: ShardRequest) -> Any:
        """It skips updates and a job that were meant for another generation."""
        token, updates, highest_mass, assigned, job = request
        if token != self._token:
            updates, job = [], None
        if assigned:
            self._source.take_on(*pickle.loads(assigned))
        for ids, errors in updates:
            self._source.update_priorities(ids, errors)
            self._changes += 1
        if self._source.prioritized:
            self._source.raise_highest(highest_mass)
        return job[0](self, *job[1:]) if job else None

    def _report(self) -> Report:
        history = (self._initial_next_id, self._steps_lost, self._warning)
        return Report(self._token, os.getpid(), *history)

    def _take_figures(self) -> tuple[Any, ...]:
        source, store = self._source, self._store
        highest_mass = source.highest_mass() if source.prioritized else 0.0
        return store.first_id, store.next_id, *source.priority_stats(), highest_mass

    def _new_sampler(self) -> Sampler:
        buffer = Buffer(self._config.capacities[self._number], **self._config.buffer_options)
        return Sampler(buffer, **self._config.sampler_options)

    def _checkpoint_in(self, folder: Path, shard: int | None = None) -> ShardCheckpoint:
        number, shards = self._number if shard is None else shard, len(self._config.capacities)
        return ShardCheckpoint(folder, number, shards, self._config.run_id)

    def _begin_generation(self, sampler: Sampler) -> None:
        sampler.buffer.cut()  # the rest of the open episodes is lost
        self._sampler, self._source = sampler, source_of(sampler)
        self._store = self._source.store
        self._token, self._initial_next_id = os.urandom(8), self._store.next_id
        for route, sequence in self._store.info.get(ROUTES, {}).items():
            self._next_sequence[route] = max(sequence, self._next_sequence.get(route, 0))
        self._changes = self._changes_saved = 0
        # They stand while taking new ones raises, as a filter that cannot match makes it do.
        self._figures = (self._store.first_id, self._store.next_id, *NO_MASS)

    def _resume_from(self, path: Path) -> None:
        restore(self._sampler, path)
        self._begin_generation(self._sampler)

    def _recover(self, checkpoint: ShardCheckpoint) -> None:
        count = checkpoint.read_count()
        if is_checkpoint(checkpoint.path):
            if count is None:
                raise InputError(f"{checkpoint.path} belongs to another run")
            try:
                self._resume_from(checkpoint.path)
            except ReplayError as error:
                moved = checkpoint.set_aside()
                self._warning = f"started empty: {error}. The checkpoint was moved to {moved}"
        self._steps_lost = max(0, (count or 0) - self._store.next_id)
        checkpoint.claim(self._steps_lost + self._store.next_id)
        self._checkpoint = checkpoint

    def _save_periodically(self) -> None:
        while True:
            time.sleep(self._config.checkpoint_every)
            if self._checkpoint and self._changes != self._changes_saved:
                self._save_or_warn(self._checkpoint)

    def _save_or_warn(self, checkpoint: ShardCheckpoint) -> None:
        try:
            self._save_checkpoint(checkpoint)
        except Exception as error:
            self._warning = f"could not save its checkpoint: {error}"

    def _save_checkpoint(self, checkpoint: ShardCheckpoint) -> None:
        with self._save_lock:
            if checkpoint.read_count() is None:
                raise InputError(f"{checkpoint.path} was removed, or another run has taken it over")
            changes = self._changes
            save(self._sampler, checkpoint.path)
            self._changes_saved = changes
        if self._warning and self._warning.startswith("could not save"):
            self._warning = None


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a plain one in its place if it has no pickle."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    if not isinstance(copy, ReplayError):
        copy.add_note(trace)
    return copy
