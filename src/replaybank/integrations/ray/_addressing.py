"""Takes a client's ids back to the shards that they came from."""

from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import UnknownIdError
from replaybank._nested import Fields
from replaybank.integrations.ray._cluster import ShardError
from replaybank.integrations.ray._fleet import Fleet, Member
from replaybank.integrations.ray._ids import ID_BITS, PADDING, IdLayout
from replaybank.integrations.ray._joining import Joiner


class Group(NamedTuple):
    """The ids of one life of one shard."""

    member: Member
    life: int
    mask: np.ndarray
    own: Ids

    @property
    def current(self) -> bool:
        return self.member.up and self.member.life == self.life

    def held(self) -> int:
        """By the shard's latest report."""
        return int(np.count_nonzero(self.own >= self.member.report.first_id)) * self.current


class Addresses:
    def __init__(self, fleet: Fleet, layout: IdLayout, joiner: Joiner) -> None:
        self._fleet, self._layout, self._joiner = fleet, layout, joiner

    def grouped(self, ids: Ids, padding: bool = False) -> list[Group]:
        """Ids of earlier lives are left out, as is padding if allowed. Other strangers raise."""
        shards, lives, own = self._layout.parted(ids)
        known = ids == PADDING if padding else np.zeros(ids.shape, bool)
        groups = []
        for member in self._fleet.members:
            here = (shards == member.number) & (lives > 0)
            present = here & (lives == member.life) & (own < member.report.next_id)
            known |= present | here & (lives < member.life)
            if present.any():
                groups.append(Group(member, member.life, present, own[present]))
        for stranger in ids[~known][:1]:
            hint = " (ids from a Mix go to the mix, or through mix.split)"
            raise UnknownIdError(
                f"id {stranger} is not from this replay's batches"
                + hint * bool(stranger >> ID_BITS > 0)
            )
        return groups

    def listed(self) -> Ids:
        """Every step that the selector covers."""
        self._fleet.refresh()
        calls = self._fleet.send({member.number: ("_list",) for member in self._fleet.up})
        lists = self._fleet.collect(calls).items()
        parts = (self._layout.joined(own, shard, calls[shard].life) for shard, own in lists)
        return np.concatenate([np.empty(0, np.int64), *parts])

    def rows(self, ids: Ids) -> Fields:
        groups, shards = self.grouped(ids), self._layout.parted(ids)[0]
        calls = self._fleet.send({own.member.number: ("_read", own.own) for own in groups})
        parts, found = self._fleet.collect(calls), np.zeros(len(ids), bool)
        for group in groups:
            found[group.mask] = group.member.number in parts
        for row in np.flatnonzero(~found)[:1]:
            if not self._fleet.members[shards[row]].up:
                raise ShardError(f"step {ids[row]} is in shard {shards[row]}, which is down")
            raise UnknownIdError(
                f"step {ids[row]} is from before shard {shards[row]} was restarted or restored"
            )
        return self._joiner.of_shards(parts, calls, shards)

    def rows_still_served(self, ids: Ids) -> Fields | None:
        jobs = {own.member.number: ("_read_served", own.own) for own in self.grouped(ids)}
        parts = self._fleet.collect(calls := self._fleet.send(jobs))
        if not parts:
            return None
        served = [self._layout.joined(part["id"], n, calls[n].life) for n, part in parts.items()]
        shards = self._layout.parted(ids[np.isin(ids, np.concatenate(served))])[0]
        return self._joiner.of_shards(parts, calls, shards)
