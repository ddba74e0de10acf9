"""The place that an export goes to. It changes all at once, or not at all."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from replaybank._errors import FileAccessError, ReplayError
from replaybank._system import sync


class FolderFormat(NamedTuple):
    """How to tell a folder that holds a dataset and nothing else, and so may be replaced."""

    name: str
    members: str  # a pattern that every path in it matches
    signs: tuple[str, ...]  # globs, of which it has one unless it is empty


MINARI = FolderFormat(
    "Minari",
    r"data(/(metadata\.json|(main_data|additional_data_\d+)\.hdf5"
    r"|\d+(/(metadata\.json|part-\d+\.(arrow|parquet)))?))?",
    ("data/main_data.hdf5", "data/*/part-*"),
)
LEROBOT = FolderFormat(
    "LeRobot",
    r"(data|meta/episodes|videos/[^/]+)(/chunk-\d+(/file-\d+\.(parquet|mp4))?)?|videos|images"
    r"|meta(/(info\.json|stats\.json|tasks\.parquet))?"
    r"|replaybank(/(note\.json|final_observations\.parquet))?",
    ("meta/info.json",),
)


class ExistingFileError(FileAccessError, FileExistsError):
    """Something is at the path, and may not be replaced."""


@dataclass(frozen=True)
class Target:
    path: Path
    folder: FolderFormat | None  # None for a file
    overwrite: bool

    @property
    def real_path(self) -> Path:
        """The path with links followed, so that a link stays and its target is replaced."""
        return Path(os.path.realpath(self.path))

    def require_free(self) -> None:
        if not os.path.lexists(self.path) and not os.path.lexists(self.real_path):
            return
        with self._explained():
            obstacle = self._obstacle()
        if obstacle is not None:
            raise ExistingFileError(
                f"{self.path} {obstacle}, so is never replaced; name a new path"
            )
        if not self.overwrite:
            raise ExistingFileError(
                f"{self.path} exists; to replace it, pass overwrite=True (--force)"
            )

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A hidden folder beside the target. It goes afterwards, as do parents left empty."""
        parent = self.real_path.parent
        with self._explained(), contextlib.ExitStack() as stack:
            for folder in reversed((parent, *parent.parents)):
                if not folder.exists():
                    stack.callback(_remove_if_empty, folder)
                    folder.mkdir(exist_ok=True)
            scratch = Path(tempfile.mkdtemp(".unfinished", ".replaybank-", parent))
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            yield scratch

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A free path to write at, which takes the target's place if the block succeeds."""
        with self.scratch() as scratch:
            new = scratch / "new"
            yield new
            for path in (*new.rglob("*"), new):
                sync(path)
            self.require_free()  # something may have appeared meanwhile
            self._publish(new, scratch / "old")
            with contextlib.suppress(OSError):  # it may not be ours to read
                sync(scratch.parent)

    def _obstacle(self) -> str | None:
        place = self.real_path
        if not place.is_dir():
            return "is not a regular file" if place.exists() and not place.is_file() else None
        if self.folder is None:
            return "is a folder"
        is_empty = True
        for member in place.rglob("*"):
            name = member.relative_to(place).as_posix()
            if member.name != ".DS_Store":
                is_empty = False
                if not re.fullmatch(self.folder.members, name):
                    return f"holds {name!r}, which is not part of a {self.folder.name} dataset"
        if not is_empty and not any(any(place.glob(sign)) for sign in self.folder.signs):
            return f"is not a {self.folder.name} dataset"
        return None

    def _publish(self, new: Path, aside: Path) -> None:
        place = self.real_path
        if self.folder and self.overwrite and place.exists():
            try:
                os.rename(place, aside)
                os.rename(new, place)
            finally:
                if aside.exists() and new.exists():
                    os.rename(aside, place)
        elif self.folder or self.overwrite:
            os.replace(new, place)
        else:
            try:
                os.link(new, place)  # unlike a rename, it cannot replace anything
            except OSError:
                self.require_free()
                os.replace(new, place)  # the file system has no links

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ReplayError:
            raise
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error).partition("\n")[0]
            failure = FileAccessError(f"cannot write {self.path}: {cause}")
            failure.errno = error.errno
            raise failure from error


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
