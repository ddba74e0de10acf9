"""A buffer's storage options, and how they have each leaf of a step kept."""

import ctypes
import functools
import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaybank._arguments import whole_number
from replaybank._errors import (
    FileAccessError,
    InputError,
    InputTypeError,
    MissingExtraError,
    OutOfMemoryError,
    ReplayError,
)
from replaybank._native import HEAD_BYTES, LARGEST_UNCOMPRESSED, OWN_LZ4, REFERENCE_BYTES
from replaybank._nested import Nested, find_path, get_at, leaves, named_leaves
from replaybank._store.backing import available_memory, free_bytes, memory_limit
from replaybank._store.cameras import Cameras
from replaybank._store.schema import Schema, Spec

StackOption: TypeAlias = int | tuple[int, int]
FrameStack: TypeAlias = StackOption | Mapping[str, StackOption] | None


class Stack(NamedTuple):
    """How many frames an observation leaf holds, and along which axis."""

    frames: int = 1
    axis: int = 0


class LeafPlan(NamedTuple):
    """How one leaf is kept."""

    spec: Spec
    stack: Stack
    compress: bool

    @property
    def least_bytes(self) -> int:
        """The bytes that each step needs for it, counting a compressed value as nothing."""
        frame = self.spec.nbytes // self.stack.frames
        if self.compress and frame > LARGEST_UNCOMPRESSED:
            return REFERENCE_BYTES
        return frame + REFERENCE_BYTES * (self.stack.frames > 1)

    def description(self) -> tuple[np.ndarray, int, int, bool]:
        """The leaf as Ring.define takes it. A frame is several runs of bytes unless axis is 0."""
        runs = max(1, math.prod(self.spec.shape[: self.stack.axis]))
        return self.spec.no_rows(), self.stack.frames, runs, self.compress


@dataclass(frozen=True)
class Storage:
    """The storage options of Buffer, checked."""

    frame_stack: FrameStack = None
    compress: bool = False
    folder: Path | None = None
    shared: bool = False
    cameras: Cameras | None = None  # of a lazy buffer

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for a private Buffer that keeps its steps in the same way."""
        directory = self.folder and str(self.folder)
        return {"frame_stack": self.frame_stack, "compress": self.compress, "directory": directory}

    def in_ring(self, schema: Schema) -> Schema:
        """The schema with a reference in place of each frame that stays in its file."""
        return self.cameras.in_ring(schema) if self.cameras else schema

    def plan(self, schema: Schema) -> list[LeafPlan]:
        """How each leaf is kept, in the order of their numbers."""
        stacks = stacks_of(self.frame_stack, schema.obs)
        for (name, _), stack in zip(named_leaves(schema.obs, "obs"), stacks, strict=True):
            if self.cameras and name in self.cameras and stack.frames > 1:
                raise InputError(
                    f"frame_stack has nothing to save in {name}, whose frames stay in their files; "
                    "leave it out, and draw a history of frames with Sequence"
                )
        schema = self.in_ring(schema)
        obs = zip(leaves(schema.obs), stacks, strict=True)
        others = leaves((schema.action, schema.extras))
        return [
            *(LeafPlan(spec, stack, self.compress) for spec, stack in obs),
            *(LeafPlan(spec, Stack(), self._compresses(spec)) for spec in others),
        ]

    def moves_on_update(self, specs: Nested) -> bool:
        """Whether an extra field is kept in blobs, which an update replaces with others."""
        return any(self._compresses(s) and s.nbytes > LARGEST_UNCOMPRESSED for s in leaves(specs))

    def require_room(self, capacity: int, schema: Schema, reserved: int = 0) -> None:
        """Raise if the steps cannot fit. Files are reserved whole, private memory as it fills."""
        if self.folder is not None:
            room, has = free_bytes(self.folder) + reserved, f"{self.folder} has only"
        elif self.shared:
            room, has = available_memory() + reserved, "what is free to be shared is only"
        else:
            room, has = memory_limit(), "this machine has"
        if self._least_bytes(capacity, schema) > room:
            raise self.no_room(capacity, schema, f"{has} {in_units(room)}")

    def no_room(self, capacity: int, schema: Schema, because: str) -> ReplayError:
        """The error for steps that do not fit, with the options that could help."""
        cures = {
            "lazy=True, if load is reading them from cameras' files": self._has_images(schema),
            "frame_stack= if observations are stacks of frames": self.frame_stack is None,
            "compress=True for images": not self.compress,
            "directory= to keep them on disk": self.folder is None,
            "a smaller capacity": True,
        }
        kind, place = (FileAccessError, "disk") if self.folder else (OutOfMemoryError, "memory")
        place = "shared memory" if self.shared and not self.folder else place
        size = in_units(self._least_bytes(capacity, schema))
        return kind(
            f"{capacity:,} steps need {size} of {place}, but "
            f"{because}. Try {'; or '.join(cure for cure, helps in cures.items() if helps)}"
        )

    def _has_images(self, schema: Schema) -> bool:
        return not self.cameras and any(len(spec.shape) > 1 for spec in leaves(schema.obs))

    def _compresses(self, spec: Spec) -> bool:
        """Whether an action's or extra field's leaf is. Floats, as in latents, hardly shrink."""
        return self.compress and spec.dtype.kind in "biu"

    def _least_bytes(self, capacity: int, schema: Schema) -> int:
        return capacity * (HEAD_BYTES + sum(leaf.least_bytes for leaf in self.plan(schema)))


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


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
    """The Stack of each leaf of the observation."""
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
    """The axis of the frames: the first, unless this looks like an image with channels last."""
    if len(shape) < 2 or shape[0] == frames or shape[-1] % frames:
        return 0
    return -1 if shape[-1] < shape[0] or shape[0] % frames else 0


@functools.cache
def lz4_functions() -> tuple[int, int]:
    """The addresses of the block compressor and decompressor inside the lz4 package.

    Calling the package from Python for each frame would give up the GIL hundreds of times a batch,
    and beside a busy thread each of those waits for milliseconds.
    """
    try:
        library = ctypes.CDLL(importlib.import_module("lz4.block._block").__file__)
        functions = library.LZ4_compress_default, library.LZ4_decompress_safe
    except AttributeError:  # its Windows wheels do not export them
        return OWN_LZ4
    except (ImportError, OSError) as error:
        raise MissingExtraError(
            f"compress=True cannot use the lz4 package ({error}): pip install 'lz4>=4,<5'"
        ) from error
    compress, decompress = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return compress, decompress
