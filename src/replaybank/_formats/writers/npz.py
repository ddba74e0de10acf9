"""NumPy's .npz, with D4RL's names. A zip takes one member at a time, so each is a pass."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from replaybank._formats.writers.layout import Layout, d4rl_columns, slashed_leaves
from replaybank._formats.writers.steps import Steps


def write_npz(path: Path, steps: Steps, layout: Layout) -> None:
    with zipfile.ZipFile(path, "x") as archive:
        for name, column in slashed_leaves(d4rl_columns(layout, steps)):
            header = npy.header_data_from_array_1_0(column.spec.no_rows())
            header["shape"] = (steps.count, *column.spec.shape)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for rows in steps.read(column):
                    member.write(rows.reshape(-1).view(np.uint8).data)
