"""The public face of the store."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, cast

import numpy as np

from replaybank._arguments import instance_of, truth_value, whole_number
from replaybank._batch import Batch
from replaybank._casting import Ids, as_ids, as_numbers
from replaybank._errors import InputError, InputTypeError
from replaybank._native import add_shortcut, add_vector_shortcut, adopt, ahead
from replaybank._store import writing
from replaybank._store.annotations import annotate
from replaybank._store.backing import prepared_folder
from replaybank._store.cameras import Lazy
from replaybank._store.episodes import (
    Episodes,
    accepted_by,
    add_episode,
    choose_episodes,
    copy_episodes,
)
from replaybank._store.labels import label
from replaybank._store.rate_limit import RateLimit
from replaybank._store.reading import field_names
from replaybank._store.schema import Schema, Steps
from replaybank._store.shared_store import SharedStore
from replaybank._store.spaces import schema_of
from replaybank._store.stats import Stats, stats_of
from replaybank._store.storage import FrameStack, Storage, checked_frame_stack, in_units
from replaybank._store.store import Store
from replaybank._store.streams import Stream, as_stream


class Buffer:
    """Holds the newest `capacity` steps, each knowing its episode. It is thread-safe.

    It has no `sample`: draw batches with `Sampler(buffer).sample(batch_size)`.

    Observations, actions and extra fields are arrays, scalars, or nested dicts and tuples of
    them. Their shapes and dtypes come from `like` (a Gymnasium environment, a pair of spaces or
    a Buffer), and otherwise from the first step, which also fixes the extra fields.

    Args:
        frame_stack: observations are stacks of this many frames, and each frame is stored once. It
            can be `(count, axis)`, or a dict of either by observation key.
        compress: store large observations, and large integer fields, losslessly compressed.
        directory: keep the steps in mapped files there. They are scratch space, removed with the
            buffer; `save` makes a checkpoint.
        shared: passing the buffer to another process attaches to the same steps. Stream names are
            private to each process. It needs Linux.
        rate_limit: makes writers or samplers wait, to hold the samples drawn for each step added.

    Examples:
        >>> buffer = Buffer(1000)
        >>> buffer.add([0.0], 1, 0.5, [1.0], False, False)
        0
        >>> buffer.read().next_obs
        array([[1.]])
    """

    def __init__(
        self,
        capacity: int,
        *,
        like: Any = None,
        frame_stack: FrameStack = None,
        compress: bool = False,
        directory: str | os.PathLike[str] | None = None,
        shared: bool = False,
        rate_limit: RateLimit | None = None,
    ) -> None:
        cameras, like = like if isinstance(like, Lazy) else (None, like)
        capacity, schema = whole_number("capacity", capacity), schema_like(like)
        frame_stack, compress = checked_frame_stack(frame_stack), truth_value("compress", compress)
        if rate_limit is not None:
            instance_of("rate_limit", rate_limit, RateLimit)
        kind = SharedStore if truth_value("shared", shared) else Store
        folder = None if directory is None else prepared_folder(directory)
        store = kind(
            capacity, schema, Storage(frame_stack, compress, folder, shared, cameras), rate_limit
        )
        if schema is not None:
            store.define(Schema(schema.obs, schema.action))
        self._store, self._ring, self._timeline = store, store.ring, store.timeline()

    @add_shortcut("_ring")
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: Stream = 0,
        **extras: Any,
    ) -> int:
        """Add one step to `stream`, and return its id.

        Either flag ends the episode, and `terminated` wins if both are set. If `obs` is not the
        stream's previous `next_obs`, the previous step becomes truncated and a new episode starts.
        On an episode's last step, `next_obs=None` says that the final observation is unknown.
        """
        steps = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        return writing.add(self._store, steps, stream)

    @add_vector_shortcut("_ring")
    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Iterable[Stream] | None = None,
        where: Any = None,
        next_known: Any = None,
        **extras: Any,
    ) -> Ids:
        """Add one step for each stream along axis 0, and return the ids of those added.

        `streams` names the rows, 0, 1, 2... by default. Rows outside the mask `where` are ignored.
        Rows outside the mask `next_known` must end their episodes, and their `next_obs` is ignored.
        """
        steps = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        return writing.add_vector(self._store, steps, streams, where, next_known)

    def extend_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Iterable[Stream] | None = None,
        where: Any = None,
        next_known: Any = None,
        **extras: Any,
    ) -> Ids:
        """Add a `(time, stream, ...)` rollout, as `add_vector` would at each time, in one write.

        The masks and the ids that it returns are `(time, stream)`, with -1 outside `where`. With
        `next_obs=None`, each stream is as in `extend`.
        """
        steps = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        return writing.add_vector(self._store, steps, streams, where, next_known, rollout=True)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: Stream = 0,
        **extras: Any,
    ) -> Ids:
        """Add consecutive steps of one stream, which may span episodes, and return their ids.

        With `next_obs=None` each step leads to the following row, every episode's final
        observation is unknown, and the last row must end an episode.
        """
        steps = Steps(obs, action, reward, next_obs, terminated, truncated, extras)
        return writing.extend(self._store, steps, stream)

    def add_episode(self, episode: Mapping[str, Any], /, **extras: Any) -> Ids:
        """Add an episode from another buffer, as `episode_of` gives it, and return its ids.

        It takes the fields that this buffer has, and `extras` fills in those that the episode
        lacks, with one value or a value a step. An open episode arrives truncated. The streams
        are left as they were, and a rate limit neither delays the steps nor counts them.
        """
        return add_episode(self._store, episode, extras)

    def cut(self, stream: Stream | None = None) -> None:
        """End the open episode of `stream`, or of every stream, as truncated.

        In a shared buffer these are this process's streams, and those of any that has exited.
        """
        self._store.cut(None if stream is None else as_stream(stream))

    def clear(self) -> None:
        """Drop all steps, annotations and labels. The other fields stay, and ids are not reused."""
        self._store.clear()

    def shutdown(self) -> None:
        """Make waiting and later writes and `sample` calls raise ShutdownError, in every process.

        The steps can still be read and saved.
        """
        self._ring.shut_down()

    def __len__(self) -> int:
        return self._ring.size

    @property
    def capacity(self) -> int:
        """The most steps that it holds."""
        return self._store.capacity

    @property
    def ids(self) -> Ids:
        """The ids of the steps held, oldest first."""
        return cast(Ids, self._store.read(None, (), for_caller=True)["id"])

    @property
    def nbytes(self) -> int:
        """The memory in use, or with `directory` the disk space. It grows as the buffer fills."""
        return self._store.nbytes

    @property
    def info(self) -> dict[str, Any]:
        """JSON values about the data, such as `fps`. `load` fills it, and checkpoints keep it.

        With a shared buffer, each process has a copy of its own, as it was when it attached.
        """
        return self._store.info

    @info.setter
    def info(self, info: Mapping[str, Any]) -> None:
        instance_of("info", info, Mapping, wanted="dict")
        self._store.info = dict(info)

    @property
    def open_streams(self) -> tuple[Stream, ...]:
        """The streams with an open episode, oldest first. If shared, only this process's."""
        return tuple(self._store.open_streams())

    @property
    def episodes(self) -> Episodes:
        """The finished episodes that are held whole, each a Batch along time.

        They are in the order of their first steps, so with several streams the last is not always
        the one that ended last. `episode_of` finds a given step's. `episodes.table()` is a Batch
        with a row for each: `first_id`, `length`, `reward_sum`, `terminated`, and the labels that
        all of them have.
        """
        return Episodes(self._store)

    def episode_of(self, id: Any) -> Batch:
        """What is held of this step's episode, open or finished, as a Batch along time."""
        ids, store = as_ids(id, "id"), self._store
        if ids.shape != (1,):
            raise InputError(f"episode_of takes one id, not an array of shape {ids.shape}")
        with store.lock:
            store.require_held(ids)
            steps = store.read(store.episode_ids(store.episode_extents(ids)[0]), references=True)
        return adopt(store.decoded(steps))

    def ahead(self, ids: Any, k: Any) -> Ids:
        """The id `k` steps later in the same episode as each id, or that episode's newest.

        `k` is a count or an array of them, broadcast against `ids`. Padding (-1) stays padding, and
        an evicted id raises. The cost does not grow with `k`.

        Examples:
            >>> buffer = Buffer(10)
            >>> _ = buffer.extend([0, 1, 2], [7] * 3, [0.0] * 3, [1, 2, 3], [0, 0, 1], [0, 0, 0])
            >>> buffer.ahead([0, 0], [1, 100])
            array([1, 2])
        """
        starts, gaps = as_ids(ids), as_numbers("k", k)
        if gaps.size and gaps.dtype.kind not in "iu":
            raise InputTypeError(f"k must be integers, not {gaps.dtype}")
        if (gaps < 0).any():
            raise InputError(f"k must be at least 0, not {gaps.min()}")
        try:
            shape = np.broadcast_shapes(np.shape(ids), gaps.shape)
        except ValueError:
            raise InputError(f"k has shape {gaps.shape}, but ids {starts.shape}") from None
        starts, gaps = (np.full(shape or 1, v, np.int64) for v in (starts, as_ids(gaps, "k")))
        return ahead(self._timeline, starts, gaps).reshape(shape)[()]

    def read(self, ids: Any = None, fields: Iterable[str] | None = None) -> Batch:
        """These steps as stored, or all of them.

        `fields` picks fields, dotted when nested, with "*" for the usual ones. It can also ask for
        labels, `episode`, `t` and `stream`.
        """
        names = field_names(fields)
        wanted = None if ids is None else as_ids(ids).copy()
        return adopt(self._store.read(wanted, names, for_caller=True))

    def subset(
        self,
        *,
        count: int | None = None,
        indices: Any = None,
        where: Any = None,
        seed: int | None = None,
        capacity: int | None = None,
    ) -> "Buffer":
        """A new buffer of whole episodes, with their annotations and labels, stored as these are.

        `indices` picks from `episodes`, `where` (a function of an episode, or a mask over
        `episodes`) filters those, and `count` of the rest are drawn at random. Without a
        `capacity` the new buffer refuses additions; with one, a lazy buffer's frames are decoded.
        """
        store = self._store
        if callable(where):
            where = accepted_by(where, store, indices)
        with store.lock:
            starts = choose_episodes(store, count, indices, where, seed)
            lengths = store.episode_extents(starts)[1]
            steps = int(lengths.sum())
            size = steps if capacity is None else whole_number("capacity", capacity, steps)
            like = Lazy(store.cameras, self) if store.cameras and capacity is None else self
            subset = Buffer(size, like=like, **store.storage.options)
            copy_episodes(store, starts, lengths, subset._store)
        subset._store.sealed = capacity is None
        return subset

    def annotate(self, name: str, values: Any, *, ids: Any = None) -> None:
        """Set a derived field, which batches then carry like any other; None removes it.

        `values` is an array aligned with `ids`, or a function that is run once over large Batch
        chunks. Each call replaces the whole field; `update` changes part of it. Other steps lack
        the field, and reading it for them raises. Without `ids` an array is for all the steps, and
        is refused if any has been evicted since they were listed.
        """
        annotate(self._store, name, values, ids)

    def label(self, ids: Any, **labels: Any) -> int:
        """Give values to the episodes of these steps; return how many ids were still held.

        A label is a number, a flag, an array or a string, and its first value fixes which. Pass
        one id and its values, or many ids and a value for each; a scalar or string serves all.
        Padding (-1) and evicted ids are skipped. A label lasts as long as its episode's last step,
        comes in batches only if `fields=` names it, and is removed by `annotate(name, None)`.

        Examples:
            >>> buffer = Buffer(10)
            >>> step = buffer.add([0.0], 1, 0.5, [1.0], True, False)
            >>> buffer.label(step, task="stack the cups")
            1
            >>> buffer.episodes.table().task.tolist()
            ['stack the cups']
        """
        return label(self._store, ids, labels)

    def update(self, ids: Any, **fields: Any) -> int:
        """Write back rewards, extra fields or annotations; return how many ids were still held.

        `ids` may have any shape, as `step_id` has. Padding (-1) and evicted ids are skipped, and of
        repeated ids the last wins.
        """
        return self._store.prepare_update(ids, fields)()

    def stats(
        self,
        field: str = "obs",
        *,
        quantiles: Iterable[float] = (),
        per_channel: bool | str = False,
        ids: Any = None,
    ) -> Stats:
        """The statistics of a field, dotted when nested, over these steps or all that are held.

        Args:
            quantiles: those to find, exactly, such as `(0.01, 0.99)`.
            per_channel: pool each image's pixels, for statistics of shape `(C,)` or `(C, 1, 1)`.
                Where the shape does not show the channels, say "first", "last" or "single".
        """
        return stats_of(self._store, field, quantiles, per_channel, ids)

    def __repr__(self) -> str:
        if cameras := self._store.cameras:
            frames = f"{in_units(cameras.cache_bytes)} of frames left in their files"
            return f"<Buffer of {len(self):,} steps, with {frames}>"
        return f"<Buffer of {len(self):,} steps, capacity {self.capacity:,}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        from replaybank._checkpoint.pickling import reduce_buffer

        return reduce_buffer(self) if type(self) is Buffer else super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "Buffer":
        """Even of a shared buffer, a copy has steps of its own."""
        from replaybank._checkpoint.pickling import copy_buffer

        return copy_buffer(self)


def store_of(buffer: Buffer) -> Store:
    """The store behind a buffer. This is the other packages' one way in."""
    return buffer._store


def buffer_over(store: Store) -> Buffer:
    """A buffer with this store behind it."""
    buffer = Buffer.__new__(Buffer)
    buffer._store, buffer._ring, buffer._timeline = store, store.ring, store.timeline()
    return buffer


def schema_like(like: Any) -> Schema | None:
    """The shapes and dtypes that a caller's `like=` stands for. The package can pass a Schema."""
    if like is None or isinstance(like, Schema):
        return like
    if not isinstance(like, Buffer):
        return schema_of(like)
    if like._store.schema is None:
        raise InputError("like is a buffer with no shapes yet; add a step to it first")
    return like._store.schema
