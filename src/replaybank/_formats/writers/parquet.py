"""A Parquet table with a row for each step: structs for nesting, fixed-size lists for axes."""

import itertools
from pathlib import Path
from typing import Any

from replaybank._formats.tables import names
from replaybank._formats.writers import layout as layouts
from replaybank._formats.writers.layout import Layout, Rules, as_plain_numbers, members
from replaybank._formats.writers.steps import Steps
from replaybank._nested import Nested
from replaybank._optional import require
from replaybank._store.schema import Spec


def write_parquet(path: Path, steps: Steps, layout: Layout) -> None:
    # That column also tells the reader that extras such as q0 and q1 are not one vector.
    has_numbered = any(names.split_number(name)[1] for name in layout.extras)
    needs_next_known = has_numbered or not steps.final_known.all()
    columns = {
        "obs": layout.obs,
        "action": layout.action,
        "reward": layouts.REWARD,
        "next_obs": layout.next_obs,
        "terminated": layouts.TERMINATED,
        "truncated": layouts.TRUNCATED,
        **({"next_known": layouts.NEXT_KNOWN} if needs_next_known else {}),
        "episode": layouts.EPISODE,
        **layout.extras,
    }
    arrow, parquet = require_pyarrow(), require_pyarrow("pyarrow.parquet")
    batches = (
        arrow.RecordBatch.from_struct_array(_as_arrow(arrow, chunk))
        for chunk in steps.read(columns)
    )
    first = next(batches)
    # Python opens the file, since Arrow takes some paths for addresses.
    with path.open("xb") as file, parquet.ParquetWriter(file, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def require_pyarrow(module: str = "pyarrow") -> Any:
    return require(module, extra="arrow", purpose="writing Parquet")


def _fit(path: tuple[Any, ...], spec: Spec) -> Spec | None:
    """Arrow cannot read back lists of fixed size 0."""
    return as_plain_numbers(spec) if spec.nbytes else None


def _extra_name(name: str) -> str:
    """A table's reader nests at dots, knows other spellings, and sorts rows by their counters."""
    name = "_".join(names.split_groups(names.tidy(name)))
    usual = names.usual_spelling(name)
    is_respelled = usual != name and names.role_named(usual) is not None
    is_clue = names.plain(name) in (*names.COUNTERS, *names.STREAMS, "next", "", "unnamed:_0")
    return f"extra_{name}" if is_respelled or is_clue else name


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
