"""Decides which of LeRobot's features each field goes to, so that its policies find them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from replaybank._errors import InputError, InputTypeError
from replaybank._formats.layouts.lerobot_note import INDEX_KEYS, Part, Tiling
from replaybank._formats.writers.layout import Layout, members
from replaybank._formats.writers.steps import OutputArray
from replaybank._nested import Nested

STATE, ENVIRONMENT, ACTION = "observation.state", "observation.environment_state", "action"
AFTER_THE_STEP = ("next.reward", "next.done", "next.truncated")
_RESERVED = (*INDEX_KEYS, *AFTER_THE_STEP, "task", "language_persistent", "language_events")
_FIT_KEY = re.compile(r"(?!\.*\Z)[^/\\]{1,200}(?<!_is_pad)")  # a camera's is a folder's name too
# The first of these that the observations have is the state: patterns of the end of a name.
_STATES = (
    ("state",),
    ("qpos",),  # ALOHA, ManiSkill
    (r"robot\d_eef_pos", r"robot\d_eef_quat", r"robot\d_gripper_qpos"),  # robomimic
    ("ee_states", "gripper_states"),  # LIBERO
    ("agent_pos|proprio",),
)
_NO_STATE = re.compile("embedding|language|instruction")
_OF_THE_SCENE = re.compile(r"object|env(ironment)?_state")
_ACTION_ORDER = ("world_vector", "rotation_delta", "gripper")  # as in Open X-Embodiment
_NEVER_LOSSY = re.compile("depth|seg|mask", re.I)
_MOST_AXES, _MOST_TILES = 5, 16
_SHORTEST_SIDE, _SHORTEST_SIDE_OF_STACKS = 8, 32
_SIDES_OF_VIDEOS = range(32, 8193)


@dataclass(frozen=True)
class Feature:
    """One of LeRobot's features, and the leaves that are in it."""

    key: str
    parts: tuple[Part, ...]
    kind: Literal["numbers", "video", "image"] = "numbers"

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0]
        if self.kind != "numbers":
            return (*Tiling(first.shape).size, 1 if first.form == "depth" else 3)
        is_vector = len(self.parts) > 1 or self.key in (STATE, ENVIRONMENT, ACTION)
        if is_vector or not 0 < len(first.shape) <= _MOST_AXES:
            return (sum(math.prod(part.shape) for part in self.parts),)
        return first.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """One that holds every part. Floats have 32 bits or more, and depth is as TIFF has it."""
        dtype = np.result_type(*(part.dtype for part in self.parts))
        is_float = dtype.kind == "f" or (self.parts[0].form == "depth" and dtype != np.uint16)
        return np.promote_types(dtype, np.float32) if is_float else dtype

    def values(self, leaves: Mapping[tuple[str, ...], np.ndarray]) -> np.ndarray:
        own = [leaves[part.path] for part in self.parts]
        if self.kind != "numbers":
            pictures = Tiling(self.parts[0].shape).pictures(own[0])[..., : self.shape[-1]]
            return pictures.astype(self.dtype, copy=False)
        joined = np.concatenate([rows.reshape(len(rows), -1) for rows in own], 1, dtype=self.dtype)
        return joined.reshape(len(joined), *self.shape)


def checked_features(features: Any) -> dict[str, list[str]]:
    """A caller's `features=`, with a list of names for each key."""
    if features is None:
        return {}
    refusal = InputTypeError(
        f'features must map LeRobot\'s keys to our fields, as {{"{STATE}": ["obs.qpos"]}}'
    )
    if not isinstance(features, Mapping):
        raise refusal
    checked = {}
    for key, given in features.items():
        names = list(given) if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(name, str) for name in (key, *names)):
            raise refusal
        if not _is_usable(key):
            raise InputError(f"features cannot have the key {key!r}; choose another")
        checked[key] = names
    return checked


def leaves_of(layout: Layout) -> dict[tuple[str, ...], OutputArray]:
    """The layout's leaves, by the paths under which they load back."""

    def walk(node: Nested, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        if (group := members(node)) is None:
            yield path, node
        for key, member in (group or {}).items():
            yield from walk(member, (*path, key))

    return dict(walk({"obs": layout.obs, "action": layout.action, **layout.extras}, ()))


def features_of(
    leaves: Mapping[tuple[str, ...], OutputArray],
    asked: Mapping[str, list[str]],
    earlier: Any,
    lossless: bool,
    losses: list[str],
) -> list[Feature]:
    """The features that were asked for, then those in `earlier`, then the usual ones.

    `earlier` is the `lerobot_keys` of a buffer that came from LeRobot.
    """
    every = {leaf.name: _part(path, leaf) for path, leaf in leaves.items()}
    groups = {key: _named(key, names, every) for key, names in asked.items()}

    def left() -> list[Part]:
        placed = {part for parts in groups.values() for part in parts}
        return [part for part in every.values() if part not in placed]

    for name, key in earlier.items() if isinstance(earlier, dict) else ():
        if every.get(name) in left() and _is_usable(key) and key not in asked:
            groups.setdefault(key, []).append(every[name])
    has_cameras = any(part.form == "picture" and part.path[0] == "obs" for part in every.values())
    vectors = [part for part in left() if part.path[0] == "obs" and part.form == "numbers"]
    scene = [part for part in vectors if _OF_THE_SCENE.fullmatch(part.path[-1])]
    groups.setdefault(STATE, _state([part for part in vectors if part not in scene]))
    if not has_cameras:  # ACT and Diffusion Policy need this or a camera
        groups.setdefault(ENVIRONMENT, scene or groups[STATE])
    groups.setdefault(ACTION, sorted((p for p in left() if p.path[0] == ACTION), key=_action_rank))
    for part in left():
        key = _usual_key(part)
        while key in groups or not _is_usable(key):
            key = f"{key}_" if _is_usable(key) else re.sub(r"[^\w.]", "_", f"{key[:150]}_")
        groups[key] = [part]
    features = [_feature(key, parts, lossless) for key, parts in groups.items() if parts]
    for feature in features:
        if feature.kind == "numbers" and _has_sides(
            feature.parts[0].shape, _SHORTEST_SIDE_OF_STACKS
        ):
            losses.append(
                f"{feature.parts[0].name!r} was written as numbers, which LeRobot's policies do "
                "not take for a camera; cameras are uint8"
            )
    return features


def _is_usable(key: Any) -> bool:
    is_fit = isinstance(key, str) and key.isprintable() and _FIT_KEY.fullmatch(key)
    return bool(is_fit) and key not in _RESERVED


def _part(path: tuple[str, ...], leaf: OutputArray) -> Part:
    shape, dtype = leaf.spec.shape, leaf.spec.dtype
    part = Part(path, shape, dtype.name)
    if path[0] == ACTION or not _has_sides(shape, _SHORTEST_SIDE):
        return part
    count, colours, *_ = Tiling(shape).tiles
    is_plain = len(shape) == 3 and count * colours <= 4
    if dtype == np.uint8 and (is_plain or _has_sides(shape, _SHORTEST_SIDE_OF_STACKS)):
        return replace(part, form="picture")
    fits_tiff = np.can_cast(dtype, np.float32) and count * colours == 1
    is_depth = fits_tiff and "depth" in leaf.name.lower()
    return replace(part, form="depth") if is_depth else part


def _has_sides(shape: tuple[int, ...], shortest: int) -> bool:
    """Whether it is the shape of an image, or of a short stack of them, at least this large."""
    if len(shape) not in (2, 3, 4):
        return False
    count, _, height, width = Tiling(shape).tiles
    return count <= _MOST_TILES and min(height, width) >= shortest


def _named(key: str, names: list[str], every: Mapping[str, Part]) -> list[Part]:
    parts = []
    for name in names:
        if not (found := [every[own] for own in every if f"{own}.".startswith(f"{name}.")]):
            raise InputError(
                f"features gives {key!r} the field {name!r}, but the fields are {', '.join(every)}"
            )
        parts += found
    return parts


def _state(vectors: list[Part]) -> list[Part]:
    for patterns in _STATES:
        found = [
            [part for part in vectors if re.search(rf"\.({pattern})(\.|$)", part.name)]
            for pattern in patterns
        ]
        if all(found):
            parts = [part for parts in found for part in parts]
            return sorted(parts, key=lambda part: re.findall(r"robot\d_", part.name))
    if len(vectors) == 1 and not _has_sides(vectors[0].shape, _SHORTEST_SIDE_OF_STACKS):
        return [part for part in vectors if not _NO_STATE.search(part.name)]
    return [part for part in vectors if len(part.shape) < 2 and not _NO_STATE.search(part.name)]


def _action_rank(part: Part) -> int:
    if part.path[-1] in _ACTION_ORDER[:2] or _ACTION_ORDER[2] in part.path[-1]:
        return next(at for at, word in enumerate(_ACTION_ORDER) if word in part.path[-1])
    return len(_ACTION_ORDER)


def _usual_key(part: Part) -> str:
    field, *rest = part.path
    if field != "obs":  # policies take all that begins like an observation or action for one
        is_misread = field.startswith(("observation", ACTION)) or part.name in _RESERVED
        return "next.success" if part.name == "success" else "extra_" * is_misread + part.name
    if part.form == "numbers":
        return ".".join(["observation", *(rest or ["array"])])
    if not rest:
        return "observation.image"
    return "observation.images." + "_".join(
        [key for key in rest[:-1] if key != "images"] + rest[-1:]
    )


def _feature(key: str, parts: list[Part], lossless: bool) -> Feature:
    placed, start = [], 0
    for part in parts:
        if part.form != "numbers" and len(parts) > 1:
            raise InputError(f"the camera {part.name!r} cannot be joined with others in {key!r}")
        placed.append(replace(part, key=key, start=start))
        start += math.prod(part.shape)
    feature = Feature(key, tuple(placed))
    if parts[0].form == "numbers":
        return feature
    is_exact = lossless or parts[0].form == "depth" or _NEVER_LOSSY.search(parts[0].name)
    fits = all(side in _SIDES_OF_VIDEOS for side in Tiling(parts[0].shape).size)
    return replace(feature, kind="video" if fits and not is_exact else "image")
