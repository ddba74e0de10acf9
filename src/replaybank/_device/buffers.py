"""Copies steps between a Buffer and a DeviceStore."""

from typing import NamedTuple

import numpy as np

from replaybank._casting import as_numbers, as_rewards
from replaybank._device.fields import Field, Tensor, bits_of, require_tensor, torch
from replaybank._device.store import (
    NEXT_UNKNOWN,
    SERVED,
    TERMINATED,
    TRUNCATED,
    DeviceStore,
    flags_of,
)
from replaybank._errors import InputError
from replaybank._nested import Nested, leaves, map_leaves, map_named
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.schema import Steps
from replaybank._store.writing import add_rows, schema_for

_CHUNK_BYTES = 1 << 25


class DemoColumn(NamedTuple):
    """A buffer's episodes end to end, each followed by a row for its last observation."""

    obs: Nested
    action: Nested
    reward: np.ndarray
    flags: np.ndarray


def demo_column(demos: Buffer) -> DemoColumn:
    store = store_of(demos)
    with store.lock:
        if not len(demos):
            raise InputError("demos is empty; it is copied once, so fill it first")
        ids = store.held_ids()
        episodes = store.read(ids, ["episode"])["episode"]
        order = episodes.argsort(kind="stable")
        ids, episodes = ids[order], episodes[order]
        ends = np.flatnonzero(np.diff(episodes, append=-1)) + 1
        names = ["obs", "action", "reward", "terminated", "truncated", "next_known"]
        steps = store.read(ids, names, references=True)
        lasts = store.read(ids[ends - 1], ["next_obs"], references=True)
    steps, lasts = store.decoded(steps), store.decoded(lasts)
    flags = flags_of(steps["terminated"], steps["truncated"], ~steps["next_known"])
    if not (flags & SERVED).any():
        raise InputError("demos has no step whose next_obs is known")

    def spaced(values: np.ndarray, between: object = 0) -> np.ndarray:
        return np.insert(values, ends, between, axis=0)  # type: ignore[call-overload,no-any-return]

    return DemoColumn(
        map_leaves(spaced, steps["obs"], lasts["next_obs"]),
        map_leaves(spaced, steps["action"]),
        spaced(steps["reward"]),
        spaced(flags),
    )


def put_demos(store: DeviceStore, column: DemoColumn) -> None:
    """Fill a new store's last column, which also fixes its fields."""

    def as_tensor(name: str, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        require_tensor(name, tensor, tensor.device)
        return tensor

    demos, rows = map_named(as_tensor, column._asdict(), "demos"), slice(store.demo_start, -1)
    store.define(demos["obs"], demos["action"])
    pairs = zip(
        leaves((store.obs, store.action)), leaves((demos["obs"], demos["action"])), strict=True
    )
    for field, values in pairs:
        field.bits[rows] = bits_of(values)
    store.reward[rows], store.flags[rows] = demos["reward"], demos["flags"]
    store.index()


def to_buffer(store: DeviceStore) -> Buffer:
    """The environments' steps in order of age, each in the stream of its environment's number."""
    buffer = Buffer(store.num_envs * (store.height - 1))
    host, by_age = store_of(buffer), store.rows_by_age().cpu().numpy()
    flags, rewards = store.flags.cpu().numpy(), store.reward.cpu().numpy()
    envs, places = flags[by_age].nonzero()
    # Columns advance unevenly, so a step's time is told by the number of steps that follow it.
    later = np.bincount(envs).cumsum()[envs] - np.arange(len(envs))
    order = np.argsort(-later, kind="stable")
    envs, places = envs[order], places[order]
    chunks = min(len(envs), store.nbytes // _CHUNK_BYTES + 1)
    for chunk in np.array_split(np.arange(len(envs)), chunks) if chunks else ():
        env, place = envs[chunk], places[chunk]
        row, next_row = by_age[env, place], by_age[env, place + 1]
        steps = Steps(
            _on_host(store.obs, row),
            _on_host(store.action, row),
            as_rewards("reward", rewards[row]),
            _on_host(store.obs, next_row),
            flags[row] & TERMINATED > 0,
            flags[row] & TRUNCATED > 0,
            {},
        )
        schema, known = schema_for(host, steps, 1), flags[row] & NEXT_UNKNOWN == 0
        with host.warnings_muted():
            add_rows(host, schema, steps, env.tolist(), known)
    return buffer


def _on_host(fields: Nested, rows: np.ndarray) -> Nested:
    def take(field: Field) -> np.ndarray:
        return as_numbers("a field", field.take(torch.from_numpy(rows).to(field.bits.device)))

    return map_leaves(take, fields)
