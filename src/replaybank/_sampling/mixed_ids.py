"""A Mix's ids: a source's own id, with the source's index plus one in the high bits.

So a mixed id given to a buffer, or a plain id given to a mix, is an error and never another step.
"""

import numpy as np

from replaybank._casting import Ids
from replaybank._errors import UnknownIdError
from replaybank._nested import Fields

_SHIFT = 52
MOST_SOURCES = 2 ** (63 - _SHIFT) - 1
_TAGS = np.arange(1, MOST_SOURCES + 1, dtype=np.int64)[:, None] << _SHIFT


def tag(fields: Fields, source: int) -> None:
    fields["id"] |= _TAGS[source]


def untag(ids: Ids, source_count: int) -> tuple[Ids, Ids]:
    """The source and own id of each."""
    sources = (ids >> _SHIFT) - 1
    foreign = sources.view(np.uint64) >= source_count
    if foreign.any():
        raise UnknownIdError(f"id {ids[foreign][0]} is not from this Mix; use its batch.id")
    return sources, ids & (2**_SHIFT - 1)
