"""The formats that can be read, and the way from a path to a dataset of steps."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from replaybank._errors import FileAccessError, FormatError, MissingFileError, ReplayError
from replaybank._formats.columns import role_of
from replaybank._formats.containers.container import Container
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.episodes import EpisodeList, StepRows
from replaybank._formats.layouts import (
    collection,
    d3rlpy,
    diffusion_policy,
    dreamer,
    drq,
    episode_arrays,
    episodic,
    flat,
    imitation,
    lerobot,
    maniskill,
    minari,
    rlds,
    robomimic,
    tianshou,
)
from replaybank._formats.row_orders import ACTION_FIRST
from replaybank._formats.steps import read_steps
from replaybank._formats.tables import table


class Format(NamedTuple):
    """A way to lay out steps: how to recognise it by content, and how to read it."""

    name: str
    matches: Callable[[Container, ReadOptions], bool]
    read: Callable[[Container, ReadOptions], EpisodeList | StepRows]
    aliases: tuple[str, ...] = ()  # other values of format= that mean it


def _also_in_folders(name: str, matches: collection.Matches, read: collection.Read) -> list[Format]:
    """A format whose files hold many episodes, and folders of such files."""
    holds, read_all = partial(collection.holds, matches), partial(collection.read, matches, read)
    return [Format(name, matches, read), Format(name, holds, read_all)]


# The first that matches is taken. Those that look at little come before those that look at all.
FORMATS = [
    Format("minari", minari.is_folder, minari.read_folder),
    Format("lerobot", lerobot.matches, lerobot.read),
    Format("rlds", rlds.matches, rlds.read),
    Format("imitation", imitation.is_folder, imitation.read_folder),
    Format("minari", minari.is_file, minari.read_file),
    Format("tianshou", tianshou.matches, tianshou.read),
    *_also_in_folders("robomimic", robomimic.matches, robomimic.read),
    *_also_in_folders("maniskill", maniskill.matches, maniskill.read),
    *_also_in_folders("episodes", episodic.are_groups, episodic.read_groups),
    Format("d3rlpy", d3rlpy.matches, d3rlpy.read),
    Format("zarr", diffusion_policy.matches, diffusion_policy.read),
    Format("imitation", imitation.is_file, imitation.read_file),
    Format("ogbench", flat.is_ogbench, flat.read_ogbench),
    Format("drq", drq.matches, drq.read, ("dreamer",)),
    Format("dreamer", dreamer.matches, dreamer.read),
    *_also_in_folders("episode-arrays", episode_arrays.matches, episode_arrays.read),
    Format("episodes", episodic.are_files, episodic.read_files, ("aloha",)),
    Format("flat", flat.matches, flat.read, ("d4rl",)),
    Format("table", table.matches, table.read, ("csv", "jsonl", "parquet")),
]
_CONTAINER_NAMES = ("npz", "hdf5")  # format= takes these too, but they say nothing of the layout


def format_names() -> tuple[str, ...]:
    """The values that format= takes."""
    names = (name for format in FORMATS for name in (format.name, *format.aliases))
    return (*dict.fromkeys(names), *_CONTAINER_NAMES)


@contextmanager
def open_dataset(source: Path | Mapping[str, Any], options: ReadOptions) -> Iterator[Dataset]:
    """The source's steps. Errors from reading them inside the `with` name the source too."""
    name = "the dict of arrays" if isinstance(source, Mapping) else os.fspath(source)
    options = _with_states_as_observations(options)
    if options.format in _CONTAINER_NAMES:
        options = replace(options, format=None)
    try:
        if isinstance(source, Path) and not os.path.lexists(source):
            source = minari.local_dataset(source) or source
        with ExitStack() as stack:
            container = Container(source, stack, options.diagnostics)
            format = _format_of(container, options)
            if format.read is episodic.read_files and options.format is None:
                _refuse_folder_of_datasets(container, options)
            yield read_steps(format.name, format.read(container, options), options, container.note)
    except FormatError as error:
        raise FormatError(f"cannot load {name}: {error}") from error.__cause__
    except ReplayError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or name} does not exist") from error
    except OSError as error:
        raise FileAccessError(
            f"{error.filename or name} cannot be read: {error.strerror}"
        ) from error


def _format_of(container: Container, options: ReadOptions) -> Format:
    for format in FORMATS:
        is_allowed = options.format in (None, format.name, *format.aliases)
        if is_allowed and format.matches(container, options):
            return format
    what = f"this {container.kind} data" if container.kind else "it"
    raise FormatError(
        f"{what} is not laid out as {options.format!r}; leave out format= and it will be detected"
    )


def _refuse_folder_of_datasets(container: Container, options: ReadOptions) -> None:
    """Files of a format with its own ends or row order would be misread as an episode each."""
    if path := episodic.sample_of_many(container, options):
        name = _format_of(container.open(path), options.quiet()).name
        if name not in ("episodes", "flat", "table"):
            raise FormatError(
                f"{path.name!r} is a whole dataset, of the format {name!r}; load one file at a "
                "time, or join them with replaybank convert"
            )


def _with_states_as_observations(options: ReadOptions) -> ReadOptions:
    """Rewrites columns={"obs": None, "next_obs": ...}, which says that states follow actions."""
    given = options.columns
    after = {ours: theirs for ours, theirs in given.items() if role_of(ours) == "next_obs"}
    if given.get("obs", "") is not None or not any(after.values()):
        return options
    others = {ours: theirs for ours, theirs in given.items() if ours not in (*after, "obs")}
    obs = {ours.removeprefix("next_"): theirs for ours, theirs in after.items()}
    rows = options.rows or ACTION_FIRST
    return replace(options, columns={**others, **obs, "next_obs": None}, rows=rows)
