"""Arranges a sheet's columns as the nested, usually named arrays that a flat file has."""

from replaybank._errors import FormatError
from replaybank._formats.arrays import Unreadable
from replaybank._formats.tables.column import Column
from replaybank._formats.tables.names import FLAGS, Key, role_named, split_groups, usual_spelling
from replaybank._formats.tables.sheet import Sheet
from replaybank._nested import Fields
from replaybank._store.schema import MOST_NESTING


class _Faulty(Unreadable):
    """A column whose reason says how to mend it."""

    def refusal(self, name: str) -> FormatError:
        return FormatError(f"{name!r} {self.reason}")


class Spoilt(_Faulty):
    """A column that begins with numbers, and then goes wrong."""


def arrays_of(sheet: Sheet) -> Fields:
    paths = _nested_paths(sheet)
    renamed = _usual_heads(set(paths.values()), sheet.names.asked)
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
            _put(root, path, (Spoilt if column.is_spoilt else _Faulty)(column.fault))
        elif column.cell_shape is not None or sheet.names.part_of(key[0]):
            _put(root, path, column)
    return root


def _nested_paths(sheet: Sheet) -> dict[Key, Key]:
    """A dotted name stays whole if a column has the name of its group."""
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


def _is_empty(column: Column) -> bool:
    return column.cell_shape is None and column.fault is None


def _usual_heads(paths: set[Key], asked: set[str]) -> dict[Key, str]:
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


def _put(root: Fields, path: Key, member: Column | Unreadable) -> None:
    for group in path[:-1]:
        root = root.setdefault(group, {})
    if path[-1] in root:
        raise FormatError(f"two columns stand for {'.'.join(path)!r}; rename or delete one")
    root[path[-1]] = member
