"""Turns the steps in a writer's small buffer into parcels, keeping each episode on one route."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from replaybank._casting import Ids
from replaybank._errors import InputError, warn
from replaybank._store.buffer import Buffer, store_of
from replaybank._store.streams import Stream
from replaybank.integrations.ray._cluster import is_ready, require_cluster
from replaybank.integrations.ray._parcels import Parcel, Run, read_steps
from replaybank.integrations.ray._routes import Route


@dataclass(frozen=True)
class Post:
    actors: list[Any]
    home: int
    max_pending: int
    timeout: float


class Outbox:
    def __init__(self, stage: Buffer, post: Post) -> None:
        self._stage, self._store, self._post = stage, store_of(stage), post
        self._sent = 0  # the id of the first step not yet sent
        self._news: list[str | InputError] = []
        self._routes = [self._route_home()]  # new episodes take the last
        self._open: dict[int, tuple[Route, Stream]] = {}  # the episodes that shards hold open
        self._probe: Any = None

    @property
    def unsent(self) -> int:
        return self._store.next_id - self._sent

    @property
    def in_vain(self) -> bool:
        return any(route.shut_down for route in self._routes)

    def send(self) -> None:
        require_cluster()
        for route in self._routes:
            route.settle(self._post.max_pending - 1)
        self._return_home()
        ids = np.arange(self._sent, self._store.next_id, dtype=np.int64)
        episodes = self._episodes_among(ids)
        still_open = set(self._store.episode_table(only_open=True).serial.tolist())
        for serial, (stream, _) in episodes.items():
            self._open.setdefault(serial, (self._routes[-1], stream))
        for route in self._routes:
            own = {serial: stream for serial, (way, stream) in self._open.items() if way is route}
            ended = own.keys() - still_open - episodes.keys()
            pieces = [piece for serial, piece in episodes.items() if serial in own]
            if ended or pieces:
                route.post(self._parcel([own[serial] for serial in ended], pieces))
        self._open = {serial: own for serial, own in self._open.items() if serial in still_open}
        self._sent += len(ids)
        self._close_unused_routes()

    def drain(self) -> None:
        self.send()
        for route in self._routes:
            route.settle(0)

    def close(self) -> None:
        for route in self._routes:
            route.close()

    def pass_on_news(self) -> None:
        news, self._news[:] = list(self._news), []
        for message in (item for item in news if isinstance(item, str)):
            warn(message)
        errors = [item for item in news if not isinstance(item, str)]
        for later in errors[1:]:
            errors[0].add_note(str(later))
        if errors:
            raise errors[0]

    def _episodes_among(self, ids: Ids) -> dict[int, tuple[Stream, Ids]]:
        """Each episode's stream and steps, the oldest episode first."""
        if len(ids) == 0:
            return {}
        rows = self._stage.read(ids, ("episode", "stream"))
        order = np.argsort(rows.episode, kind="stable")
        serials, starts = np.unique(rows.episode[order], return_index=True)
        pieces = zip(
            rows.stream[order[starts]].tolist(), np.split(ids[order], starts[1:]), strict=True
        )
        return dict(zip(serials.tolist(), pieces, strict=True))

    def _parcel(self, cuts: list[Stream], pieces: list[tuple[Stream, Ids]]) -> Parcel:
        if not pieces:
            return Parcel(cuts, [])
        runs, start = [], 0
        for stream, ids in pieces:
            runs.append(Run(stream, start, start := start + len(ids)))
        return Parcel(cuts, runs, *read_steps(self._stage, np.concatenate([p[1] for p in pieces])))

    def _route_home(self) -> Route:
        return Route(self._post.actors, self._post.home, self._post.timeout, self._news)

    def _return_home(self) -> None:
        """Otherwise a shard that has come back would never get another step."""
        if self._routes[-1].shard == self._post.home:
            self._probe = None
        elif self._probe is None:
            self._probe = self._post.actors[self._post.home].ping.remote()
        elif is_ready(self._probe):
            probe, self._probe = self._probe, None
            try:
                ray.get(probe)
            except ray.exceptions.RayError:
                return
            self._routes.append(self._route_home())

    def _close_unused_routes(self) -> None:
        used = {route for route, _ in self._open.values()}
        for route in self._routes[:-1]:
            if route.idle and route not in used:
                self._routes.remove(route)
                route.close()
