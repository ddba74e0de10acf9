"""What every recorder needs: streams of its own, copies of values, and the chosen info keys."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaybank._arguments import instance_of
from replaybank._casting import as_numbers, require_shape
from replaybank._errors import InputError, InputTypeError, warn
from replaybank._nested import Fields, Nested, children, dotted, is_mapping, map_named
from replaybank._recording.masks import Mask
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

    action_key: str | None = None  # for pickles that are older than it

    def __init__(
        self, buffer: Buffer, info_keys: Iterable[str] | Mapping[str, Any], action_key: str | None
    ) -> None:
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
        store, self.action_key = store_of(buffer), action_key
        if action_key is not None:
            instance_of("action_key", action_key, str)
            if "intervened" in self.defaults:
                raise InputError("action_key adds the field 'intervened'; take it out of info_keys")
            if store.started and "intervened" not in store.written_names:
                raise InputError(
                    "action_key adds the field 'intervened', which the buffer's steps lack; load "
                    "them with extras={'intervened': False}, or record to a new buffer"
                )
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

    def kept(self, name: str, value: Nested) -> Nested:
        """A copy to hold while the environment steps."""
        return copied(name, value)

    def cut_members(self, streams: list[str], members: Mask) -> None:
        for index in np.flatnonzero(members):
            self.buffer.cut(streams[index])

    def add_members(
        self, streams: list[str], step: tuple[Any, ...], real: Mask, known: Mask, extras: Fields
    ) -> None:
        self.buffer.add_vector(*step, streams=streams, where=real, next_known=known, **extras)

    def intervention(self, info: Mapping[str, Any]) -> Nested:
        """The action that `info` says was taken in place of the one given, or None."""
        return None if self.action_key is None else info.get(self.action_key)

    def action_taken(self, given: Nested, intervention: Nested) -> Nested:
        """The action to store, as a copy if it is the intervention."""
        if intervention is None:
            return given
        return _shaped_like(f"info[{self.action_key!r}]", intervention, given)

    def extras(self, info: Mapping[str, Any], intervention: Nested) -> Fields:
        extras = {key: info.get(key, default) for key, default in self.defaults.items()}
        if missing := [key for key, value in extras.items() if value is _REQUIRED]:
            key = missing[0]
            raise InputError(
                f"a step's info has no {key!r}, only {list(info)}; "
                f"give it a default, as in info_keys={{{key!r}: 0.0}}"
            )
        if self.action_key is not None:
            extras["intervened"] = intervention is not None
        return extras


def _shaped_like(name: str, value: Nested, action: Nested) -> Nested:
    if children(action) is None:
        array = require_shape(f"{name}, like the action,", as_numbers(name, value), action.shape)
        # A first step fixes the dtype, which a keyboard's integers must not narrow.
        return array.astype(np.promote_types(array.dtype, action.dtype))
    wanted = dict(children(action) or ())
    parts = dict(enumerate(value) if isinstance(value, list) else children(value) or ())
    if parts.keys() != wanted.keys():
        raise InputError(f"{name} must be nested like the action, with keys {list(wanted)}")
    shaped = {key: _shaped_like(dotted(name, key), parts[key], wanted[key]) for key in wanted}
    return shaped if is_mapping(action) else tuple(shaped.values())


def copied(name: str, value: Nested) -> Nested:
    """A copy as arrays, since environments reuse theirs, and some change the action given."""
    return map_named(lambda leaf_name, leaf: as_numbers(leaf_name, leaf).copy(), value, name)


def step_before_reset() -> InputError:
    return InputError(
        "call reset on the recorder before step, so that it sees the first observation"
    )
