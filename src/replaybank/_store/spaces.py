"""Reads `like=`: Gymnasium environments and spaces, told by their attributes and not imported."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._casting import NUMERIC_KINDS
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Nested, dotted, map_named
from replaybank._store.schema import Schema, Spec


def spaces_of(like: Any) -> tuple[Nested, Nested]:
    """One environment's observation and action spaces, as nested dicts and tuples of leaves."""
    if isinstance(like, tuple | list) and len(like) == 2:
        pair = tuple(like)
    elif hasattr(like, "single_observation_space"):
        pair = (like.single_observation_space, like.single_action_space)
    elif hasattr(like, "observation_space") and not callable(like.observation_space):
        pair = (like.observation_space, like.action_space)
    elif getattr(like, "possible_agents", None):
        pair = _shared_by_agents(like)
    else:
        raise InputTypeError(
            "like must be an environment, an (observation_space, action_space) pair "
            f"or a Buffer, not {type(like).__name__}"
        )
    return _unfold("obs", pair[0]), _unfold("action", pair[1])


def schema_of(like: Any) -> Schema:
    def spec(_: str, space: Any) -> Spec:
        return Spec(tuple(map(int, space.shape)), np.dtype(space.dtype).newbyteorder("="))

    obs_space, action_space = spaces_of(like)
    return Schema(map_named(spec, obs_space), map_named(spec, action_space))


def time_limit_of(like: Any) -> int | None:
    """The step limit of an environment, or of a vector environment's members."""
    members = getattr(getattr(like, "unwrapped", None), "envs", None)
    env = members[0] if members else like
    spec = getattr(env, "spec", None)
    # make_vec leaves an overridden limit among the spec's arguments.
    limit = getattr(spec, "kwargs", {}).get("max_episode_steps") or getattr(
        spec, "max_episode_steps", None
    )
    # A TimeLimit put on by hand leaves no trace in an unregistered environment's spec, and
    # envpool's limit is in a config that wrappers do not pass on.
    while limit is None and env is not None:
        attributes = getattr(env, "__dict__", {})
        config = getattr(attributes.get("spec"), "config", None)
        limit = attributes.get("_max_episode_steps", getattr(config, "max_episode_steps", None))
        env = attributes.get("env", attributes.get("venv"))
    return None if limit is None or limit >= LARGEST_COUNT else int(limit)  # that is envpool's none


def _shared_by_agents(env: Any) -> tuple[Any, ...]:
    pairs = {
        agent: (env.observation_space(agent), env.action_space(agent))
        for agent in env.possible_agents
    }
    (first, pair), *others = pairs.items()
    for agent, other in others:
        if schema_of(other) != schema_of(pair):
            raise InputError(
                f"the agents {first!r} and {agent!r} differ in shapes or dtypes, so one buffer "
                "cannot hold both; pad their spaces to match, or give each kind a buffer"
            )
    return pair


def _unfold(name: str, space: Any) -> Nested:
    members = getattr(space, "spaces", space if isinstance(space, Mapping | tuple) else None)
    if isinstance(members, Mapping):
        return {key: _unfold(dotted(name, key), member) for key, member in members.items()}
    if members is not None and hasattr(space, "__getitem__") and type(space).__name__ != "OneOf":
        return tuple(_unfold(dotted(name, i), member) for i, member in enumerate(members))
    dtype = getattr(space, "dtype", None)
    if getattr(space, "shape", None) is not None and dtype is not None:
        with contextlib.suppress(TypeError):  # scripts assign types, such as np.float32
            if np.dtype(dtype).kind in NUMERIC_KINDS:
                return space
    raise InputTypeError(
        f"the space of {name} is a {type(space).__name__}, which has no fixed numeric shape; "
        "wrap the environment so that it gives NumPy arrays"
    )
