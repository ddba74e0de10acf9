"""The tape of a recorder that writes to a DeviceReplay."""

from typing import Any

from replaybank._casting import is_tensor
from replaybank._device.face import OnDevice, device_store_of
from replaybank._device.fields import map_matching, torch
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, map_named
from replaybank._recording.masks import Mask
from replaybank._recording.tape import Tape, copied


class DeviceTape(Tape):
    """Leaves tensors where they are, so that nothing waits for their device."""

    def __init__(self, replay: OnDevice, num_envs: int, info_keys: Any, action_key: Any) -> None:
        self._store, self.name, self.defaults = device_store_of(replay), "", {}
        self._warned = set()
        if info_keys or action_key is not None:
            raise InputError(
                "a DeviceReplay has no extra fields, which info_keys and action_key need; record "
                "to a Buffer, or put the values in the observations"
            )
        if num_envs != self._store.num_envs:
            raise InputError(
                f"the DeviceReplay has num_envs={self._store.num_envs}, but there are {num_envs}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def warn_if_copy(self) -> None:
        pass

    def kept(self, name: str, value: Nested) -> Nested:
        def copy(leaf_name: str, leaf: Any) -> Any:
            return leaf.detach().clone() if is_tensor(leaf) else copied(leaf_name, leaf)

        return map_named(copy, value, name)

    def cut_members(self, streams: list[str], members: Mask) -> None:
        self._store.cut(self._moved("members", members))

    def add_members(
        self, streams: list[str], step: tuple[Any, ...], real: Mask, known: Mask, extras: Fields
    ) -> None:
        store, (obs, action, reward, next_obs, *masks) = self._store, (*step, known, real)
        store.add(
            self._as_stored("obs", obs, store.obs),
            self._as_stored("action", action, store.action),
            self._moved("reward", reward, torch.float32),
            self._as_stored("next_obs", next_obs, store.obs),
            *(mask if mask is None else self._moved("a flag", mask) for mask in masks),
        )

    def _as_stored(self, name: str, value: Nested, fields: Nested) -> Nested:
        """Floats are rounded as in Buffer, since a policy's are seldom as wide as random ones."""
        if fields is None:
            return map_named(self._moved, value, name)
        return map_matching(lambda n, f, leaf: self._moved(n, leaf, f.dtype), name, fields, value)

    def _moved(self, name: str, leaf: Any, floats: Any = None) -> Any:
        tensor = leaf if is_tensor(leaf) else torch.from_numpy(copied(name, leaf))
        if floats is not None and floats.is_floating_point and tensor.is_floating_point():
            tensor = tensor.to(floats)
        # From pageable memory such a copy is staged at once, so its source may then change.
        is_staged = tensor.device.type == "cpu" and self._store.device.type == "cuda"
        return tensor.to(self._store.device, non_blocking=is_staged and not tensor.is_pinned())
