"""Finds the shards that a client's ids belong to."""

from typing import NamedTuple

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import UnknownIdError
from replaybank.integrations.ray._fleet import Fleet, Member
from replaybank.integrations.ray._ids import PADDING, IdLayout


class Group(NamedTuple):
    """The ids of one shard's present life."""

    member: Member
    life: int
    mask: np.ndarray
    own: Ids

    def held(self) -> int:
        """By the shard's latest report."""
        if not self.member.up or self.member.life != self.life:
            return 0
        return int(np.count_nonzero(self.own >= self.member.report.first_id))


def grouped(fleet: Fleet, layout: IdLayout, ids: Ids, padding: bool = False) -> list[Group]:
    """Ids of earlier lives are left out, as is padding if allowed. Any other stranger raises."""
    shards, lives, own = layout.parted(ids)
    known = ids == PADDING if padding else np.zeros(ids.shape, bool)
    groups = []
    for member in fleet.members:
        here = (shards == member.number) & (lives > 0)
        present = here & (lives == member.life) & (own < member.report.next_id)
        known |= present | here & (lives < member.life)
        if present.any():
            groups.append(Group(member, member.life, present, own[present]))
    for stranger in ids[~known][:1]:
        hint = " (ids from a Mix go to the mix, or through mix.split)" * bool(stranger >> 52 > 0)
        raise UnknownIdError(f"id {stranger} is not from this replay's batches{hint}")
    return groups
