"""Tells a dataset's format by its content, and opens it with the right reader."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from replaybank._errors import FileAccessError, FormatError, MissingFileError, ReplayError
from replaybank._formats.arrays import arrays_of_dict
from replaybank._formats.containers.hdf5 import open_hdf5, whole
from replaybank._formats.containers.npz import open_npy, open_npz
from replaybank._formats.containers.signatures import kind_of_file
from replaybank._formats.dataset import Dataset, ReadOptions
from replaybank._formats.flat import read_flat
from replaybank._formats.layouts import imitation

FORMATS = ("flat", "d4rl", "npz", "imitation", "table", "csv", "jsonl", "parquet")


@contextmanager
def open_dataset(source: Path | Mapping[str, Any], options: ReadOptions) -> Iterator[Dataset]:
    """Errors from reading its runs inside the `with` name the source too."""
    name = "the dict of arrays" if isinstance(source, Mapping) else os.fspath(source)
    try:
        with ExitStack() as stack:
            yield _open(stack, source, options)
    except FormatError as error:
        raise FormatError(f"cannot load {name}: {error}") from error.__cause__
    except ReplayError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or name} does not exist") from error
    except OSError as error:
        raise FileAccessError(f"{name} cannot be read: {error.strerror}") from error


def _open(stack: ExitStack, source: Any, options: ReadOptions) -> Dataset:

    if isinstance(source, Mapping):
        arrays = arrays_of_dict(source)
    else:
        kind = "other" if source.is_dir() else kind_of_file(source)
        if kind == "other":
            from replaybank._formats.tables.table import open_table

            return stack.enter_context(open_table(source, options))
        arrays = whole(
            stack.enter_context({"hdf5": open_hdf5, "npz": open_npz, "npy": open_npy}[kind](source))
        )
    return (imitation.read_imitation if imitation.is_imitation(arrays) else read_flat)(
        arrays, options
    )
