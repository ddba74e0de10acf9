"""D4RL's HDF5: a dataset for each field, with a row for each step."""

from pathlib import Path

from replaybank._formats.writers.hdf5 import create_datasets, most_bytes, new_hdf5, put_rows
from replaybank._formats.writers.layout import Layout, d4rl_columns
from replaybank._formats.writers.steps import Steps


def write_d4rl(path: Path, steps: Steps, layout: Layout) -> None:
    columns, done = d4rl_columns(layout, steps), 0
    with new_hdf5(path, most_bytes(columns, steps.count)) as file:
        datasets = create_datasets(file, columns, steps.count)
        for chunk in steps.read(columns):
            put_rows(datasets, done, chunk)
            done += len(chunk["rewards"])
