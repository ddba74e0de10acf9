"""Writes the report whole or not at all, and never over data."""

import os
import secrets
from pathlib import Path

from replaybank._errors import FileAccessError, InputError

_PAGE_STARTS = (b"<!doctype html", b"<html")


def checked_destination(report: Path, dataset: Path) -> Path:
    """Only an earlier page is replaced, so no slip of the arguments can cost a file of data."""
    destination = Path(os.path.realpath(report))
    try:
        if destination.exists() and dataset.exists() and destination.samefile(dataset):
            raise InputError(f"--report {report} is the dataset itself; choose another path")
        if destination.exists() and not _is_page(destination):
            raise InputError(f"--report {report} exists and is not a page; choose another path")
        if not destination.parent.is_dir():
            raise InputError(f"cannot write {report}: its folder does not exist; create it first")
    except OSError as error:
        raise _unwritable(report, error) from error
    return destination


def write_atomically(destination: Path, page: str) -> None:
    draft = destination.with_name(f".replaybank-{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            try:
                file.write(page)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(destination)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(destination, error) from error


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return not start or start.lstrip().lower().startswith(_PAGE_STARTS)


def _unwritable(path: Path, error: OSError) -> FileAccessError:
    return FileAccessError(f"cannot write {path}: {error.strerror}; choose another --report path")
