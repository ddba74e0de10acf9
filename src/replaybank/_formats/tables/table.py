"""Tables in CSV, JSON Lines or Parquet: one file, or a folder of shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from replaybank._errors import FormatError
from replaybank._formats.columns import find_columns, find_parts
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.flat import count_steps, read_columns
from replaybank._formats.tables.fields import Malformed, arrays_of
from replaybank._formats.tables.shards import read_shards
from replaybank._formats.tables.sheet import open_sheet
from replaybank._formats.tables.steps import arrange_steps
from replaybank._nested import Fields, named_leaves


@contextmanager
def open_table(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    with open_sheet(options) as sheet:
        format = read_shards(path, sheet, options.format)
        if sheet.rows == 0:
            raise FormatError("it is a table with no rows, and may be cut off; fetch it again")
        arrays = arrays_of(sheet)
        _refuse_spoilt_observations(arrays, options)
        columns = find_columns(arrays, options)
        count_steps(columns)  # which checks that rewards and flags are single numbers
        outline = arrange_steps(columns, sheet, options.time_limit)
        yield replace(read_columns(columns, options, outline), format=format)


def _refuse_spoilt_observations(arrays: Fields, options: ReadOptions) -> None:
    """A part of the observation is skipped if it is text, but not over one bad cell."""
    wanted = tuple(f"{name}." for name in options.fields or () if name.startswith("obs."))
    for name, leaf in named_leaves(find_parts(arrays, options.columns).roles.get("obs"), "obs"):
        if isinstance(leaf, Malformed) and name != "obs" and f"{name}.".startswith(wanted or ""):
            raise leaf.refusal(name)
