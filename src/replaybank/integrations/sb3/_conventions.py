"""How Stable-Baselines3 stores and shapes things, where that differs from an environment's way."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from replaybank._errors import InputError
from replaybank._formats.load import load
from replaybank._nested import named_leaves
from replaybank._store.buffer import Buffer
from replaybank._store.spaces import schema_of


def stored_action_space(space: Any) -> Any:
    """Box actions reach a buffer scaled to [-1, 1], and leave it as float32."""
    if not isinstance(space, spaces.Box):
        return space
    return spaces.Box(-1, 1, space.shape, np.float32 if space.dtype == np.float64 else space.dtype)


def scaled_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    width = np.where(space.high > space.low, space.high - space.low, 1)
    scaled: np.ndarray = 2 * (actions - space.low) / width - 1
    return scaled.astype(stored_action_space(space).dtype)


def in_shape(values: Any, space: Any) -> Any:
    """Rows in the space's own shape, without the axis of 1 that discrete values may have."""
    if isinstance(space, spaces.Dict):
        return {key: in_shape(values[key], member) for key, member in space.spaces.items()}
    return np.reshape(values, (-1, *space.shape))


def as_columns(values: Any) -> Any:
    """The reverse, for observations."""
    if isinstance(values, dict):
        return {key: as_columns(member) for key, member in values.items()}
    return values[:, None] if values.ndim == 1 else values


def demonstrations(
    demos: Any, observation_space: Any, action_space: Any, options: Mapping[str, Any]
) -> Buffer:
    """Their actions stay on the environment's scale, and are rescaled as they are drawn."""
    like = (observation_space, action_space)
    buffer = demos if isinstance(demos, Buffer) else load(demos, like=like, **options)
    if buffer._store.schema is None:
        raise InputError("demos is a Buffer with no steps and no like=, so it cannot be checked")
    found = dict(
        named_leaves({"obs": buffer._store.schema.obs, "action": buffer._store.schema.action})
    )
    wanted = dict(named_leaves(schema_of(like).stored))
    for name in {**wanted, **found}:
        own, needed = found.get(name), wanted.get(name)
        if not (
            own
            and needed
            and own.shape == needed.shape
            and (own.dtype.kind == "f") == (needed.dtype.kind == "f")
        ):
            raise InputError(
                f"{name} is {own or 'absent'} in the demonstrations, "
                f"but {needed or 'absent'} in the environment"
            )
    return buffer
