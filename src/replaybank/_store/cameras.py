"""The cameras of a lazy buffer, whose ring holds a reference in place of each frame."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaybank import _frames
from replaybank._casting import INT64
from replaybank._errors import FormatError, InputError
from replaybank._frames import FrameReader, Request, Size, Source
from replaybank._nested import Fields, Nested, get_at, map_named, named_leaves
from replaybank._store.placement import ALONE, Placement
from replaybank._store.schema import Schema, Spec

REFERENCE = Spec((), INT64)  # no frame has this dtype, so it tells the two apart


class Camera(_frames.Camera):
    """A camera, with the reader that it shares with the others of its dataset."""

    def __init__(self, name: str, example: Source, size: Size | None, reader: FrameReader) -> None:
        super().__init__(name, example, size)
        self.reader = reader

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def read(self, references: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The frames, in the shape of the references."""
        return self.reader.read([Request(self, references, out)])[0]


class Cameras(dict[str, Camera]):
    """Cameras by dotted name. An observation's serves `next_obs` too.

    `origin` has the JSON values with which `load` can find them again.
    """

    origin: Any = None

    @property
    def cache_bytes(self) -> int:
        return sum(camera.cache_bytes for camera in self.values())

    def of(self, leaf: str) -> Camera | None:
        """The camera of a leaf in a batch, if it has one."""
        leaf = leaf.removeprefix("one_step.")
        return self.get(leaf[5:] if leaf.partition(".")[0] == "next_obs" else leaf)

    def as_references(self, specs: Nested, name: str = "") -> Nested:
        """The specs as the ring has them."""
        return map_named(lambda leaf, spec: REFERENCE if self.of(leaf) else spec, specs, name)

    def in_ring(self, schema: Schema) -> Schema:
        return _schema(self.as_references(schema.stored))

    def as_served(self, schema: Schema) -> Schema:
        """The reverse of `in_ring`."""
        return _schema(map_named(lambda n, s: self[n].spec if n in self else s, schema.stored))

    def require_fit(self, schema: Schema) -> None:
        """Raise unless the frames are as the schema has them, since nothing will convert them."""
        for name, spec in named_leaves(schema.stored):
            if name in self and spec != self[name].spec:
                raise InputError(
                    f"{name} is {self[name].spec} in the files, but {spec} in like. Frames that "
                    "stay in their files are not converted; use image_size=, or a transform="
                )

    def decode(self, fields: Fields, into: Placement = ALONE, only: Camera | None = None) -> Fields:
        """Replaces references with frames, of which each is decoded once. The dict is returned."""
        requests = []

        def place(leaf: str, values: Any) -> Any:
            camera = self.of(leaf)
            if camera is None or only not in (None, camera) or values.dtype != REFERENCE.dtype:
                return values
            shape = (*values.shape, *camera.shape)
            out, rows = into.array(leaf, shape, camera.dtype, camera.reader.empty)
            if rows is into.rows:  # it is shared, and will be read with the other sources' frames
                into.arrays.owed += ((camera.reader, Request(camera, values, out, rows)),)
            else:
                requests.append(Request(camera, values, out, rows))
            return out

        fields.update(map_named(place, fields))
        if requests:
            next(iter(self.values())).reader.read(requests)
        return fields

    def on_demand(self, steps: Fields) -> Fields:
        """A copy of the steps, whose frames are decoded, there too, only if they are looked at."""

        def copied(path: tuple[Any, ...], can_wait: bool) -> Any:
            node, name = get_at(steps, path), ".".join(map(str, path))
            if isinstance(node, tuple):
                return tuple(copied((*path, index), False) for index in range(len(node)))
            if isinstance(node, dict):
                members = {key: copied((*path, key), bool(path)) for key in list(node)}
                waits = any(map(callable, members.values()))
                return _OnDemand(members) if waits else members
            if (camera := self.of(name)) and node.dtype == REFERENCE.dtype:
                if can_wait:
                    return functools.partial(copied, path, False)
                node = get_at(self.decode(steps, only=camera), path)
            return node.copy()

        fields: Fields = copied((), False)
        return fields

    def describe(self) -> dict[str, Any]:
        """What a checkpoint has in place of the frames."""
        return {
            "note": "This checkpoint holds references to frames, and needs their dataset.",
            "dataset": self.origin,
            "cameras": {name: camera.describe() for name, camera in self.items()},
        }

    def require_same(self, described: Mapping[str, Any]) -> None:
        """Raise unless the references of the cameras that were described give the same frames."""
        if described.keys() != self.keys():
            raise InputError(f"its cameras are {list(described)}, and not {list(self)}")
        for name, camera in self.items():
            try:
                camera.require_same(described[name])
            except FormatError as error:
                raise InputError(str(error)) from None


class Lazy(NamedTuple):
    """A `like=` with which the package makes a lazy buffer."""

    cameras: Cameras
    like: Any


class _OnDemand(dict[Any, Any]):
    """A dict in which a function stands for a value until that is wanted."""

    def __getitem__(self, key: Any) -> Any:
        if callable(value := super().__getitem__(key)):
            value = self[key] = value()
        return value

    def __iter__(self) -> Iterator[Any]:  # which keeps dict() and ** from reading the storage
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)


def _schema(stored: Fields) -> Schema:
    return Schema(stored.pop("obs"), stored.pop("action"), stored)
