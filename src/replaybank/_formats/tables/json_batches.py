"""Rows from a JSON object that holds columns: an episode, a whole table, or RLlib's batch."""

from collections.abc import Iterator
from typing import Any

from replaybank._errors import FormatError
from replaybank._formats.tables.names import FLAGS, Names, tidy
from replaybank._store.schema import MOST_NESTING

Row = dict[str, Any]
_RLLIB_TYPES = ("SampleBatch", "MultiAgentBatch")
_OBSERVATIONS = ("obs", "state")


def is_rllib_batch(members: Row) -> bool:
    return members.get("type") in _RLLIB_TYPES


def holds_columns(members: Row, names: Names, is_only: bool) -> bool:
    """A step has one reward and one of each flag, so a longer list of them is a column."""
    parts = {names.part_of(tidy(name)): _as_list(value) for name, value in members.items()}
    telling = [parts[part] for part in ("reward", *FLAGS, "episode") if part in parts]
    if is_only and not telling:
        telling = [parts.get("action")]
    return is_rllib_batch(members) or any(isinstance(v, list) and len(v) > 1 for v in telling)


def rows_of_batch(members: Row, names: Names, line: int) -> Iterator[Row]:
    if is_rllib_batch(members):
        members = _only_policy(members, line)
    columns = {name: _as_list(value) for name, value in members.items()}
    parts = {name: names.part_of(tidy(name)) for name in columns}
    lengths = {name: _length(value, 1) for name, value in columns.items()}
    steps = next(
        (n for name, n in lengths.items() if parts[name] == "action" and n is not None), None
    )
    if steps is None:
        steps = max(filter(None, lengths.values()), default=1)
    rows = steps + any(
        parts[name] in _OBSERVATIONS and lengths[name] == steps + 1 for name in parts
    )
    for name, length in lengths.items():
        part, value = parts[name], columns[name]
        if length is None and part in FLAGS:  # it tells how the episode ends
            columns[name] = [False] * (steps - 1) + [value]
        elif part is None and length not in (None, steps, rows):
            columns[name] = f"a list of {length:,} values for {steps:,} steps"
        elif part is not None and not _fits(part, value, length, steps, rows):
            raise FormatError(
                f"{name!r} has {length or 0:,} rows in line {line:,}, but there are {steps:,} "
                "actions; give it one for each"
            )
    for row in range(rows):
        yield {name: _at(value, row) for name, value in columns.items()}


def _fits(part: str, value: Any, length: int | None, steps: int, rows: int) -> bool:
    if length is None:  # text is refused later, for what it is
        return isinstance(value, str) or steps == 1 or part not in ("reward", "next_obs", "obs")
    return length in (steps, rows) if part in _OBSERVATIONS else length == steps


def _only_policy(members: Row, line: int) -> Row:
    policies = members.get("policy_batches", {"": members})
    batches = list(policies.values()) if isinstance(policies, dict) else []
    if len(batches) != 1 or not isinstance(batches[0], dict):
        raise FormatError(
            f"line {line:,} holds batches of {len(batches)} policies; write a file for each policy"
        )
    return {name: value for name, value in batches[0].items() if name != "type"}


def _as_list(value: Any) -> Any:
    """pandas writes a column as an object, with the rows' numbers for keys."""
    is_numbered = isinstance(value, dict) and value and all(map(str.isdecimal, value))
    return list(value.values()) if is_numbered else value


def _length(value: Any, depth: int) -> int | None:
    """None for a value that holds for all rows."""
    if isinstance(value, dict):
        if depth > MOST_NESTING:
            raise FormatError(f"it is nested more than {MOST_NESTING} deep; flatten it")
        lengths = [_length(member, depth + 1) for member in value.values()]
        return max((length for length in lengths if length is not None), default=None)
    return len(value) if isinstance(value, list) else None


def _at(value: Any, row: int) -> Any:
    if isinstance(value, dict):
        return {name: _at(member, row) for name, member in value.items()}
    if isinstance(value, list):
        return value[row] if row < len(value) else None
    return value[:256] if isinstance(value, str) else value  # a packed column can be huge
