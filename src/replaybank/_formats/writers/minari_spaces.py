"""Describes spaces and the environment as Minari's metadata does, without importing Gymnasium."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._casting import INT64
from replaybank._errors import InputError
from replaybank._formats.writers.layout import Layout
from replaybank._formats.writers.steps import Column, Steps
from replaybank._nested import Fields, Nested, named_leaves
from replaybank._store.schema import Spec
from replaybank._store.spaces import spaces_of

Description = dict[str, Any]


def describe_environment(steps: Steps, layout: Layout, like: Any, losses: list[str]) -> Fields:
    """Entries for metadata.json. Without `like`, the spaces are ones that hold the data."""
    spaces = None if like is None else dict(named_leaves(_by_part(like)))

    def describe(column: Column) -> Description:
        if spaces is None:
            return _derived(column, steps)
        return _given(column, spaces[column.name], losses)

    return {
        "observation_space": json.dumps(_nested(layout.obs, describe)),
        "action_space": json.dumps(_nested(layout.action, describe)),
        **_env_spec(like, losses),
    }


def require_matching_spaces(like: Any, fields: Fields) -> None:
    for name, space in _by_part(like).items():
        theirs, ours = (
            {leaf_name: tuple(leaf.shape) for leaf_name, leaf in named_leaves(node, name)}
            for node in (space, fields[name])
        )
        if theirs != ours:
            raise InputError(f"like has the shapes {theirs}, but the steps have {ours}")


def _by_part(like: Any) -> Fields:
    return dict(zip(("obs", "action"), spaces_of(like), strict=True))


def _nested(columns: Nested, describe: Callable[[Column], Description]) -> Description:
    if isinstance(columns, tuple):
        return {"type": "Tuple", "subspaces": [_nested(own, describe) for own in columns]}
    if isinstance(columns, dict):
        members = {key: _nested(own, describe) for key, own in columns.items()}
        return {"type": "Dict", "subspaces": members}
    return describe(columns)


def _given(column: Column, space: Any, losses: list[str]) -> Description:
    if space.dtype != column.spec.dtype:
        losses.append(
            f"{column.name} was written as {column.spec.dtype}, but its space is {space.dtype}; "
            "to convert the values, load them with like="
        )
    if hasattr(space, "low"):
        return _box(Spec(space.shape, space.dtype), space.low, space.high)
    if hasattr(space, "nvec"):
        start = getattr(space, "start", np.zeros_like(space.nvec))
        sizes = {"nvec": space.nvec.tolist(), "start": start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if hasattr(space, "start"):
        return _discrete(int(space.start), int(space.n))
    if hasattr(space, "n"):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    return _widest_box(column.spec)


def _derived(column: Column, steps: Steps) -> Description:
    """The data shows no true bounds, so a box is as wide as its type."""
    if column.spec == Spec((), INT64):
        successor = Column(("next_obs", *column.path[1:]), column.spec)
        least = most = 0
        for chunk in steps.read((column, successor) if column.path[0] == "obs" else (column,)):
            least, most = min(least, int(np.min(chunk))), max(most, int(np.max(chunk)))
        if most - least < LARGEST_COUNT:
            return _discrete(least, most - least + 1)
    return _widest_box(column.spec)


def _widest_box(spec: Spec) -> Description:
    if spec.dtype.kind in "iu":
        return _box(spec, np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
    return _box(spec, 0, 1) if spec.dtype.kind == "b" else _box(spec, -np.inf, np.inf)


def _box(spec: Spec, low: Any, high: Any) -> Description:
    low, high = (np.full(spec.shape, bound, spec.dtype).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": str(spec.dtype), "shape": spec.shape, "low": low, "high": high}


def _discrete(start: int, count: int) -> Description:
    return {"type": "Discrete", "dtype": "int64", "start": start, "n": count}


def _env_spec(like: Any, losses: list[str]) -> Fields:
    if hasattr(like, "single_observation_space"):  # its own spec would make many environments
        like = getattr(like.unwrapped, "envs", [None])[0]
    spec = getattr(like, "spec", None)
    try:
        return {} if spec is None else {"env_spec": spec.to_json()}
    except (TypeError, ValueError):
        losses.append("the environment's spec is not JSON, so Minari cannot recover it")
        return {}
