"""Finds which of a file's arrays plays which role: the observations, the actions, a flag...

`columns=` comes first, then the format's own names, and the usual names fill what is left.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from replaybank._arguments import LARGEST_COUNT
from replaybank._errors import FormatError, InputError, InputTypeError
from replaybank._formats.arrays import (
    Mismatched,
    Text,
    Unavailable,
    Unreadable,
    mapped,
    shape_of,
    taken,
)
from replaybank._formats.containers.images import as_images
from replaybank._formats.dataset import ReadOptions
from replaybank._formats.diagnostics import Diagnostics
from replaybank._nested import (
    Fields,
    Nested,
    children,
    dotted,
    find_path,
    get_at,
    leaves,
    map_named,
    named_leaves,
    with_value_at,
)
from replaybank._store.schema import is_reserved

Names: TypeAlias = Mapping[str, str]  # from our name for a field, dotted when nested, to a file's

UNAMBIGUOUS_TERMINATED = ("terminated", "terminations", "terminateds")
NEGATED = ("not_done", "not_dones")
USUAL_NAMES = {
    "obs": ("obs", "observations", "observation", "obs_old"),
    "action": ("actions", "action", "acts", "act", "acs"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_obs", "next_observations", "next_observation"),
        *("obs_new", "new_obs", "obs_next", "obs2"),
    ),
    "terminated": (*UNAMBIGUOUS_TERMINATED, "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "truncateds", "timeouts", "timeout"),
    "done": ("dones", "done", "dones_float"),
    "episode_start": ("episode_starts", "episode_start"),
    "episode_end": ("episode_terminals", "episode_end"),
    "episode": ("episode", "episode_id", "episode_ids", "episode_index", "eps_id"),
    "next_known": ("next_known",),
}
# Beside observations, "states" are the simulator's; they are the observations only by default.
STATE_NAMES = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}
FLAGS = ("terminated", "truncated", "done")
BOUNDARIES = ("episode_start", "episode_end", "episode")
END_ROLES = (*FLAGS, *BOUNDARIES, "next_known")
_TASK_NAMES = (
    *("task", "language_instruction", "natural_language_instruction", "instruction"),
    *("task_description", "task_name", "language", "lang", "prompt", "mission"),
)
_TELLS_THE_FUTURE = re.compile(r"^next_|action|reward|success", re.I)
_NO_SENSOR = re.compile(r"time_?stamp|^time$|(^|_)(end|final)_(pose|pos|state)", re.I)
_SLICE = re.compile(r"(.+)\[(-?\d{0,9})(:?)(-?\d{0,9})\]")


@dataclass
class Columns:
    """A file's lazy arrays, sorted by what they are for."""

    roles: Fields = field(default_factory=dict)  # keyed like USUAL_NAMES
    file_names: dict[str, str] = field(default_factory=dict)  # by our names
    named_extras: Fields = field(default_factory=dict)  # extra fields that were asked for by name
    others: Fields = field(default_factory=dict)
    place: Callable[[int], str] = "row {:,}".format  # where the file has a row
    texts: dict[str, Text] = field(default_factory=dict)  # by dotted name, in the file's own rows
    origin: np.ndarray | None = None  # the file's row for each of these, unless they are the same
    rows_in_file: int = 0  # before any were taken

    def label(self, name: str) -> str:
        """The file's name for one of our fields, quoted for a message."""
        role, dot, rest = name.partition(".")
        return repr(self.file_names.get(name, self.file_names.get(role, role) + dot + rest))

    def count_steps(self) -> int:
        """The number of actions, which every other column but the observations must match."""
        per_step = {**self.roles, **self.named_extras}
        for name, array in named_leaves(per_step):
            if not array.shape:
                raise FormatError(f"{self.label(name)} is a single value, with no rows")
            if role_of(name) not in ("reward", *END_ROLES):
                continue
            if "." in name or array.shape[1:] not in ((), (1,)):
                raise FormatError(
                    f"{self.label(name)} must have one number a step, not shape {array.shape}"
                )
            if array.dtype.kind == "c":
                raise FormatError(f"{self.label(name)} must be real, but is complex")
        steps: int = leaves(per_step["action"])[0].shape[0]
        del per_step["obs"]
        self.require_rows(per_step, steps, f"there are {steps:,} actions")
        if not 0 < steps <= LARGEST_COUNT:
            raise FormatError(f"it has {steps:,} steps; a buffer takes 1 to {LARGEST_COUNT:,}")
        return steps

    def require_rows(self, arrays: Fields, rows: int, because: str) -> None:
        for name, array in named_leaves(arrays):
            if array.shape[0] != rows:
                raise FormatError(
                    f"{self.label(name)} has {array.shape[0]:,} rows, but {because}; make them "
                    "agree, or name other arrays with columns="
                )

    def take(self, rows: np.ndarray, obs_rows: np.ndarray) -> "Columns":
        """The same columns with only these rows, of which the observations have their own."""
        count, obs = leaves(self.roles["action"])[0].shape[0], self.roles["obs"]
        roles = taken(self.roles, rows, count)
        return replace(
            self,
            roles={**roles, "obs": taken(obs, obs_rows, leaves(obs)[0].shape[0])},
            named_extras=taken(self.named_extras, rows, count),
            others=taken(self.others, rows, count),
            place=lambda row: self.place(int(rows[row])),
            origin=rows if self.origin is None else self.origin[rows],
        )

    def extras(
        self, steps: int, options: ReadOptions, labels: Iterable[str] = ()
    ) -> tuple[Fields, dict[str, str]]:
        """The extra fields that `fields=` keeps, and the file's names for those not named.

        Their text goes to `texts`, as a task's always does. `fields=` may also name `labels`.
        """
        for name, leaf in named_leaves(self.others):
            if isinstance(leaf, Text) and names_a_task(name):
                self.texts.setdefault(name, leaf if options.fields is None else _incidental(leaf))
        labels = {*labels, *self.texts, *(["task"] if self.texts else [])}
        others = self.others
        if options.fields is not None:
            others = {}
            for name in options.fields:
                is_label = name in labels and find_path(self.others, name) is None
                if not is_label and role_of(name) not in (*USUAL_NAMES, *self.named_extras):
                    path = _path_of(self.others, name, "fields")
                    others = with_value_at(others, path, get_at(self.others, path))

        def is_per_step(name: str, leaf: Any) -> bool:
            if isinstance(leaf, Text):
                if not (leaf.is_incidental and "." in name):  # as the settings of D4RL's policies
                    self.texts.setdefault(name, leaf)
            elif isinstance(leaf, Mismatched):
                raise leaf.refusal(name)
            elif isinstance(leaf, Unreadable):
                options.diagnostics.report("skipped", f"skipped {name!r}, which {leaf.reason}")
            return shape_of(leaf)[:1] == (steps,)

        extras, file_names = dict(self.named_extras), {}
        for name, member in others.items():
            if (kept := _filtered(name, member, is_per_step)) is not None:
                ours = free_name(name, extras.keys() | others.keys() - {name}, options.diagnostics)
                extras[ours], file_names[ours] = kept, name
        return extras, file_names


def role_of(name: str) -> str:
    """The field that a dotted name lies in."""
    return name.partition(".")[0]


def names_a_task(name: str) -> bool:
    """Whether text under this name, dotted when nested, would say what an episode's task is."""
    return name.rpartition(".")[2].lower() in _TASK_NAMES


def _incidental(text: Text) -> Text:
    return replace(text, is_incidental=True)


def has_usual_name(name: str, *roles: str) -> bool:
    """Whether `name` would be taken for one of these roles, or with none named, for any."""
    return any(name.lower() in USUAL_NAMES[role] for role in roles or USUAL_NAMES)


def loose_observations(arrays: Fields, options: ReadOptions) -> Names:
    """Makes observations of all arrays that play no other role, if none is named as they are."""
    if any(has_usual_name(name, "obs") for name in arrays):
        return {}
    free = [n for n in arrays if not has_usual_name(n) and not _TELLS_THE_FUTURE.search(n)]
    names = {f"obs.{name.replace('.', '_')}": name for name in free}
    is_chosen = "obs" in map(role_of, (*options.columns, *(options.fields or ())))
    spoken_for = {*options.columns, *options.columns.values()}
    doubted = [name for name in free if _NO_SENSOR.search(name) and name not in spoken_for]
    if doubted and not is_chosen:
        options.diagnostics.report(
            "doubtful-observations",
            f"{', '.join(map(repr, doubted))} became observations, since the file names none, but "
            "a policy could not see a recording's clock or how its episode will end",
            f"name the right ones, as in fields={[k for k in names if names[k] not in doubted]}",
        )
    if not options.columns and all(f"next_{name}" in arrays for name in free):
        names |= {f"next_{ours}": f"next_{theirs}" for ours, theirs in names.items()}
    return names


def checked_columns(columns: Any) -> dict[str, str | None]:
    """A caller's `columns=`, with roles under our names and lists joined by commas."""
    if columns is None:
        return {}
    refusal = InputTypeError('columns must map our field names to the file\'s, as {"obs": "s"}')
    if not isinstance(columns, Mapping):
        raise refusal
    # A key such as "terminals" means that role, and not a new extra field.
    roles = {usual: role for role, names in USUAL_NAMES.items() for usual in names}
    checked = {}
    for ours, theirs in columns.items():
        if isinstance(theirs, list | tuple) and all(isinstance(name, str) for name in theirs):
            theirs = ",".join(theirs)
        if not isinstance(ours, str) or not isinstance(theirs, str | None):
            raise refusal
        head, dot, rest = ours.partition(".")
        checked[roles.get(head, head) + dot + rest] = theirs
    for ours in checked:
        if len(checked) < len(columns) or any(other.startswith(f"{ours}.") for other in checked):
            raise InputError(f"columns gives a field twice, among {list(columns)}")
    return checked


def find_columns(arrays: Fields, options: ReadOptions, names: Names | None = None) -> Columns:
    """Columns with observations and actions, and nothing unreadable but among `others`."""
    columns = match_names(map_named(as_images, arrays), options.columns, names)
    for role in ("obs", "action"):
        if role not in columns.roles:
            raise FormatError(
                f"no array is named like {role!r} among {_listing(arrays)}; "
                f'say which it is, with columns={{"{role}": ...}}'
            )
    for role, member in columns.roles.items():
        if not leaves(member):
            raise FormatError(f"{columns.label(role)} holds no arrays")
    _narrow_observations(columns, options)
    for name, member in list(columns.named_extras.items()):
        if isinstance(text := getattr(member, "text", member), Text):  # a table's column has one
            columns.texts[name] = replace(text, is_incidental=False)
            del columns.named_extras[name]
    for name, leaf in named_leaves({**columns.roles, **columns.named_extras}):
        if isinstance(leaf, Unreadable):
            raise leaf.refusal(columns.file_names.get(name, name))
    columns.rows_in_file = max(shape_of(leaves(columns.roles["action"])[0])[:1], default=0)
    return columns


def match_names(
    arrays: Fields, given: Mapping[str, str | None], names: Names | None = None
) -> Columns:
    """Whichever roles can be filled, unchecked. `given` is `columns=`, and `names` the format's."""
    arrays = {name: _with_tuples(member) for name, member in arrays.items()}
    columns = Columns(others=dict(arrays))
    for ours, theirs in given.items():
        if theirs is not None:
            _take(columns, arrays, ours, theirs)
    _take_format_names(columns, arrays, given, names or {})
    _take_usual_names(columns, USUAL_NAMES.keys() - {*map(role_of, given), *columns.roles})
    for ours, theirs in given.items():
        if theirs is None:
            for name in _matches(columns.others, USUAL_NAMES.get(ours, (ours,))):
                del columns.others[name]
    return columns


def _take_format_names(
    columns: Columns, arrays: Fields, given: Mapping[str, str | None], names: Names
) -> None:
    """Applies `names` to the fields and arrays that the caller has not spoken of."""
    decided = set(map(role_of, given))
    spoken_for = {ours if theirs is None else theirs.strip("/") for ours, theirs in given.items()}
    left = {**arrays, **columns.others}  # groups lack the members that the caller took
    callers_extras, columns.named_extras = columns.named_extras, {}
    for ours, theirs in names.items():
        if role_of(ours) not in decided and theirs in arrays and theirs not in spoken_for:
            _take(columns, left, ours, theirs)
    columns.named_extras |= callers_extras


def _take_usual_names(columns: Columns, undecided: set[str]) -> None:
    def take(role: str, usual: tuple[str, ...]) -> bool:
        is_open = role in undecided and role not in columns.roles
        found = _matches(columns.others, usual) if is_open else []
        if len(found) > 1:
            raise FormatError(
                f"{found[0]!r} and {found[1]!r} could each be {role!r}; "
                f'choose with columns={{"{role}": "{found[0]}"}}'
            )
        if found:
            columns.roles[role], columns.file_names[role] = columns.others.pop(found[0]), found[0]
        return bool(found)

    for role, usual in USUAL_NAMES.items():
        take(role, usual)
    take("obs", STATE_NAMES["obs"])
    if columns.file_names.get("obs", "").lower() in STATE_NAMES["obs"]:
        take("next_obs", STATE_NAMES["next_obs"])
    # "masks" can mean many things, but beside "dones_float" it is jaxrl's.
    masks = ("masks",) if columns.file_names.get("done") == "dones_float" else ()
    if take("terminated", (*NEGATED, *masks)):
        negated = columns.roles["terminated"]
        if shape_of(negated):
            columns.roles["terminated"] = mapped(negated, _negate)


def _negate(flags: np.ndarray) -> np.ndarray:
    return ~flags if flags.dtype == bool else 1 - flags


def _take(columns: Columns, arrays: Fields, ours: str, theirs: str) -> None:
    """Makes the file's array `theirs` our field `ours`."""
    sliced = None if find_path(arrays, theirs) else _SLICE.fullmatch(theirs)
    path = _path_of(arrays, sliced[1] if sliced else theirs, "columns")
    member, place = get_at(arrays, path), tuple(ours.split("."))
    if sliced and not isinstance(member, Unreadable):
        member = _sliced(theirs, member, *sliced.groups()[1:])
    if place[0] in USUAL_NAMES:
        columns.roles = with_value_at(columns.roles, place, member)
    else:
        columns.named_extras = with_value_at(columns.named_extras, place, member)
    columns.file_names[ours] = theirs
    columns.others = _without(columns.others, path)


def _sliced(name: str, array: Any, first: str, colon: str, last: str) -> Any:
    """The part of the last axis that an index or slice, written as in Python, picks."""
    width = shape_of(array)[-1] if len(shape_of(array)) > 1 else 0
    numbers = [int(text) if text.strip("-") else None for text in (first, last)]
    part: Any = slice(*numbers) if colon else numbers[0]
    beyond = any(number is not None and not -width <= number <= width for number in numbers)
    if beyond or (not range(width)[part] if colon else part in (None, width)):
        raise FormatError(f"columns= names {name!r}, but that array has {width} columns")
    return mapped(array, lambda rows: rows[..., part])


def _narrow_observations(columns: Columns, options: ReadOptions) -> None:
    """Keeps the parts that `fields=` names, if it names any, and that can be stored."""
    fields = options.fields or ()
    wanted = [name.removeprefix("obs.") for name in fields if name.startswith("obs.")]
    obs = columns.roles["obs"]
    for name in wanted:
        if find_path(obs, name) is None:
            parts = ", ".join(part for part, _ in named_leaves(obs, "obs"))
            raise FormatError(f"fields= names 'obs.{name}', but the observations are {parts}")
    chosen = {
        name: leaf
        for name, leaf in named_leaves(obs)
        if not wanted or any(f"{name}.".startswith(f"{part}.") for part in wanted)
    }
    unreadable = {name: leaf for name, leaf in chosen.items() if isinstance(leaf, Unreadable)}
    if len(unreadable) < len(chosen):  # otherwise the caller raises
        for name, leaf in unreadable.items():
            is_named = f"obs.{name}" in (*fields, *options.columns) or any(
                f".obs.{name}".endswith(f".{key.removeprefix('observation.')}")
                for key in (options.image_size if isinstance(options.image_size, dict) else ())
            )
            if isinstance(leaf, Mismatched) or (isinstance(leaf, Unavailable) and is_named):
                raise leaf.refusal(f"obs.{name}")
            if isinstance(leaf, Text):
                columns.texts[name] = _incidental(leaf)
            message = f"skipped the observation {name!r}, which {leaf.reason}"
            options.diagnostics.report(getattr(leaf, "kind", "skipped-observation"), message)
            del chosen[name]
    if left_out := {name for name, _ in named_leaves(obs)} - chosen.keys():
        for role in columns.roles.keys() & {"obs", "next_obs"}:
            kept = _filtered("", columns.roles[role], lambda name, _: name not in left_out)
            columns.roles[role] = {} if kept is None else kept


def _with_tuples(node: Nested) -> Nested:
    """Turns groups of `_index_0`, `_index_1`... into tuples, which files cannot hold."""
    if not isinstance(node, dict):
        return node
    members = {key: _with_tuples(child) for key, child in node.items()}
    names = [f"_index_{index}" for index in range(len(members))]
    return tuple(map(members.get, names)) if names and members.keys() == set(names) else members


def _matches(arrays: Fields, usual: tuple[str, ...]) -> list[str]:
    return [name for name in arrays if name.lower() in usual]


def _path_of(arrays: Fields, name: str, argument: str) -> tuple[Any, ...]:
    path = find_path(arrays, name) or find_path(arrays, name.strip("/").replace("/", "."))
    if path is None:
        raise FormatError(f"{argument}= names {name!r}, which is not among {_listing(arrays)}")
    return path


def _without(node: Nested, path: tuple[Any, ...]) -> Nested:
    if not isinstance(node, dict) or path[0] not in node:
        return node
    rest = {key: child for key, child in node.items() if key != path[0]}
    return rest if len(path) == 1 else {**node, path[0]: _without(node[path[0]], path[1:])}


def _filtered(name: str, member: Nested, keep: Callable[[str, Any], bool]) -> Nested | None:
    """The leaves to keep, or None. A tuple that loses some becomes a dict, to keep its numbers."""
    pairs = children(member)
    if pairs is None:
        return member if keep(name, member) else None
    every = {key: _filtered(dotted(name, key), child, keep) for key, child in pairs}
    kept = {key: child for key, child in every.items() if child is not None}
    if isinstance(member, tuple) and len(kept) == len(member):
        return tuple(kept.values()) or None
    return kept or None


def free_name(name: str, in_use: set[str], diagnostics: Diagnostics) -> str:
    free = name
    while not free or is_reserved(free) or free in in_use:
        free = f"file_{free}"
    if free != name:
        message = f"the name {name!r} is taken, so that array is loaded as {free!r}"
        diagnostics.report("renamed", message)
    return free


def _listing(arrays: Fields) -> str:
    names = [repr(name) for name in list(arrays)[:12]]
    return f"its arrays ({', '.join(names) or 'none'}{', ...' if len(arrays) > 12 else ''})"
