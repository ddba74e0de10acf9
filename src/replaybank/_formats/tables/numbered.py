"""Gathers columns like obs_0, obs_1... into vectors, and obs_0_0, obs_0_1... into matrices."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from replaybank._errors import FormatError
from replaybank._formats.findings import report
from replaybank._formats.tables.names import Names, split_number

Members = list[tuple[tuple[int, ...], int]]  # each column's numbers, and its place in the header


def gather_numbered(header: Sequence[str], names: Names) -> dict[str, np.ndarray]:
    """For each field the places of its columns, in the field's shape: () for a lone column."""
    singles = _unique(header, names)
    lowered = {name.lower() for name in singles}
    groups: dict[str, Members] = defaultdict(list)
    stems: dict[str, str] = {}
    for name, place in singles.items():
        stem, numbers = split_number(name)
        if numbers:
            groups[stems.setdefault(stem.lower(), stem)].append((numbers, place))
    fields: dict[str, np.ndarray] = {}
    for stem, members in groups.items():
        own = [header[place] for _, place in members]
        if stem.lower() in lowered or stem == "_index" or names.asked.issuperset(own):
            continue
        if (grid := _grid(stem, members, own, names)) is not None:
            fields[stem] = grid
            for name in set(own) - names.asked:
                del singles[name]
    for listed in sorted(names.in_columns - singles.keys()):  # as in columns={"obs": "x,speed"}
        if set(own := listed.split(",")) <= set(header):
            fields[listed] = np.array([header.index(name) for name in own])
            singles = {n: at for n, at in singles.items() if n not in own or n in names.in_columns}
    fields |= {name: np.array(place) for name, place in singles.items()}
    return dict(sorted(fields.items(), key=lambda field: field[1].min()))


def _unique(header: Sequence[str], names: Names) -> dict[str, int]:
    counts = Counter(header)
    for name in (name for name, count in counts.items() if count > 1):
        if names.part_of(name):
            raise FormatError(f"{counts[name]} columns are named {name!r}; rename or delete some")
        if names.is_kept(name):
            report("skipped", f"skipped {name!r}, which is the name of {counts[name]} columns")
    return {name: place for place, name in enumerate(header) if counts[name] == 1}


def _grid(stem: str, members: Members, own: list[str], names: Names) -> np.ndarray | None:
    """None if they are better left apart. Those of a part such as obs must make a whole array."""
    numbers = sorted(numbers for numbers, _ in members)
    is_part = names.is_whole_part(stem)
    if not is_part and (len(members) == 1 or any(numbers[0])):
        return None
    if sorted(name.lower() for name in own) == ["obs1", "obs2"] and not names.asked & {*own, stem}:
        raise FormatError(
            f"{own[0]!r} and {own[1]!r} could be one vector, or an observation and the next; pass "
            f'columns={{"obs": "{stem}"}} or columns={{"obs": "{own[0]}", "next_obs": "{own[1]}"}}'
        )
    first = 1 if set(numbers[0]) == {1} else 0
    shape = tuple(max(axis) + 1 - first for axis in zip(*numbers, strict=False))
    distinct = {own for own in numbers if len(own) == len(shape) and min(own) >= first}
    if len(distinct) == len(members) == math.prod(shape):
        return np.array([place for _, place in sorted(members)]).reshape(shape)
    if not is_part or names.asked.intersection(own):
        return None
    raise FormatError(
        f"the columns of {stem!r} are not numbered in full: {_flaw(numbers, first)}; "
        "restore or renumber them"
    )


def _flaw(numbers: list[tuple[int, ...]], first: int) -> str:
    for expected, own in enumerate(numbers, first):
        if len(own) == 1 and own[0] != expected:
            return f"{expected} is missing" if own[0] > expected else f"{own[0]} comes twice"
    return "they do not fill an array"
