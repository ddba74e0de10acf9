"""The checkpoint that a shard restarts from."""

import contextlib
import os
import struct
from pathlib import Path

from replaybank._checkpoint.folder import Folder, is_checkpoint
from replaybank._errors import FileAccessError, FormatError, InputError
from replaybank._system import open_unless_link, pwrite

_COUNT = struct.Struct("<16sq")  # the run's id, and the steps that its shard has taken
# In a shard's `info`, so that it is saved in one piece with the steps: by route, the number of its
# next message. A route is left out once its writer has had every answer.
ROUTES = "routes"


class ShardCheckpoint:
    """A shard's part of a folder, and a count of its steps that tells how many a crash lost.

    The count is written with every message but not synced, so a machine's loss can shorten it.
    """

    def __init__(self, folder: Path, shard: int, shards: int, run_id: bytes) -> None:
        for other in folder.glob("shard-*-of-*"):
            if is_checkpoint(other) and not other.name.endswith((f"-of-{shards}", ".unreadable")):
                raise InputError(
                    f"{folder} holds {other.name}, but this replay has {shards} shards"
                )
        self.path, self._run_id = folder / f"shard-{shard}-of-{shards}", run_id
        self._count_path = folder / f"{self.path.name}.count"
        self._count_file: int | None = None

    def read_count(self) -> int | None:
        """The steps taken in all generations, or None unless this run has claimed the path."""
        try:
            run_id, count = _COUNT.unpack(self._count_path.read_bytes())
        except (OSError, struct.error):
            return None
        return int(count) if run_id == self._run_id else None

    def claim(self, count: int) -> None:
        """Mark the path as this run's, with its first count."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._count_file = open_unless_link(self._count_path, os.O_WRONLY | os.O_CREAT)
            pwrite(self._count_file, _COUNT.pack(self._run_id, count), 0)
            os.fsync(self._count_file)
        except OSError as error:
            raise FileAccessError(
                f"cannot keep checkpoints in {self.path.parent}: {error}"
            ) from error

    def write_count(self, count: int) -> None:
        assert self._count_file is not None
        with contextlib.suppress(OSError):  # the next save reports a failing disk
            pwrite(self._count_file, _COUNT.pack(self._run_id, count), 0)

    def next_sequence(self, route: str) -> int:
        """The number of the route's first message that the checkpoint lacks, if it has any."""
        if not is_checkpoint(self.path):
            return 0
        try:
            (entry,) = Folder(self.path).manifest()["buffers"]
        except FormatError:  # the shard will start empty
            return 0
        return int(entry.get("info", {}).get(ROUTES, {}).get(route, 0))

    def set_aside(self) -> Path:
        """Rename an unreadable checkpoint, so that it is not saved over, and return its path."""
        name = f"{self.path.name}.{os.urandom(4).hex()}.unreadable"
        return self.path.rename(self.path.with_name(name))
