"""What every recorder needs: streams of its own, copies of values, and the chosen info keys."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from replaybank._casting import as_numbers
from replaybank._errors import InputError, InputTypeError, warn
from replaybank._nested import Fields, Nested, map_named
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.schema import require_free_name

PAST_THE_END = "steps taken after an episode's end are not recorded; call reset first"
_IN_A_COPY = (
    "this process records to its own copy of the buffer, so the steps never reach the process that "
    "made it. Make the buffer with shared=True, or record the vector environment as a whole"
)
_REQUIRED = object()


class Tape:
    """A recorder's buffer, streams and info keys."""

    def __init__(self, buffer: Buffer, info_keys: Iterable[str] | Mapping[str, Any]) -> None:
        if isinstance(info_keys, str) or not isinstance(info_keys, Iterable):
            raise InputTypeError(f"info_keys must be a list or a dict of keys, not {info_keys!r}")
        self.buffer = buffer
        self._warned: set[str] = set()
        self.defaults = (
            dict(info_keys)
            if isinstance(info_keys, Mapping)
            else dict.fromkeys(info_keys, _REQUIRED)
        )
        for key in self.defaults:
            require_free_name(key)
        store = store_of(buffer)
        self._number = store.streams.new_recorder_number()
        # A recorder can be passed to a process that has recorders of its own.
        self.name = f"recorder {self._number}" + f" of {os.getpid()}" * store.storage.shared
        self.warn_if_copy()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied buffer counts its recorders anew."""
        vars(self).update(state)
        while store_of(self.buffer).streams.new_recorder_number() < state.get("_number", 0):
            pass

    def stream(self, member: Any) -> str:
        """The stream of one agent, or of one member of a vector environment."""
        return f"{self.name}/{member}"

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def warn_if_copy(self) -> None:
        if store_of(self.buffer).is_copy:
            self.warn_once(_IN_A_COPY)

    def extras(self, info: Mapping[str, Any]) -> Fields:
        extras = {key: info.get(key, default) for key, default in self.defaults.items()}
        if missing := [key for key, value in extras.items() if value is _REQUIRED]:
            key = missing[0]
            raise InputError(
                f"a step's info has no {key!r}, only {list(info)}; "
                f"give it a default, as in info_keys={{{key!r}: 0.0}}"
            )
        return extras


def copied(name: str, value: Nested) -> Nested:
    """A copy as arrays, since environments reuse theirs, and some change the action given."""
    return map_named(lambda leaf_name, leaf: as_numbers(leaf_name, leaf).copy(), value, name)


def step_before_reset() -> InputError:
    return InputError(
        "call reset on the recorder before step, so that it sees the first observation"
    )
