"""Writes buffers in formats that other programs read."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from replaybank._arguments import instance_of, one_of, truth_value
from replaybank._errors import InputError, warn
from replaybank._formats.writers import lerobot, minari
from replaybank._formats.writers.flat import (
    NPZ_RULES,
    PARQUET_RULES,
    require_pyarrow,
    write_d4rl,
    write_npz,
    write_parquet,
)
from replaybank._formats.writers.hdf5 import require_h5py
from replaybank._formats.writers.layout import Rules, lay_out
from replaybank._formats.writers.lerobot_features import Feature, checked_features
from replaybank._formats.writers.note import note_of
from replaybank._formats.writers.steps import ExportedSteps, common_fields
from replaybank._formats.writers.target import LEROBOT, MINARI, Target
from replaybank._paths import as_path
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.store import Store

_FLAT_WRITERS = {
    "d4rl": (Rules(), write_d4rl),
    "hdf5": (Rules(), write_d4rl),
    "npz": (NPZ_RULES, write_npz),
    "parquet": (PARQUET_RULES, write_parquet),
}
_FOLDERS = {"lerobot": LEROBOT, "minari": MINARI}
FORMATS = (*_FOLDERS, *_FLAT_WRITERS)
_BY_SUFFIX = {".hdf5": "d4rl", ".h5": "d4rl", ".npz": "npz", ".parquet": "parquet"}


class Request(NamedTuple):
    target: Target
    format: str
    like: Any = None
    drop_unknown: bool = False
    progress: bool = False  # whether to show a bar once it takes long
    for_lerobot: lerobot.Options = lerobot.Options()


class Written(NamedTuple):
    steps: int
    episodes: int
    features: list[Feature]  # LeRobot's


def export(
    buffer: Buffer,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
    like: Any = None,
    drop_unknown: bool = False,
    fps: float | None = None,
    lossless: bool | None = None,
    features: Mapping[str, str | list[str]] | None = None,
    progress: bool | None = None,
) -> None:
    """Write every step held, episode by episode, warning of whatever the format cannot hold.

    Labels and `info` are written too, and `load` gives them back. The path changes all at once or
    not at all. Other threads wait while the steps are read.

    Args:
        format: "lerobot" (v3.0), "minari", "d4rl" (or "hdf5"), "npz" or "parquet". It can be left
            out if the path ends in .hdf5, .h5, .npz or .parquet, or for Minari as -v0 does.
        overwrite: replace a file at `path`, or a folder with only a dataset of the same format.
        like: an environment or a pair of spaces, for Minari's metadata.
        drop_unknown: leave out the last step of a truncated episode whose final observation is
            unknown, for readers that would bootstrap from it.
        fps: the steps a second, which LeRobot needs; by default `info["fps"]`.
        lossless: whether LeRobot's cameras are exact PNG images, and not video, which is lossy.
            Left out, they are video, with a warning.
        features: from LeRobot's keys to the field, or the fields to join, that each is to hold, as
            `{"observation.state": ["obs.qpos", "obs.qvel"]}`. The rest go where policies look.
        progress: show a bar on standard error after two seconds; by default only for LeRobot.
    """
    instance_of("buffer", buffer, Buffer)
    target, format = checked_target(path, format, overwrite)
    like = None if isinstance(like, Buffer) else like  # it has no spaces to add
    drop_unknown = truth_value("drop_unknown", drop_unknown)
    progress = format == "lerobot" if progress is None else truth_value("progress", progress)
    options = lerobot_options(format, fps, lossless, features)
    export_merged(
        {"the buffer": buffer}, Request(target, format, like, drop_unknown, progress, options)
    )


def lerobot_options(format: str, fps: Any, lossless: Any, features: Any) -> lerobot.Options:
    """These arguments, checked. The other formats are lossless, and take no others."""
    for name, value in {"fps": fps, "features": features}.items():
        if value is not None and format != "lerobot":
            raise InputError(f"{name} applies only to the format 'lerobot', and not to {format!r}")
    return lerobot.Options(
        None if fps is None else lerobot.checked_fps(fps),
        None if lossless is None else truth_value("lossless", lossless),
        checked_features(features),
    )


def checked_target(path: Any, format: str | None, overwrite: bool) -> tuple[Target, str]:
    """The target and its format. It raises all that can be known without the steps."""
    path = as_path("path", path)
    format = format_by_name(path) if format is None else format
    if format is None:
        raise InputError(f"the name {path} does not tell the format; pass one of {FORMATS}")
    one_of("format", format, FORMATS)
    target = Target(path, _FOLDERS.get(format), truth_value("overwrite", overwrite))
    target.require_free()
    if format != "npz":
        (require_pyarrow if format in ("parquet", "lerobot") else require_h5py)()
    return target, format


def format_by_name(path: Path) -> str | None:
    return "minari" if re.search(r".-v\d+$", path.name) else _BY_SUFFIX.get(path.suffix.lower())


def export_merged(buffers: Mapping[str, Buffer], request: Request) -> Written:
    """Writes buffers, keyed by names for messages, as one."""
    stores = {source: store_of(buffer) for source, buffer in buffers.items()}
    losses: list[str] = []
    with request.target.staged() as path:
        # A writer would otherwise evict the oldest steps before they were reached.
        with ExitStack() as locks:
            for source, store in stores.items():
                locks.enter_context(store.lock)
                if store.size == 0:
                    raise InputError(f"{source} holds no steps to export")
            steps, features = _write(path, stores, request, losses)
        for loss in dict.fromkeys(losses):  # where warnings are errors, the path stays as it was
            warn(loss)
    return Written(steps.count, len(steps.lengths), features)


def _write(
    path: Path, stores: Mapping[str, Store], request: Request, losses: list[str]
) -> tuple[ExportedSteps, list[Feature]]:
    fields, sources = common_fields(stores, losses), list(stores.values())
    if request.format in _FLAT_WRITERS:
        rules, write = _FLAT_WRITERS[request.format]
        steps = ExportedSteps(sources, request.drop_unknown, request.progress, losses)
        layout = lay_out(fields, rules, losses)
        note = note_of(stores, steps, layout.extras, rules, losses)
        write(path, steps, layout, json.dumps(note) if note else "")
        return steps, []
    if request.format == "lerobot":
        steps = ExportedSteps(sources, request.drop_unknown, request.progress, losses)
        return steps, lerobot.write_lerobot(
            path, stores, fields, steps, request.for_lerobot, losses
        )
    if request.like is not None:
        minari.require_matching_spaces(request.like, fields)
    layout = lay_out(fields, minari.MINARI_RULES, losses)
    drop_unknown = request.drop_unknown or not minari.can_mark_unknown(layout)
    steps = ExportedSteps(sources, drop_unknown, request.progress, losses)
    if steps.dropped and not request.drop_unknown:
        losses.append(
            f"{steps.dropped:,} truncated episodes have no final observation, which Minari needs, "
            "and integers cannot be NaN; their last steps were left out. Other formats keep them"
        )
    name = minari.dataset_id(request.target.real_path)
    note = note_of(stores, steps, layout.extras, minari.MINARI_RULES, losses)
    minari.write_minari(path, steps, layout, note, name, request.like, losses)
    return steps, []
