"""How long a D4RL-style file takes to load, beside h5py's plain read of all its arrays."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import h5py

import replaybank as rb
from benchmarks import report
from benchmarks.steps import HELD, Steps, make_steps
from benchmarks.timing import median_seconds

_NAMES = Steps("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_MOST_TIMES_H5PY, _MOST_GROWTH = 3, 15


def _write(path: Path, count: int, compression: str | None) -> None:
    with h5py.File(path, "w") as file:
        for name, rows in zip(_NAMES, make_steps(count, 1).flat(), strict=True):
            file.create_dataset(name, data=rows, compression=compression)


def _readers(path: Path) -> dict[str, Callable[[], object]]:
    def plain() -> object:
        with h5py.File(path) as file:
            return [dataset[:] for dataset in file.values()]

    return {"replaybank": lambda: rb.load(path, progress=False), "h5py": plain}


def loading() -> bool:
    report.heading("Loading a D4RL-style file, milliseconds")
    cases = [(HELD, None), (10 * HELD, None), (HELD, "gzip")]
    ours, ratios = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for count, compression in cases:
            _write(path := Path(folder, "steps.hdf5"), count, compression)
            times = {name: 1e3 * own for name, own in median_seconds(_readers(path)).items()}
            ours[count, compression] = times["replaybank"]
            ratios += [times["replaybank"] / times["h5py"]] * (count == HELD)
            report.timings(f"{count:,} steps, {compression or 'uncompressed'}", times)
            print(f"      {times['replaybank'] / times['h5py']:.1f} times h5py's")
    make_steps.cache_clear()
    growth = ours[10 * HELD, None] / ours[HELD, None]
    print(f"  ten times the steps took {growth:.1f} times as long")
    return max(ratios) <= _MOST_TIMES_H5PY and growth <= _MOST_GROWTH


WORKLOADS = {"load": loading}
