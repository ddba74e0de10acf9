"""Batches and statistics in the form that LeRobot's policies take. LeRobot itself is not needed."""

import copy
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from replaybank._arguments import as_list, instance_of, real_number, truth_value, whole_number
from replaybank._batch import Batch
from replaybank._casting import Ids, as_ids
from replaybank._errors import InputError, InputTypeError
from replaybank._formats.layouts.lerobot_note import INDEX_KEYS
from replaybank._formats.writers.lerobot_stats import QUANTILES
from replaybank._native import End, Random
from replaybank._nested import Fields, named_leaves
from replaybank._optional import require
from replaybank._sampling.rows import Read, RowOptions, Rows
from replaybank._sampling.selectors import Rule
from replaybank._sampling.views import View
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.labels import SOURCE_EPISODE
from replaybank._store.placement import Placement
from replaybank._store.schema import Spec
from replaybank._store.store import Store

__all__ = ["LeRobotView", "Metadata", "to_lerobot"]

_AFTER_THE_STEP = {
    "reward": "next.reward",
    "terminated": "next.done",
    "truncated": "next.truncated",
    "success": "next.success",
}
_TOLERANCE = 1e-4  # seconds by which an offset may miss a frame, as in LeRobot
_FURTHEST = 1 << 20  # steps
_FRAMES_IN_STATS = 500


@dataclass(frozen=True)
class LeRobotView(View):
    """The drawn step as `LeRobotDataset` gives it, under its keys. `to_lerobot` makes the tensors.

    `obs.state` becomes `observation.state`, and the reward and flags `next.reward`, `next.done`
    and `next.truncated`. Rows also have LeRobot's index columns, and `task` if the buffer has it.

    Args:
        delta_timestamps: for any keys, the seconds from the drawn step at which to read them. Each
            gains a time axis and a mask `<key>_is_pad`, true where the episode's first or last step
            stands in. A step of an open episode waits until all its later steps are there.
        fps: the steps a second.
        drop_n_last_frames: this many last steps of each episode are not drawn.

    Examples:
        >>> from replaybank.integrations.lerobot import LeRobotView
        >>> demos = load({"obs": [0, 1, 2], "act": [5, 6, 7], "rew": [0, 0, 1], "done": [0, 0, 1]})
        >>> row = Sampler(demos, view=LeRobotView({"action": [0, 0.1, 0.2]}, fps=10)).read([1])
        >>> row["action"], row["action_is_pad"]
        (array([[6, 7, 7]]), array([[False, False,  True]]))
    """

    delta_timestamps: Any = None
    _: KW_ONLY
    fps: float
    drop_n_last_frames: int = 0

    def __post_init__(self) -> None:
        fps = real_number("fps", self.fps, 1e-6)
        dropped = whole_number("drop_n_last_frames", self.drop_n_last_frames, 0)
        object.__setattr__(self, "fps", fps)
        object.__setattr__(self, "drop_n_last_frames", dropped)
        object.__setattr__(self, "delta_timestamps", _checked_deltas(self.delta_timestamps, fps))

    def _offsets(self) -> dict[str, tuple[int, ...]]:
        """`delta_timestamps` in steps."""
        return {
            key: tuple(round(delta * self.fps) for delta in deltas)
            for key, deltas in self.delta_timestamps
        }

    def _layout(self) -> dict[str, Any]:
        return {"view": "LeRobotView"}

    def _rule(self) -> Rule:
        waits = max([self.drop_n_last_frames, *map(max, self._offsets().values())])
        return Rule({**dict.fromkeys(End, self.drop_n_last_frames), End.OPEN: waits})

    def _needs(self) -> str:
        return (
            f"a finished episode of more than {self.drop_n_last_frames} steps, or an open one of "
            f"more than {self._rule().excluded_tail[End.OPEN]}"
        )

    def _rows(self, options: RowOptions) -> Rows:
        recorded = options.store.info.get("fps", self.fps)
        if not isinstance(recorded, int | float) or not np.isclose(recorded, self.fps, rtol=0.01):
            raise InputError(
                f"this LeRobotView has fps={self.fps:g}, but its buffer's info has {recorded!r}; "
                "give each source a view with its own fps"
            )
        return _LeRobotRows(options, self._offsets(), self.fps)


def _checked_deltas(given: Any, fps: float) -> tuple[tuple[str, tuple[float, ...]], ...]:
    """Sorted pairs of a key and its seconds, which can be hashed, saved and given again."""
    try:
        by_key = {} if given is None else dict(given)
    except (TypeError, ValueError):
        by_key = {None: None}
    checked = {}
    for key, deltas in by_key.items():
        if not isinstance(key, str) or not (listed := as_list(deltas)):
            raise InputTypeError(
                'delta_timestamps must be a dict of lists of seconds, as in {"action": [0, 0.1]}, '
                f"not {given!r:.80}"
            )
        name, most = f"an offset of {key!r}", _FURTHEST / fps
        seconds = [real_number(name, delta, -most, most) for delta in listed]
        checked[key] = tuple(round(delta * fps) / fps for delta in seconds)
        for delta, nearest in zip(seconds, checked[key], strict=True):
            if abs(delta - nearest) > _TOLERANCE:
                raise InputError(f"{name} is {delta:g} s, which is no multiple of 1/{fps:g} s")
    return tuple(sorted(checked.items()))


class _LeRobotRows(Rows):
    """Reads each key at its own offsets only, so that no other frame is decoded."""

    def __init__(
        self, options: RowOptions, offsets: Mapping[str, tuple[int, ...]], fps: float
    ) -> None:
        store = options.store
        stored = [name for name in INDEX_KEYS if name in store.usual_names]
        self._keys = _keys(store, (*options.names, *stored))
        self._offsets, self._fps, self._timeline = offsets, fps, options.timeline
        self._in_metres = _in_metres(store.info)
        if unknown := offsets.keys() - self._keys.values():
            raise InputError(
                f"delta_timestamps names {min(unknown)!r}, but the rows have "
                f"{', '.join(self._keys.values())}"
            )
        self._joined = _joined(store, self._keys)
        lone = [key for key in self._keys.values() if key not in self._joined]
        given = [*lone, *self._joined, *(f"{key}_is_pad" for key in offsets)]
        if clash := next((key for key in given if given.count(key) > 1), None):
            raise InputError(f"two fields would be called {clash!r}; leave one out with fields=")
        self._before = -min([0, *map(min, offsets.values())])
        self._after = max([0, *map(max, offsets.values())])
        names = tuple(self._keys)
        options = replace(options, fields=(*names, *options.labels))
        super().__init__(options, store.reader(names), self._before)
        self.unfinished = True
        groups: dict[tuple[int, ...] | None, list[str]] = {}
        for name, key in self._keys.items():
            groups.setdefault(offsets.get(key), []).append(name)
        # Keys with the same offsets share a reader, which decodes their cameras side by side.
        self._readers = {steps: store.reader(names) for steps, names in groups.items()}

    def placing(self, into: Placement) -> Rows:
        def apart(name: str) -> bool:
            key = self._keys[name]
            is_changed = name in self._in_metres or bool(into.apart and into.apart(key))
            # Sources share arrays by our names.
            return is_changed or key in self._joined or key != _usual_key(name)

        rows, keyed = copy.copy(self), into._replace(apart=apart)
        rows._readers = {steps: reader.placing(keyed) for steps, reader in self._readers.items()}
        return rows

    def steps_of(self, ids: Ids) -> Ids:
        ahead = self.store.follow(ids, self._after + 1)
        if self._before == 0:
            return ahead
        return np.concatenate([self._timeline.preceding(ids, self._before), ahead], axis=1)

    def assemble(self, step_ids: Ids, places: Ids, read: Read) -> Fields:
        real = places >= 0  # in each row one run, with the drawn step in it
        first = real.argmax(axis=1, keepdims=True)
        last = first + real.sum(axis=1, keepdims=True) - 1
        groups, pads = [], {}
        for offsets, reader in self._readers.items():
            if offsets is None:
                at = places[:, self._before].copy()
            else:
                wanted = self._before + np.array(offsets)
                nearest = np.clip(wanted, first, last)
                at, pads[offsets] = np.take_along_axis(places, nearest, 1), nearest != wanted
            groups.append(read(reader, at, at))
        masks = {f"{key}_is_pad": pads[steps].copy() for key, steps in self._offsets.items()}
        return {"groups": groups, **masks}

    def fetch(self, ids: Ids, random: Random) -> Any:
        return super().fetch(ids, random), self._index_columns(ids)

    def finish(self, fetched: Any) -> Fields:
        fields, index_columns = fetched
        if self.copier:
            fields = super().finish(fields)
        read = {}
        for reader, group in zip(self._readers.values(), fields.pop("groups"), strict=True):
            values = reader.decode(group) if self.copier else reader.finish(group)
            for name, leaf in named_leaves(values):
                read[name] = leaf * 1e3 if name in self._in_metres else leaf
        rows = {self._keys[name]: leaf for name, leaf in read.items()}
        for key, names in self._joined.items():
            rows[key] = _end_to_end([read[name] for name in names], 1 + (key in self._offsets))
        for key in (rows.keys() & INDEX_KEYS) - {"timestamp"}:  # some files store these as floats
            if rows[key].dtype.kind == "f" and (rows[key] % 1 == 0).all():
                rows[key] = rows[key].astype(np.int64)
        return {**index_columns, **rows, **fields}

    def _index_columns(self, ids: Ids) -> Fields:
        """Those that a buffer lacks, such as an online one, follow from its steps."""
        store = self.store
        steps = store.read(ids, ["t", "episode"])
        columns = {
            "timestamp": (steps["t"] / self._fps).astype(np.float32),
            "frame_index": steps["t"],
            "episode_index": steps["episode"],
            "index": ids.copy(),
            "task_index": np.full(len(ids), -1),
        }
        if label := store.labels.get(SOURCE_EPISODE):
            loaded = label.covers(ids)
            columns["episode_index"][loaded] = label.fetch(ids[loaded])
        if "task" in store.labels:
            columns["task"] = _tasks(store, ids)
        return columns


def _tasks(store: Store, ids: Ids) -> np.ndarray:
    """Each step's label, unless that is still the file's, whose task can change in an episode."""
    labels: np.ndarray = store.read(ids, ["task"])["task"]
    if "task_index" not in store.usual_names or not (listed := store.info.get("tasks")):
        return labels
    pairs = np.stack([store.episode_extents(ids)[0], ids], axis=1)
    indices = store.columns["task_index"].fetch(pairs).reshape(-1, 2)
    if (indices[:, 0] == indices[:, 1]).all():
        return labels
    texts = {at: listed[int(at)] for at in indices.ravel().tolist() if at in range(len(listed))}
    return np.array(
        [
            texts.get(own, label) if label == texts.get(first) else label
            for label, (first, own) in zip(labels, indices.tolist(), strict=True)
        ]
    )


def _keys(store: Store, names: Iterable[str]) -> dict[str, str]:
    """LeRobot's key for each leaf of these fields, by its dotted name. It has no `next_obs`."""
    in_file = store.info.get("lerobot_keys", {})
    names = [name for name in names if name.partition(".")[0] != "next_obs"]
    keys = {}
    for name, spec in named_leaves(store.reader(names).specs):
        is_image = name == "obs" and len(spec.shape) == 3
        keys[name] = in_file.get(name, "observation.image" if is_image else _usual_key(name))
    return keys


def _joined(store: Store, keys: Mapping[str, str]) -> dict[str, list[str]]:
    """The keys under which an export joined several of these leaves, and those in their order."""
    groups: dict[str, list[str]] = {}
    for name, key in store.info.get("lerobot_keys", {}).items():
        groups.setdefault(key, []).extend([name] * (name in keys))
    found = list(keys.values())
    return {key: names for key, names in groups.items() if 1 < len(names) == found.count(key)}


def _end_to_end(parts: list[np.ndarray], leading_axes: int) -> np.ndarray:
    flat = [p.reshape(*p.shape[:leading_axes], math.prod(p.shape[leading_axes:])) for p in parts]
    return np.concatenate(flat, -1)


def _in_metres(info: Mapping[str, Any]) -> set[str]:
    """The depth cameras that are stored so. LeRobot gives millimetres."""
    return {name for name, unit in info.get("depth_units", {}).items() if unit == "m"}


def _usual_key(name: str) -> str:
    field, _, part = name.partition(".")
    return f"observation.{part or 'state'}" if field == "obs" else _AFTER_THE_STEP.get(name, name)


def _channel_axis(key: str, shape: tuple[int, ...], is_uint8: bool) -> int | None:
    """-1 or -3 if one step's value is a camera's frame, and otherwise None.

    A grey frame of two axes is given a last one.
    """
    if len(shape) == 2 and (".images." in key or key.endswith(("image", "depth"))):
        return -1
    if len(shape) == 3 and (is_uint8 or "image" in key or "depth" in key):
        return next((axis for axis in (-1, -3) if shape[axis] in (1, 3, 4)), None)
    return None


def to_lerobot(batch: Batch, device: Any = None, *, return_uint8: bool = False) -> dict[str, Any]:
    """A `LeRobotView`'s batch as the dict that LeRobot's processors take.

    Cameras are channels first, as views of the batch's pixels or, without `return_uint8`, as floats
    from 0 to 1. Text is a list, and `id` stays a NumPy array. It can be a loader's `collate_fn`.
    """
    torch = require("torch", extra="torch", purpose="to_lerobot")
    instance_of("batch", batch, Batch)
    return_uint8 = truth_value("return_uint8", return_uint8)
    if "episode_index" not in batch or "obs" in batch:
        raise InputError("to_lerobot takes the batches of a Sampler with view=LeRobotView(...)")
    result = {}
    for key, value in batch.to_torch(device).items():
        if isinstance(value, np.ndarray):
            result[key] = value if key == "id" else value.tolist()
            continue
        step = value.shape[2 if f"{key}_is_pad" in batch else 1 :]
        if channels := _channel_axis(key, step, value.dtype == torch.uint8):
            value = (value[..., None] if len(step) == 2 else value).movedim(channels, -3)
            if value.ndim == 5:
                value = value.squeeze(1)  # LeRobot gives a camera with one offset no time axis
            if value.dtype != torch.uint8:
                value = value.float()
            elif not return_uint8:
                value = value.float().div_(255)
        elif value.dtype != torch.bool:
            value = value.float() if value.is_floating_point() else value.long()
        result[key] = value
    return result


class Metadata:
    """Stands for `dataset.meta` in `make_policy` and `resolve_delta_timestamps`.

    Args:
        ids: the steps that `stats` describes, such as a training sampler's; all by default.
    """

    def __init__(self, buffer: Buffer, *, ids: Any = None) -> None:
        instance_of("buffer", buffer, Buffer)
        store = store_of(buffer)
        self._buffer, self._info = buffer, store.info
        self._ids = None if ids is None else as_ids(ids).reshape(-1).copy()
        if store.schema is None:
            raise InputError("this buffer has no shapes yet; add a step to it first")
        self._keys = _keys(store, store.usual_names)
        self._joined = _joined(store, self._keys)
        self._specs: dict[str, Spec] = dict(named_leaves(store.reader(self._keys).specs))
        self._channels = {
            name: _channel_axis(self._keys[name], spec.shape, spec.dtype == np.uint8)
            for name, spec in self._specs.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """A policy's config keeps this object, and a copy of the policy must not copy the steps."""
        return {**vars(self), "_stats": self._stats, "_buffer": None, "_ids": None}

    @property
    def fps(self) -> float:
        """The steps a second, from the buffer's `info`."""
        if "fps" not in self._info:
            raise InputError('this buffer does not know its steps a second; set info["fps"]')
        return real_number("fps", self._info["fps"], 1e-6)

    @property
    def camera_keys(self) -> list[str]:
        """The keys of the images."""
        return [key for name, key in self._keys.items() if self._channels[name]]

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        """Each key's `dtype`, `shape` and `names`. A camera has the size at which it was loaded."""
        names, features = self._info.get("names", {}), {}
        for name, key in self._keys.items():
            shape, dtype = self._specs[name].shape, self._specs[name].dtype
            features[key] = {"dtype": dtype.name, "shape": shape or (1,), "names": names.get(name)}
            if channels := self._channels[name]:
                axes = ["height", "width"]
                axes.insert(channels % 3, "channels")
                features[key].update(dtype="video", shape=(*shape, 1)[:3], names=axes)
        for key, parts in self._joined.items():
            row = _end_to_end([self._specs[name].no_rows() for name in parts], 1)
            features[key] = {"dtype": row.dtype.name, "shape": row.shape[1:], "names": None}
        return features

    @property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """Each key's `mean`, `std`, `min`, `max`, `count` and `q01` to `q99`, computed once.

        A camera's are by channel, from 0 to 1, over 500 frames picked at random.
        """
        return self._stats

    @functools.cached_property
    def _stats(self) -> dict[str, dict[str, np.ndarray]]:
        ids = store_of(self._buffer).held_ids() if self._ids is None else self._ids
        few = np.random.default_rng(0).choice(ids, min(len(ids), _FRAMES_IN_STATS), replace=False)
        found = {}
        for name in self._keys:
            spec, channels = self._specs[name], self._channels[name]
            camera: Any = channels is not None and ("last" if channels == -1 else "first")
            camera = camera and ("single" if len(spec.shape) == 2 else camera)
            chosen = np.sort(few) if camera else ids
            stats = self._buffer.stats(
                name, quantiles=QUANTILES.values(), per_channel=camera, ids=chosen
            )
            values = {kind: getattr(stats, kind) for kind in ("mean", "std", "min", "max")}
            values.update({kind: stats.quantile(q) for kind, q in QUANTILES.items()})
            shape = (-1, 1, 1) if camera else spec.shape or (1,)
            scale = 1000.0 if name in _in_metres(self._info) else 1.0
            scale /= 255 if camera and spec.dtype == np.uint8 else 1
            found[name] = {kind: np.reshape(value, shape) * scale for kind, value in values.items()}
            found[name]["count"] = np.array([len(chosen)])
        by_key = {key: found[name] for name, key in self._keys.items()}
        for key, names in self._joined.items():
            for kind in by_key[key].keys() - {"count"}:
                by_key[key][kind] = _end_to_end([found[name][kind] for name in names], 0)
        return by_key
