"""Sound tables of every kind, to be damaged."""

import functools

import numpy as np

from fuzz import datasets
from fuzz.datasets import steps, without


def prepare(rng, folder):
    return datasets.prepare(rng, folder, seeds())


@functools.cache
def seeds():
    full = steps()
    obs, row = full["observations"], np.arange(12)
    counted = {**without(full, "next_observations"), "episode": row // 4, "step": row % 4}
    numbered = {"obs_0": obs[:, 0], "obs_1": obs[:, 1], **without(counted, "observations")}
    coach = {
        **{"episode_id": [f"run {n}" for n in row // 4], "state_feature_0": obs[:, 1]},
        **{name: [None if n % 4 == 3 else 1.0 for n in row] for name in ("action", "reward")},
    }
    nested = {"obs": {"a": obs, "b": row}, "action": obs[:, 1], "done": row % 4 == 3, "x": obs}
    in_turns = {name: own[np.argsort(row % 4, kind="stable")] for name, own in numbered.items()}
    as_lists = {name: own.tolist() for name, own in full.items()}
    tables = (full, numbered, coach, nested, in_turns, as_lists)
    episodes = [{"obs": obs[:5].tolist(), "actions": [1] * 4, "rewards": [0.5] * 4, "done": True}]
    by_position = {"columns": {"obs": "array[0:2]", "action": "array[4]"}}
    plain = [
        *({"a.csv": _cells(table)} for table in (full, numbered, coach, in_turns)),
        *({"a.jsonl": _records(table)} for table in tables[:5]),
        *({"a.parquet": table} for table in tables),
        {"a.arrow": nested},
        {"a.csv": [["Monday's run"], [], *_cells(numbered), ["total", "", "", "4.5"]]},
        {"a.json": {"env": "x", "steps": _records(nested)}},
        {"a.json": as_lists},
        {"a.jsonl": episodes * 2},
        {"a.jsonl": [{"type": "SampleBatch", **as_lists}] * 2},
        {"part-1.csv": _cells(numbered), "part-2.csv": _cells(numbered)},
        {"part-1.parquet": nested, "part-2.parquet": nested},
    ]
    return [*((files, {}) for files in plain), ({"a.csv": _cells(numbered)[1:]}, by_position)]


def _records(columns):
    if not isinstance(columns, dict):
        return np.asarray(columns).tolist()
    rows = zip(*map(_records, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _cells(columns):
    return [list(columns), *(list(record.values()) for record in _records(columns))]
