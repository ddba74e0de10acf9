"""The cameras whose frames stay in their files. A survey decodes none of them, a few, or all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from replaybank._errors import ReplayError
from replaybank._formats.episode_ends import ResolvedChunk
from replaybank._frames import Clip
from replaybank._nested import Nested, map_named, named_leaves
from replaybank._store.cameras import Cameras

Pieces: TypeAlias = Iterator[tuple[int, np.ndarray]]  # consecutive frames, after their first row
_BYTES_AT_ONCE = 32 << 20


class Flaw(NamedTuple):
    """The first thing found wrong with a camera's frames in an episode."""

    kind: str
    message: str


class Frames:
    """Keeps the references in the chunks that it is shown, to decode some of them afterwards."""

    def __init__(self, cameras: Cameras) -> None:
        self.cameras = cameras
        self.decoded = dict.fromkeys(cameras, 0)  # how many steps' frames
        self.flaws: dict[str, dict[int, Flaw]] = {name: {} for name in cameras}  # by episode
        self._references: dict[str, list[np.ndarray]] = {name: [] for name in cameras}
        self._finals: dict[str, list[np.ndarray]] = {}  # one an episode, and 0 if it is unknown

    def set_aside(self, chunk: ResolvedChunk) -> ResolvedChunk:
        """The chunk with empty arrays in place of references, which would pass for measurements."""
        for name, values in named_leaves({"obs": chunk.obs, **chunk.extras}):
            if name in self.cameras:
                self._references[name].append(values)
        for name, values in named_leaves(chunk.next_obs, "obs"):
            if name in self.cameras:
                self._finals.setdefault(name, []).append((values * chunk.next_known)[chunk.last])

        def emptied(part: Nested, owner: str) -> Nested:
            nothing = np.empty((len(chunk), 0))
            return map_named(lambda n, leaf: nothing if n in self.cameras else leaf, part, owner)

        obs, next_obs = emptied(chunk.obs, "obs"), emptied(chunk.next_obs, "obs")
        return replace(chunk, obs=obs, next_obs=next_obs, extras=emptied(chunk.extras, ""))

    def check_videos(self, name: str, first_rows: np.ndarray) -> None:
        """Notes the episodes for which a video's index lacks frames. Nothing is decoded."""
        firsts = np.concatenate(self._references[name])[first_rows]
        for episode, reference in enumerate(firsts.tolist()):
            source, _ = self.cameras[name].locate(reference)
            if isinstance(source, Clip) and (fault := source.fault()):
                kind = "short-video" if "frames for the episode" in fault else "damaged-video"
                self.flaws[name][episode] = Flaw(kind, fault)

    def at(self, name: str, rows: np.ndarray, last_rows: np.ndarray) -> Pieces:
        """A camera's frames at these rows, but for damaged ones. `last_rows` end the episodes."""
        references = np.concatenate(self._references[name])
        for row, episode in zip(rows.tolist(), last_rows.searchsorted(rows).tolist(), strict=True):
            if (frames := self._read(name, references[row : row + 1], episode)) is not None:
                self.decoded[name] += 1
                yield row, frames

    def all(self, name: str, last_rows: np.ndarray) -> Pieces:
        """All a camera's frames, but for what follows damage in its episode."""
        references = np.concatenate(self._references[name])
        finals = np.concatenate(self._finals.get(name, [np.zeros_like(last_rows)]))
        at_once, start = max(1, _BYTES_AT_ONCE // self.cameras[name].frame_bytes), 0
        for episode, stop in enumerate((last_rows + 1).tolist()):
            for row in range(start, stop, at_once):
                frames = self._read(name, references[row : min(row + at_once, stop)], episode)
                if frames is None:
                    break
                self.decoded[name] += len(frames)
                yield row, frames
            if finals[episode]:
                self._read(name, finals[episode : episode + 1], episode)
            start = stop

    def _read(self, name: str, references: np.ndarray, episode: int) -> np.ndarray | None:
        try:
            return self.cameras[name].read(references)
        except ReplayError as error:
            self.flaws[name].setdefault(episode, Flaw("damaged-frame", str(error)))
            return None
