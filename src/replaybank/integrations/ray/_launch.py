"""Starts the shards' actors in the caller's cluster."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ray

from replaybank._arguments import instance_of, whole_number
from replaybank._errors import InputError
from replaybank._paths import as_path
from replaybank.integrations.ray._cluster import ShardError, raised_in, require_cluster
from replaybank.integrations.ray._fleet import Fleet
from replaybank.integrations.ray._ids import MOST_SHARDS
from replaybank.integrations.ray._recipe import Recipe
from replaybank.integrations.ray._shard import Plan, Report, Shard

# A shard must take its calls one at a time and in order, and a failed call must not be repeated.
_FIXED_OPTIONS = {"max_concurrency": 1, "max_task_retries": 0}
_DEFAULT_OPTIONS = {"max_restarts": -1, "scheduling_strategy": "SPREAD"}


def capacities(capacity: Any, shards: Any) -> list[int]:
    if isinstance(capacity, Iterable) and not isinstance(capacity, str):
        each = [whole_number("capacity", own) for own in capacity]
        if shards is not None and shards != len(each):
            raise InputError(f"capacity lists {len(each)} shards, but shards is {shards}")
        whole_number("the number of shards", len(each), 1, MOST_SHARDS)
        return each
    count = 2 if shards is None else whole_number("shards", shards, 1, MOST_SHARDS)
    share, left = divmod(whole_number("capacity", capacity, count, 2**62), count)
    return [whole_number("a shard's capacity", share + (n < left)) for n in range(count)]


def absolute(name: str, path: Any) -> Path | None:
    """An actor's working folder need not be the caller's."""
    return None if path is None else as_path(name, path).absolute()


def launch(
    recipe: Recipe,
    sizes: list[int],
    checkpoints: Path | None,
    checkpoint_every: float,
    resume: bool,
    actor_options: Mapping[str, Any] | None,
) -> Fleet:
    if resume and checkpoints is None:
        raise InputError("resume=True needs the checkpoints= folder to go on from")
    options = _checked_options(actor_options)
    require_cluster()
    kind, run, actors = ray.remote(Shard).options(**options), os.urandom(16), []
    try:
        for number, size in enumerate(sizes):
            plan = Plan(recipe, size, number, len(sizes), checkpoints, checkpoint_every, run)
            actors.append(kind.remote(plan))
        opening = [actor.open.remote(resume) for actor in actors]
        return Fleet(actors, [_first_report(*pair) for pair in enumerate(opening)])
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        raise


def _checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    given = {} if given is None else given
    instance_of("actor_options", given, Mapping)
    for name in given.keys() & {*_FIXED_OPTIONS, "name", "allow_out_of_order_execution"}:
        raise InputError(f"actor_options cannot set {name!r}")
    return {**_DEFAULT_OPTIONS, **given, **_FIXED_OPTIONS}


def _first_report(number: int, reference: Any) -> Report:
    try:
        report: Report = ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise raised_in(number, error) from None
    except ray.exceptions.RayError as error:
        raise ShardError(f"shard {number} could not start: {error}") from None
    return report
