"""A shard's own checkpoint, from which it comes back, and its count of the steps it has taken."""

import contextlib
import os
import struct
from pathlib import Path

from replaybank._checkpoint.folder import is_checkpoint
from replaybank._errors import FileAccessError, InputError

_TALLY = struct.Struct("<16sq")  # the run that owns the checkpoint, and the steps taken in it


def place_in(folder: Path, shard: int, shards: int) -> Path:
    """Where this shard's checkpoint goes. A folder holds those of one number of shards."""
    for other in folder.glob("shard-*-of-*"):
        if is_checkpoint(other) and not other.name.endswith((f"-of-{shards}", ".unreadable")):
            raise InputError(f"{folder} holds {other.name}, but this replay has {shards} shards")
    return folder / f"shard-{shard}-of-{shards}"


class Keeper:
    """The count is written with every parcel but not synced, so a machine's loss can shorten it."""

    def __init__(self, place: Path, run: bytes) -> None:
        self.place, self._run = place, run
        self._tally = place.with_name(f"{place.name}.count")
        self._descriptor: int | None = None

    def steps_taken(self) -> int | None:
        """By this shard's earlier lives; None if the place is not this run's."""
        try:
            run, taken = _TALLY.unpack(self._tally.read_bytes())
        except (OSError, struct.error):
            return None
        return int(taken) if run == self._run else None

    def claim(self, taken: int) -> None:
        try:
            self.place.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._tally, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            os.pwrite(self._descriptor, _TALLY.pack(self._run, taken), 0)
            os.fsync(self._descriptor)
        except OSError as error:
            raise FileAccessError(
                f"cannot keep checkpoints in {self.place.parent}: {error}"
            ) from error

    def note(self, taken: int) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # the next save reports a failing disk
                os.pwrite(self._descriptor, _TALLY.pack(self._run, taken), 0)

    def set_aside(self) -> Path:
        """Keeps a checkpoint that cannot be read from being saved over."""
        name = f"{self.place.name}.{os.urandom(4).hex()}.unreadable"
        return self.place.rename(self.place.with_name(name))
