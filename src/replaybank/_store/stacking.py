"""Reads `frame_stack=`, and finds how each observation leaf is stacked."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from replaybank._arguments import whole_number
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Nested, find_path, get_at, named_leaves
from replaybank._store.schema import Spec

StackOption: TypeAlias = int | tuple[int, int]
FrameStack: TypeAlias = StackOption | Mapping[str, StackOption] | None


class Stack(NamedTuple):
    frames: int = 1
    axis: int = 0

    def pieces(self, spec: Spec) -> int:
        """How many separate runs of bytes one frame is; see native/store/stacks.h."""
        return max(1, math.prod(spec.shape[: self.axis]))


def checked_frame_stack(frame_stack: Any) -> FrameStack:
    if isinstance(frame_stack, Mapping):
        return {str(key): _checked_option(option) for key, option in frame_stack.items()}
    return None if frame_stack is None else _checked_option(frame_stack)


def _checked_option(option: Any) -> StackOption:
    if not isinstance(option, tuple | list):
        return whole_number("frame_stack", option)
    if len(option) != 2:
        raise InputTypeError(f"frame_stack must be a count or (count, axis), not {option!r}")
    return whole_number("frame_stack", option[0]), whole_number("its axis", option[1], -64, 64)


def stacks_of(frame_stack: FrameStack, obs: Nested) -> list[Stack]:
    """One for each leaf of the observation."""
    specs = dict(named_leaves(obs))
    if not isinstance(frame_stack, Mapping):
        return [_stack(name, spec, frame_stack) for name, spec in named_leaves(obs)]
    options: dict[str, StackOption] = {}
    for key, option in frame_stack.items():
        path = find_path(obs, key)
        if path is None:
            found = f"has {', '.join(specs)}" if "" not in specs else "is a plain array"
            raise InputError(f"frame_stack names {key!r}, but the observation {found}")
        options.update({name: option for name, _ in named_leaves(get_at(obs, path), key)})
    return [_stack(name, spec, options.get(name)) for name, spec in named_leaves(obs)]


def _stack(name: str, spec: Spec, option: StackOption | None) -> Stack:
    frames, axis = option if isinstance(option, tuple) else (option or 1, None)
    if frames == 1:
        return Stack()
    shape = spec.shape
    axis = _likely_axis(shape, frames) if axis is None else axis
    if not -len(shape) <= axis < len(shape) or shape[axis] % frames:
        raise InputError(
            f"obs{'.' * bool(name)}{name} has shape {shape}, which is not {frames} frames along "
            f"axis {axis}; pass frame_stack=({frames}, axis), or a dict of only the stacked keys"
        )
    return Stack(frames, axis % len(shape))


def _likely_axis(shape: tuple[int, ...], frames: int) -> int:
    """The first, unless this looks like an image with its channels last."""
    if len(shape) < 2 or shape[0] == frames or shape[-1] % frames:
        return 0
    return -1 if shape[-1] < shape[0] or shape[0] % frames else 0
