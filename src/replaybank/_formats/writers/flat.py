"""The formats with a row for each step: D4RL's HDF5, .npz with the same names, and Parquet.

Each writer takes the note as JSON text, which is empty if there is none.
"""

import itertools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from replaybank._formats.containers.files import NOTE
from replaybank._formats.containers.npz import as_comment
from replaybank._formats.tables import names
from replaybank._formats.writers.hdf5 import create_datasets, most_bytes, new_hdf5, put_rows
from replaybank._formats.writers.layout import (
    NEXT_KNOWN,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Layout,
    Rules,
    as_plain_numbers,
    members,
    slashed_leaves,
)
from replaybank._formats.writers.steps import EPISODE, ExportedSteps
from replaybank._nested import Fields, Nested
from replaybank._optional import require
from replaybank._store.schema import Spec


def write_d4rl(path: Path, steps: ExportedSteps, layout: Layout, note: str) -> None:
    columns, done = _d4rl_columns(layout, steps), 0
    with new_hdf5(path, most_bytes(columns, steps.count) + len(note)) as file:
        if note:
            file.attrs[NOTE] = note
        datasets = create_datasets(file, columns, steps.count)
        for chunk in steps.read(columns):
            put_rows(datasets, done, chunk)
            done += len(chunk["rewards"])


def write_npz(path: Path, steps: ExportedSteps, layout: Layout, note: str) -> None:
    """Writes each array in a pass of its own, since a zip takes one member at a time."""
    with zipfile.ZipFile(path, "x") as archive:
        for name, column in slashed_leaves(_d4rl_columns(layout, steps)):
            header = npy.header_data_from_array_1_0(column.spec.no_rows())
            header["shape"] = (steps.count, *column.spec.shape)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for rows in steps.read(column):
                    member.write(rows.reshape(-1).view(np.uint8).data)
        if note:
            archive.comment = as_comment(note)


NPZ_RULES = Rules(note_fits=lambda note: len(as_comment(note)) < 1 << 16)


def write_parquet(path: Path, steps: ExportedSteps, layout: Layout, note: str) -> None:
    """Writes a table with structs for nesting and fixed-size lists for axes."""
    # next_known also tells the reader that extras such as q0 and q1 are not one vector.
    has_numbered = any(names.split_number(name)[1] for name in layout.extras)
    needs_next_known = has_numbered or not steps.final_known.all()
    columns = {
        "obs": layout.obs,
        "action": layout.action,
        "reward": REWARD,
        "next_obs": layout.next_obs,
        "terminated": TERMINATED,
        "truncated": TRUNCATED,
        **({"next_known": NEXT_KNOWN} if needs_next_known else {}),
        "episode": EPISODE,
        **layout.extras,
    }
    arrow, parquet = require_pyarrow(), require_pyarrow("pyarrow.parquet")
    batches = (
        arrow.RecordBatch.from_struct_array(_as_arrow(arrow, chunk))
        for chunk in steps.read(columns)
    )
    first = next(batches)
    schema = first.schema.with_metadata({NOTE: note}) if note else first.schema
    # Python opens the file, since Arrow takes some paths for addresses.
    with path.open("xb") as file, parquet.ParquetWriter(file, schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _d4rl_columns(layout: Layout, steps: ExportedSteps) -> Fields:
    return {
        "observations": layout.obs,
        "actions": layout.action,
        "rewards": REWARD,
        "next_observations": layout.next_obs,
        "terminals": TERMINATED,
        "timeouts": TRUNCATED,
        **({} if steps.final_known.all() else {"next_known": NEXT_KNOWN}),
        **layout.extras,
    }


def require_pyarrow(module: str = "pyarrow") -> Any:
    return require(module, extra="arrow", purpose="writing Parquet")


def _fit(path: tuple[Any, ...], spec: Spec) -> Spec | None:
    """The Spec in which Arrow can hold a leaf. It cannot read back lists of fixed size 0."""
    return as_plain_numbers(spec) if spec.nbytes else None


def _extra_name(name: str) -> str:
    """A name that the table reader will not nest, respell, or sort the rows by."""
    name = "_".join(names.split_groups(names.tidy(name)))
    usual = names.usual_spelling(name)
    is_respelled = usual != name and names.role_named(usual) is not None
    is_key = names.plain(name) in (*names.COUNTERS, *names.STREAMS, "next", "", "unnamed:_0")
    return f"extra_{name}" if is_respelled or is_key else name


PARQUET_RULES = Rules(_fit, _extra_name)


def _as_arrow(arrow: Any, values: Nested) -> Any:
    group = members(values)
    if group is not None:
        arrays = [_as_arrow(arrow, member) for member in group.values()]
        return arrow.StructArray.from_arrays(arrays, list(group))
    array = arrow.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = arrow.FixedSizeListArray.from_arrays(array, size)
    return array
