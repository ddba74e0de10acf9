"""Makes fields of a table's columns: vectors of numbered ones, and groups of dotted ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.arrays import Text, Unreadable
from replaybank._formats.columns import FLAGS
from replaybank._formats.tables.names import (
    Key,
    Names,
    role_named,
    split_groups,
    split_number,
    usual_spelling,
)
from replaybank._formats.tables.sheet import Sheet, SheetColumn
from replaybank._nested import Fields
from replaybank._store.schema import MOST_NESTING

_Members = list[tuple[tuple[int, ...], int]]  # each column's numbers, and its index in the header


@dataclass(frozen=True)
class _Faulty(Unreadable):
    """A column whose reason says how to mend it."""

    text: Text | None = None  # what it is if it plays no role

    def refusal(self, name: str) -> FormatError:
        return FormatError(f"{name!r} {self.reason}")


class Malformed(_Faulty):
    """A column that begins with numbers, and then goes wrong."""


def gather_numbered(header: Sequence[str], sheet: Sheet) -> dict[str, np.ndarray]:
    """The indices of each field's columns, in the field's shape, which is () for a lone column.

    obs_0, obs_1... make a vector, and obs_0_0, obs_0_1... a matrix.
    """
    names, singles = sheet.names, _unique(header, sheet)
    lowered = {name.lower() for name in singles}
    groups: dict[str, _Members] = defaultdict(list)
    stems: dict[str, str] = {}
    for name, index in singles.items():
        stem, numbers = split_number(name)
        if numbers:
            groups[stems.setdefault(stem.lower(), stem)].append((numbers, index))
    fields: dict[str, np.ndarray] = {}
    for stem, members in groups.items():
        titles = [header[index] for _, index in members]
        if stem.lower() in lowered or stem == "_index" or names.asked.issuperset(titles):
            continue
        if (grid := _grid(stem, members, titles, names)) is not None:
            fields[stem] = grid
            for name in set(titles) - names.asked:
                del singles[name]
    for listed in sorted(names.in_columns - singles.keys()):  # as in columns={"obs": "x,speed"}
        titles = listed.split(",")
        if set(titles) <= set(header):
            fields[listed] = np.array([header.index(name) for name in titles])
            for name in set(titles) - names.in_columns:
                singles.pop(name, None)
    fields |= {name: np.array(index) for name, index in singles.items()}
    return dict(sorted(fields.items(), key=lambda field: field[1].min()))


def _unique(header: Sequence[str], sheet: Sheet) -> dict[str, int]:
    """The index of each name that comes only once."""
    counts = Counter(header)
    for name in (name for name, count in counts.items() if count > 1):
        if sheet.names.part_of(name):
            raise FormatError(f"{counts[name]} columns are named {name!r}; rename or delete some")
        if sheet.names.is_kept(name):
            message = f"skipped {name!r}, which is the name of {counts[name]} columns"
            sheet.diagnostics.report("skipped", message)
    return {name: index for index, name in enumerate(header) if counts[name] == 1}


def _grid(stem: str, members: _Members, titles: list[str], names: Names) -> np.ndarray | None:
    """The columns' indices as an array, or None to leave them apart. A part's must fill one."""
    numbers = sorted(numbers for numbers, _ in members)
    is_part = names.is_whole_part(stem)
    if not is_part and (len(members) == 1 or any(numbers[0])):
        return None
    if sorted(map(str.lower, titles)) == ["obs1", "obs2"] and not names.asked & {*titles, stem}:
        one, other = titles
        raise FormatError(
            f"{one!r} and {other!r} could be one vector, or an observation and the next; pass "
            f'columns={{"obs": "{stem}"}} or columns={{"obs": "{one}", "next_obs": "{other}"}}'
        )
    first = 1 if set(numbers[0]) == {1} else 0
    shape = tuple(max(axis) + 1 - first for axis in zip(*numbers, strict=False))
    distinct = {at for at in numbers if len(at) == len(shape) and min(at) >= first}
    if len(distinct) == len(members) == math.prod(shape):
        return np.array([index for _, index in sorted(members)]).reshape(shape)
    if not is_part or names.asked.intersection(titles):
        return None
    raise FormatError(
        f"the columns of {stem!r} are not numbered in full: {_numbering_error(numbers, first)}; "
        "restore or renumber them"
    )


def _numbering_error(numbers: list[tuple[int, ...]], first: int) -> str:
    for expected, at in enumerate(numbers, first):
        if len(at) == 1 and at[0] != expected:
            return f"{expected} is missing" if at[0] > expected else f"{at[0]} comes twice"
    return "they do not fill an array"


def arrays_of(sheet: Sheet) -> Fields:
    """A sheet's columns, nested and named as a flat file's arrays are."""
    paths = _nested_paths(sheet)
    renamed = _usual_names(set(paths.values()), sheet.names.asked)
    superseded = set(map(role_named, renamed.values()))
    root: Fields = {}
    for key, path in paths.items():
        column = sheet.columns[key]
        if path[:2] in renamed or path[:1] in renamed:
            head = path[:2] if path[:2] in renamed else path[:1]
            path = (renamed[head], *path[len(head) :])
        elif role_named(path[0]) in superseded and path[0] not in sheet.names.asked:
            continue  # TorchRL's `done` says nothing of the step; its `next.done` does
        if column.fault is not None:
            kind = Malformed if column.is_malformed else _Faulty
            _put(root, path, kind(column.fault, sheet.text_of(column, column.fault)))
        elif column.cell_shape is not None or sheet.names.part_of(key[0]):
            _put(root, path, column)
    return root


def _nested_paths(sheet: Sheet) -> dict[Key, Key]:
    """Each column's path. A dotted name stays whole if a column has the name of its group."""
    columns = sheet.columns
    paths = {key: (*split_groups(key[0]), *key[1:]) for key in columns}
    groups = {path[:length] for path in paths.values() for length in range(1, len(path))}
    # A null that stands for a whole object is a blank in each of its members.
    paths = {k: p for k, p in paths.items() if p not in groups or not _is_empty(columns[k])}
    ends = set(paths.values())
    for key, path in paths.items():
        if len(path) > MOST_NESTING:
            raise FormatError(f"{path[0]!r} is nested more than {MOST_NESTING} deep; flatten it")
        if any(path[:length] in ends for length in range(1, len(path))):
            if role_named(path[0]) and (len(key) > 1 or path[-1].isdecimal()):
                raise FormatError(
                    f"{path[0]!r} is both a value and a group with {'.'.join(path)!r}; "
                    "rename or delete one of them"
                )
            paths[key] = (".".join(key),)
    return paths


def _is_empty(column: SheetColumn) -> bool:
    return column.cell_shape is None and column.fault is None


def _usual_names(paths: set[Key], asked: set[str]) -> dict[Key, str]:
    """New names for groups and columns that stand for a part which is otherwise missing."""
    taken = {role_named(path[0]) for path in paths}
    spoken_for = {split_groups(name)[0] for name in asked}
    renamed: dict[Key, str] = {}
    for path in sorted(path for path in paths if path[0] not in spoken_for):
        after = path[0].lower() == "next" and len(path) > 1
        if after and role_named(path[1]) in ("reward", *FLAGS):
            renamed[path[:2]] = path[1]
            continue
        head = path[:2] if after else path[:1]
        name = usual_spelling("_".join(head))
        if role_named(name) not in taken | {None}:
            renamed[head] = name
            taken.add(role_named(name))
    return renamed


def _put(root: Fields, path: Key, member: SheetColumn | Unreadable) -> None:
    for group in path[:-1]:
        root = root.setdefault(group, {})
    if path[-1] in root:
        raise FormatError(f"two columns stand for {'.'.join(path)!r}; rename or delete one")
    root[path[-1]] = member
