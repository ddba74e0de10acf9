"""Saves and restores a DeviceReplay: its rows as they lie, a chunk at a time.

docs/checkpoints.md describes the format. Importing this module imports PyTorch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaybank._checkpoint.folder import Folder
from replaybank._checkpoint.layout import (
    DEVICE_REPLAY,
    MANIFEST,
    checked,
    count,
    named_arrays,
    nested_arrays,
    specs_from_json,
    specs_to_json,
    validating,
)
from replaybank._device.fields import Tensor, bits_dtype, torch
from replaybank._device.store import DeviceStore, require_sound
from replaybank._errors import InputError
from replaybank._nested import Fields, Nested, leaves, map_leaves, named_leaves
from replaybank._process import signals_deferred
from replaybank._store.schema import Spec

_PART_BYTES = 1 << 25
_STRUCTURE: dict[str, Any] = {
    "kind": "DeviceReplay",
    "sources": None,
    "sampler_of_source": [],
    "buffer_of_sampler": [],
}


def write_to(store: DeviceStore, folder: Folder) -> None:
    store.require_values("saving")
    with store.locked():
        store.settle()
        fields, rows = _fields(store), store.rows - 1
        tensors = {"reward": store.reward, **map_leaves(lambda field: field.bits, fields)}
        each = max(1, _PART_BYTES * store.rows // store.nbytes)
        chunks = [
            folder.put(named_arrays("rows", _on_host(tensors, picked)), False)
            for picked in _slices(rows, each)
        ]
        ends = {"flags": store.flags[:rows].cpu().numpy(), "head": store.head.cpu().numpy()}
        entry = {
            "settings": store.settings._asdict(),
            "counter": int(store.counter),
            "started": store.started,
            "fields": specs_to_json(map_leaves(_spec, tensors)),
            "dtypes": [str(field.dtype).removeprefix("torch.") for field in leaves(fields)],
            "ends": (ends_part := folder.put(ends, False)),
            "chunk_rows": each,
            "chunks": chunks,
        }
    folder.publish({"structure": _STRUCTURE, DEVICE_REPLAY: entry}, {ends_part, *chunks})


def read_from(store: DeviceStore, folder: Folder) -> None:
    """Restore in place, so that compiled and captured calls go on working."""
    store.require_values("restoring")
    saved = _Saved(store, folder)
    for _ in saved.chunks():  # every file is checked before anything changes
        pass
    with signals_deferred(), store.locked():
        if saved.fields and store.obs is None:
            store.define(saved.fields["obs"], saved.fields["action"])
        tensors = {"reward": store.reward, **map_leaves(lambda field: field.bits, _fields(store))}
        with store.restoring():
            for rows, values in saved.chunks():
                for array, tensor in zip(leaves(values), _matching(values, tensors), strict=True):
                    tensor[rows] = torch.from_numpy(array)
            store.flags[:-1] = torch.from_numpy(saved.flags)
            store.head[:] = torch.from_numpy(saved.head)
            store.counter.fill_(saved.counter)
            store.started = saved.started


class _Saved:
    """A checkpoint whose manifest is valid, and fits the store."""

    def __init__(self, store: DeviceStore, folder: Folder) -> None:
        content, self._folder, rows = folder.manifest(), folder, store.rows - 1
        with validating(MANIFEST):
            kind = content["structure"]["kind"]
        self._require_same({"kind": kind}, {"kind": _STRUCTURE["kind"]})
        with validating(MANIFEST):
            entry = content[DEVICE_REPLAY]
            settings = {name: entry["settings"][name] for name in store.settings._fields}
        self._require_same(settings, store.settings._asdict())
        with validating(MANIFEST):
            self.counter, self.started = count(entry["counter"], 2**63 - 1), bool(entry["started"])
            self._specs = specs_from_json(entry["fields"])
            self.fields = _examples(self._specs, entry["dtypes"])
            if not self.fields and (self.started or store.settings.demo_rows):
                raise ValueError("it has steps, but no fields")
            slices = _slices(rows, count(entry["chunk_rows"]))
            self._chunks, ends = list(zip(slices, entry["chunks"], strict=True)), entry["ends"]
        if self.fields and store.obs is not None:
            here = map_leaves(lambda field: field.bits[:0].view(field.dtype), _fields(store))
            self._require_same(_described(self.fields), _described(here))
            self._require_same({"nesting": _nesting(self.fields)}, {"nesting": _nesting(here)})
        arrays = folder.get(ends)
        with validating(f"parts/{ends}"):
            self.flags = checked(arrays, "flags", Spec((), np.dtype(np.uint8)), rows)
            self.head = checked(arrays, "head", Spec((), np.dtype(np.int64)), store.num_envs)
            require_sound(store, self.flags, self.head)

    def chunks(self) -> Iterator[tuple[slice, Fields]]:
        for rows, name in self._chunks:
            arrays = self._folder.get(name)
            with validating(f"parts/{name}"):
                values = nested_arrays("rows", self._specs, arrays, rows.stop - rows.start)
            yield rows, values

    def _require_same(self, saved: dict[str, Any], here: dict[str, Any]) -> None:
        for name in {**saved, **here}:
            if (theirs := saved.get(name, "absent")) != (ours := here.get(name, "absent")):
                raise InputError(
                    f"cannot restore from {self._folder.path}: {name} is {theirs} in the "
                    f"checkpoint, but {ours} in the target"
                )


def _fields(store: DeviceStore) -> Fields:
    return {} if store.obs is None else {"obs": store.obs, "action": store.action}


def _slices(rows: int, each: int) -> Iterator[slice]:
    return (slice(start, min(start + each, rows)) for start in range(0, rows, each))


def _on_host(tensors: Fields, rows: slice) -> Nested:
    return map_leaves(lambda tensor: tensor[rows].cpu().numpy(), tensors)


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape[1:]), tensor[:0].cpu().numpy().dtype)


def _matching(nesting: Nested, tensors: Fields) -> list[Tensor]:
    """The tensors in the order of these keys, which may not be their own."""
    return leaves(map_leaves(lambda _, tensor: tensor, nesting, tensors))


def _examples(specs: Fields, dtypes: list[str]) -> Fields:
    """The observations and actions as tensors of no rows, in their true dtypes."""
    fields = {name: specs[name] for name in ("obs", "action") if len(specs) > 1}
    if specs != {"reward": Spec((), np.dtype(np.float32)), **fields}:
        raise ValueError("its fields are not a reward, observations and actions")
    if len(dtypes) != len(leaves(fields)):
        raise ValueError("its fields and dtypes do not match")
    names = iter(dtypes)

    def example(spec: Spec) -> Tensor:
        bits, dtype = torch.from_numpy(spec.no_rows()), vars(torch).get(name := next(names))
        if not isinstance(dtype, torch.dtype) or bits_dtype(dtype) != bits.dtype:
            raise ValueError(f"{name!r} is not a dtype that is stored as {spec.dtype}")
        return bits.view(dtype)

    return {name: map_leaves(example, field) for name, field in fields.items()}


def _described(examples: Fields) -> dict[str, str]:
    pairs = named_leaves(examples)
    return {name: f"{leaf.dtype} of shape {tuple(leaf.shape[1:])}" for name, leaf in pairs}


def _nesting(examples: Fields) -> Nested:
    return map_leaves(lambda _: "tensor", examples)
