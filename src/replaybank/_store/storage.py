"""Where and how a buffer keeps its steps, and whether they will fit there."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from replaybank._errors import FileAccessError, OutOfMemoryError, ReplayError
from replaybank._nested import leaves
from replaybank._store.schema import Schema, Spec
from replaybank._store.scratch import free_bytes
from replaybank._store.stacking import FrameStack, Stack, stacks_of

_HEAD_BYTES, _REFERENCE_BYTES, _LARGEST_UNCOMPRESSED = 16, 8, 256  # as in native/store/layout.cpp
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_CONTAINER_USE = "/sys/fs/cgroup/memory.stat"


@dataclass(frozen=True)
class KeptLeaf:
    spec: Spec
    stack: Stack
    compress: bool

    @property
    def least_bytes(self) -> int:
        """A step. How far a value will compress cannot be known, so it counts as nothing."""
        frame = self.spec.nbytes // self.stack.frames
        if self.compress and frame > _LARGEST_UNCOMPRESSED:
            return _REFERENCE_BYTES
        return frame + _REFERENCE_BYTES * (self.stack.frames > 1)


@dataclass(frozen=True)
class Storage:
    frame_stack: FrameStack = None
    compress: bool = False
    folder: Path | None = None
    shared: bool = False

    def plan(self, schema: Schema) -> list[KeptLeaf]:
        """By field number."""
        obs = zip(leaves(schema.obs), stacks_of(self.frame_stack, schema.obs), strict=True)
        # Other floats, such as recurrent states, hardly compress and are often updated.
        others = leaves((schema.action, schema.extras))
        return [
            *(KeptLeaf(spec, stack, self.compress) for spec, stack in obs),
            *(KeptLeaf(own, Stack(), self.compress and own.dtype.kind in "biu") for own in others),
        ]

    def require_room(self, capacity: int, plan: list[KeptLeaf], reserved: int = 0) -> None:
        """Files, shared memory among them, are reserved whole; private memory as it fills."""
        if self.folder is not None:
            room, has = free_bytes(self.folder) + reserved, f"{self.folder} has only"
        elif self.shared:
            room, has = available_memory() + reserved, "what is free to be shared is only"
        else:
            room, has = memory_limit(), "this machine has"
        if _least_bytes(capacity, plan) > room:
            raise self.no_room(capacity, plan, f"{has} {_in_units(room)}")

    def no_room(self, capacity: int, plan: list[KeptLeaf], because: str) -> ReplayError:
        cures = {
            "frame_stack= if observations are stacks of frames": self.frame_stack is None,
            "compress=True for images": not self.compress,
            "directory= to keep them on disk": self.folder is None,
            "a smaller capacity": True,
        }
        kind, place = (FileAccessError, "disk") if self.folder else (OutOfMemoryError, "memory")
        place = "shared memory" if self.shared and not self.folder else place
        return kind(
            f"{capacity:,} steps need {_in_units(_least_bytes(capacity, plan))} of {place}, but "
            f"{because}. Try {'; or '.join(cure for cure, helps in cures.items() if helps)}"
        )


def memory_limit() -> int:
    """The machine's memory, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def available_memory() -> int:
    """On Linux: what can be had now, without swapping or passing the container's limit."""
    machine = _figures("/proc/meminfo").get("MemAvailable:", sys.maxsize) * 1024
    container = _figures(_CONTAINER_USE)
    return max(
        0, min(machine, memory_limit() - container.get("anon", 0) - container.get("shmem", 0))
    )


def _figures(path: str) -> dict[str, int]:
    try:
        lines = Path(path).read_text().splitlines()
        return {name: int(figure) for name, figure, *_ in map(str.split, lines)}
    except (OSError, ValueError):
        return {}


def _least_bytes(capacity: int, plan: list[KeptLeaf]) -> int:
    return capacity * (_HEAD_BYTES + sum(leaf.least_bytes for leaf in plan))


def _in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
