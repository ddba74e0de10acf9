"""A folder with a file or a folder for each episode: which they are, and what each holds."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import LONGEST_TEXT, Text, lone_text
from replaybank._formats.columns import STATE_NAMES, has_usual_name, names_a_task
from replaybank._formats.containers import side_files
from replaybank._formats.containers.files import NOT_DATA, TABLE_SUFFIXES, natural_order
from replaybank._formats.containers.hdf5 import attribute, text_attributes, whole
from replaybank._formats.containers.images import first_sound
from replaybank._formats.containers.npz import open_npz
from replaybank._formats.containers.reopening import Keys, Origin, Reopener, blaming
from replaybank._formats.diagnostics import Diagnostics
from replaybank._nested import Fields, named_leaves

if TYPE_CHECKING:
    from replaybank._formats.containers.container import Container

EPISODE_NAME = re.compile(r"(episode|eps?|traj|trajectory|demo)[-_ ]?[0-9]{1,18}", re.I)
_ARRAY_SUFFIXES = (".npz", ".npy", ".hdf5", ".h5", ".hdf", ".zarr")
_NUMBER = re.compile(r"[0-9]+")
_ENDING = re.compile(r"(?<=[0-9])[-_. ][^0-9]+$")  # as in episode_3_instruction
_NUMBERED_NOTE = re.compile(r"([a-zA-Z_]+?)[-_ ]?([0-9]{1,18})")  # as instruction_3
_HAS_EPISODE_NAME = re.compile(rf"(?<![a-z0-9]){EPISODE_NAME.pattern}", re.I)
_COPY = re.compile(r"( \([0-9]+\)|[-_ ]+copy)+$", re.I)
_RATES = ("fps", "frame_rate", "control_freq")


class EpisodeFiles:
    """The episodes in a folder, in natural order, or the one that a path is. None stays open."""

    def __init__(self, container: "Container", path: Path, diagnostics: Diagnostics) -> None:
        self._container, self._diagnostics = container, diagnostics
        self._reopener = Reopener(container.stack)
        self._folder, self.paths, self._strays = path.parent, [path], list[Path]()
        self.files: list[Path] = []  # all that hold arrays, whatever their names
        if container.folder and not container.kind:
            entries = _entries(path)
            self.files, folders = list(filter(_holds_arrays, entries)), _numbered_folders(entries)
            if folders or not _is_one_episode(path, self.files):
                self._folder, self.paths = path, _episodes(self.files, folders)
                self._strays = sorted({*self.files, *folders} - {*self.paths})
        self.ids = [path.name for path in self.paths]
        self._rates: set[float] = set()  # of the episodes that were read

    @functools.cached_property
    def sample(self) -> tuple[Path, Fields]:
        """The first episode that opens, by which formats know theirs. With none it is empty."""
        with suppress(FormatError):
            return first_sound(
                lambda at: (self.paths[at], self.stored(at)[0]), range(len(self.ids))
            )
        return Path(), {}

    @functools.cached_property
    def other_suffixes(self) -> list[str]:
        """Those of the folder's files that could be tables of steps, and are no known notes."""
        stems = {path.stem for path in (*self.paths, *self.files)}
        notes = {path for stem in stems for path in self._sides.get(stem, ())}
        return [
            suffix
            for path in _entries(self._container.folder or self._folder)
            if (suffix := path.suffix.lower()) in (*TABLE_SUFFIXES, *side_files.SUFFIXES)
            if not (path in notes or NOT_DATA.match(path.name) or _names_a_task(path))
        ]

    @property
    def outnumber_tables(self) -> bool:
        return len(self.paths) > sum(suffix in TABLE_SUFFIXES for suffix in self.other_suffixes)

    def report_strays(self) -> None:
        """Reports the arrays that were not taken for episodes, and those that may be copies."""
        if self._strays:
            self._diagnostics.report(
                "skipped-episodes",
                f"skipped {len(self._strays):,} files not named as the episodes are, as "
                f"{self._strays[0].name!r}",
                "if they are episodes, rename them",
            )
        originals: dict[str, Path] = {}
        for path in self.paths:
            if (first := originals.setdefault(_COPY.sub("", _stem(path)), path)) != path:
                message = f"{first.name!r} and {path.name!r} were taken for two episodes"
                self._diagnostics.report("twin-files", message, "if one is a copy, move it away")
                break

    def fps(self) -> float | None:
        """The steps a second, if the episodes that were read state one rate."""
        if len(self._rates) > 1:
            message = f"episodes have {min(self._rates):g} to {max(self._rates):g} steps a second"
            self._diagnostics.report("mixed-rates", f"{message}, so info has no fps")
        return min(self._rates) if len(self._rates) == 1 else None

    def arrays(self, at: int) -> Fields:
        """An episode's arrays and text, with its instruction as "task"."""
        (arrays, said), path = self.stored(at), self.paths[at]
        stem = _stem(path)
        number = _NUMBER.findall(stem)[-1] if is_episode(path) and _NUMBER.search(stem) else None
        beside = [*self._sides.get(stem, ()), *self._sides.get(number and f"/{int(number)}", ())]
        inside = [entry for entry in _entries(path) if _is_note(entry)] if path.is_dir() else []
        said |= side_files.read_side_files([*inside, *beside], self._diagnostics)
        said = self._listed.get(path.name, self._listed.get(stem, {})) | said
        if rate := rate_in(said, self._shared):
            self._rates.add(rate)
        arrays = with_notes(arrays, said)
        return arrays if "task" in arrays else with_notes(arrays, {}, self._shared_task)

    def stored(self, at: int) -> tuple[Fields, dict[str, Any]]:
        """The arrays in an episode's own files, and their attributes."""
        path, name = self.paths[at], f"{self.ids[at]!r} (position {at})"
        if not path.is_dir() or _holds_arrays(path) or self._container.kind:
            with blaming(name):
                return self._file(path, name)
        parts, said = {}, dict[str, Any]()
        for file in filter(_holds_arrays, _entries(path)):
            with blaming(inner := f"{file.name!r} of {name}"):
                arrays, attributes = self._file(file, inner)
            is_lone = file.suffix.lower() == ".npy" and "array" in arrays
            parts[file.stem] = {file.stem: arrays["array"]} if is_lone else arrays
            said |= attributes
        if not parts:
            with blaming(name):
                raise FormatError("there is no .npz, .npy or HDF5 file; fetch it again")
        merged = {key: member for part in parts.values() for key, member in part.items()}
        return merged if len(merged) == sum(map(len, parts.values())) else parts, said

    def _file(self, path: Path, name: str) -> tuple[Fields, dict[str, Any]]:
        with ExitStack() as stack:
            file = self._container.open(path, stack)
            if file.kind is None:
                raise FormatError("the file is not .npz, .npy, HDF5 or zarr; fetch it again")
            reopen = functools.partial(self._reopen, path, file.kind)
            origin = Origin(name, reopen, path if file.kind in ("npz", "npy") else None)
            said = {key: text.rows[:][0] for key, text in text_attributes(file.members)}
            said |= {"fps": rate} if (rate := rate_in(file.members)) else {}
            return self._reopener.detached(whole(file.members), origin), said

    def _reopen(self, path: Path, kind: str, stack: ExitStack, keys: Keys) -> Any:
        member: Any = (
            stack.enter_context(open_npz(path, only="/".join(keys)))
            if kind == "npz"
            else self._container.open(path, stack).members
        )
        for key in keys:
            member = member.get(key) if isinstance(member, Mapping) else None
        return member

    @functools.cached_property
    def _notes(self) -> list[Path]:
        with suppress(PermissionError):  # a lone file's folder
            entries = _entries(self._folder)
            return [e for e in entries if e.suffix.lower() in side_files.SUFFIXES and e.is_file()]
        return []

    @functools.cached_property
    def _sides(self) -> dict[str | None, list[Path]]:
        """The JSON and text files by the episode that each would be about: its name, or "/3"."""
        found = defaultdict[str | None, list[Path]](list)
        for path in self._notes:
            found[path.stem].append(path)
            if _is_note(path) and (stem := _ENDING.sub("", path.stem)) != path.stem:
                found[stem].append(path)
            if name := _NUMBERED_NOTE.fullmatch(path.stem):
                is_metadata = _is_note(path) and NOT_DATA.match(name[1])
                if is_metadata or side_files.is_task_name(name[1]):
                    found[f"/{int(name[2])}"].append(path)
        return found

    @functools.cached_property
    def _shared(self) -> dict[str, Any]:
        """What the folder says of all its episodes, or of each by name."""
        is_ours = self._folder == self._container.path  # and not merely around a lone episode
        paths = [
            path
            for path in self._notes
            if _is_note(path) and not _NUMBER.search(path.stem)
            if _names_a_task(path)
            or (is_ours and (NOT_DATA.match(path.stem) or path.stem == "episodes"))
        ]
        return side_files.read_side_files(paths, self._diagnostics)

    @functools.cached_property
    def _listed(self) -> dict[str, dict[str, Any]]:
        return dict(side_files.entries_in(self._shared))

    @functools.cached_property
    def _shared_task(self) -> str | None:
        names = {*self.ids, *map(_stem, self.paths)}
        texts = side_files.wordings_in({k: v for k, v in self._shared.items() if k not in names})
        if len(texts) == 1 and len(lines := texts[0].splitlines()) == len(self.ids):
            texts = lines
        if len({*texts}) > 1:
            self._diagnostics.report(
                "skipped-side-file",
                f"its folder lists {len(texts):,} instructions, and not whose each is, so episodes "
                "without their own have no task",
                f'name the episodes in instructions.json, as {{"{_stem(self.paths[0])}": "..."}}',
            )
        return texts[0] if len({*texts}) == 1 else None


def rate_in(*sources: Mapping[str, Any]) -> float | None:
    """The steps a second, as an attribute, a lone number or a JSON value states them."""
    for source, name in itertools.product(sources, _RATES):
        rate = attribute(source, name) or source.get(name)
        rate = rate.item() if isinstance(rate, np.ndarray) and not rate.shape else rate
        if type(rate) in (int, float) and 0 < rate < math.inf:
            return cast(float, rate)
    return None


def with_notes(arrays: Fields, said: dict[str, Any], usual_task: str | None = None) -> Fields:
    """The arrays with the strings that a JSON object has, and its instruction unless they do."""
    texts = {
        key: text
        for key, text in said.items()
        if isinstance(text, str) and len(text) <= LONGEST_TEXT and "." not in key
        if not (has_usual_name(key) or key.lower() in STATE_NAMES["obs"] or key == "task")
    }
    notes = {key: lone_text(text) for key, text in texts.items()}
    own = [x for name, x in named_leaves(arrays) if isinstance(x, Text) and names_a_task(name)]
    if own:  # under one name, since the next episode's may come from elsewhere
        notes["task"] = replace(own[0], is_incidental=True)
    elif task := side_files.instruction_in(said) or usual_task:
        notes["task"] = lone_text(task)
    return arrays | {key: text for key, text in notes.items() if key not in arrays}


def _entries(folder: Path) -> list[Path]:
    visible = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "_", "~")))
    return sorted(visible, key=lambda entry: natural_order(entry.name))


def _stem(path: Path) -> str:
    return path.name if path.is_dir() and not _holds_arrays(path) else path.stem


def _holds_arrays(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_data = not NOT_DATA.match(path.name) or path.stem.lower() == "state"
    return suffix in _ARRAY_SUFFIXES and is_data and (suffix == ".zarr" or not path.is_dir())


def _names_a_task(path: Path) -> bool:
    return side_files.is_task_name(re.sub(r".*[0-9][-_. ]", "", path.stem))


def _is_note(path: Path) -> bool:
    suffix = path.suffix.lower()
    return (suffix == ".json" or (suffix == ".txt" and _names_a_task(path))) and path.is_file()


def _numbered_folders(entries: list[Path]) -> list[Path]:
    """Those with arrays, and any others of such a name, so that an empty one is missed."""
    folders = [e for e in entries if _NUMBER.search(e.name) and e.is_dir() and not _holds_arrays(e)]
    patterns = set()
    for folder in folders:
        files = list(filter(_holds_arrays, folder.iterdir()))
        if files and not _are_episodes(files):
            patterns.add(_NUMBER.sub("0", folder.name))
    return [folder for folder in folders if _NUMBER.sub("0", folder.name) in patterns]


def _are_episodes(files: list[Path]) -> bool:
    """Whether several are named as episodes are, or by a number alone."""
    return sum(is_episode(file) or file.stem.isdigit() for file in files) > 1


def _is_one_episode(folder: Path, files: list[Path]) -> bool:
    """Whether its files are the parts of an episode, as obs.npy and actions.npy would be."""
    unnumbered = [file for file in files if not _NUMBER.search(file.stem)]
    has_columns = any(file.suffix.lower() == ".npy" for file in unnumbered)
    is_like = is_episode(folder) or (has_columns and 2 * len(unnumbered) >= len(files))
    return bool(files) and is_like and not (any(map(is_episode, files)) or _are_episodes(files))


def _episodes(files: list[Path], folders: list[Path]) -> list[Path]:
    """The numbered files or folders, whichever are more; if those are few, all the files."""
    numbered = max([file for file in files if _NUMBER.search(file.stem)], folders, key=len)
    named = [path for path in numbered if _HAS_EPISODE_NAME.search(path.name)]
    if 2 * len(named) > len(numbered):
        return named
    return numbered if 2 * len(numbered) >= len(files) else files


def is_episode(path: Path) -> bool:
    """Whether it is named as one episode."""
    return EPISODE_NAME.fullmatch(path.name.partition(".")[0]) is not None
