"""How Stable-Baselines3 stores and shapes things, where that differs from an environment's way."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from replaybank._errors import FormatError, InputError, warn
from replaybank._formats.load import load
from replaybank._formats.load_checks import tolerant_bounds
from replaybank._nested import named_leaves
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.spaces import schema_of


def stored_action_space(space: Any) -> Any:
    """The space of the actions that reach a buffer: a Box is scaled to [-1, 1], in float32."""
    if not isinstance(space, spaces.Box):
        return space
    return spaces.Box(-1, 1, space.shape, np.float32 if space.dtype == np.float64 else space.dtype)


def scaled_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    width = np.where(space.high > space.low, space.high - space.low, 1)
    scaled: np.ndarray = 2 * (actions - space.low) / width - 1
    return scaled.clip(-1, 1).astype(stored_action_space(space).dtype)


def in_shape(values: Any, space: Any) -> Any:
    """Rows in the space's own shape, without the axis of 1 that discrete values may have."""
    if isinstance(space, spaces.Dict):
        return {key: in_shape(values[key], member) for key, member in space.spaces.items()}
    return np.reshape(values, (-1, *space.shape))


def as_columns(values: Any) -> Any:
    """Observations with an axis of 1 for discrete values, as SB3 gives them."""
    if isinstance(values, dict):
        return {key: as_columns(member) for key, member in values.items()}
    return values[:, None] if values.ndim == 1 else values


def channels_first(images: np.ndarray) -> np.ndarray:
    return np.moveaxis(images, -1, -3)


def demonstrations(
    demos: Any, observation_space: Any, action_space: Any, options: Mapping[str, Any]
) -> tuple[Buffer, list[str]]:
    """The demonstrations as they were recorded, and the names of their images with channels last.

    SB3 transposes such images on their way from the environment, so these must be transposed too.
    """
    like, last = (
        (observation_space, action_space),
        (_channels_last(observation_space), action_space),
    )
    buffer = demos if isinstance(demos, Buffer) else _loaded(demos, like, last, options)
    schema = store_of(buffer).schema
    if schema is None:
        raise InputError("demos is a Buffer with no steps and no like=, so it cannot be checked")
    found = dict(named_leaves({"obs": schema.obs, "action": schema.action}))
    wanted, untransposed = (dict(named_leaves(schema_of(pair).stored)) for pair in (like, last))
    transposed = []
    for name in {**wanted, **found}:
        spec, needed = found.get(name), wanted.get(name)
        if _fits(spec, needed):
            continue
        if not _fits(spec, untransposed.get(name)):
            raise InputError(
                f"{name} is {spec or 'absent'} in the demonstrations, "
                f"but {needed or 'absent'} in the environment"
            )
        transposed.append(name)
    _check_actions(buffer, action_space)
    return buffer, transposed


def _loaded(demos: Any, like: Any, last: Any, options: Mapping[str, Any]) -> Buffer:
    if schema_of(last) != schema_of(like):
        with contextlib.suppress(FormatError):  # then they may be in SB3's layout already
            unstacked: dict[str, Any] = {**options, "frame_stack": None}
            return load(demos, like=last, **unstacked)
    return load(demos, like=like, **options)


def _channels_last(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _channels_last(member) for key, member in space.spaces.items()})
    if not is_image_space(space):
        return space
    return spaces.Box(0, 255, (*space.shape[1:], space.shape[0]), space.dtype)


def _fits(spec: Any, needed: Any) -> bool:
    if spec is None or needed is None:
        return False
    return bool(
        spec.shape == needed.shape and (spec.dtype.kind == "f") == (needed.dtype.kind == "f")
    )


def _check_actions(buffer: Buffer, space: Any) -> None:
    if len(buffer) == 0:
        return
    stats, (low, high) = buffer.stats("action"), tolerant_bounds(space)
    if (stats.min >= low).all() and (stats.max <= high).all():
        return
    outside = f"action runs from {stats.min} to {stats.max} in the demonstrations, outside {space}"
    if not isinstance(space, spaces.Box):
        raise InputError(outside)
    warn(f"{outside}; it is clipped, as it would be on its way to the environment")
