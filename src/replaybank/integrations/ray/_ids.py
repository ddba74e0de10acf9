"""A client's ids: from the top, the shard's life, the shard, and the shard's own id.

A shard that comes back from a checkpoint gives out its own ids again, so each return is a new life.
Lives count from 1, which makes a plain buffer's id an error here and never some other step.
"""

import numpy as np

from replaybank._casting import Ids

ID_BITS, _LIFE_BITS = 52, 12  # a Mix keeps the bits above these
_LIFE_SHIFT = ID_BITS - _LIFE_BITS
MOST_SHARDS, MOST_LIVES = 1024, 2**_LIFE_BITS - 1
PADDING = -1


class IdLayout:
    def __init__(self, shards: int) -> None:
        self._own_bits = _LIFE_SHIFT - (shards - 1).bit_length()
        self.most_steps: int = 2**self._own_bits  # that one shard can ever be given

    def joined(self, own: Ids, shard: int, life: int) -> Ids:
        """Padding has every bit set, so it stays as it is."""
        return own | np.int64(life << _LIFE_SHIFT | shard << self._own_bits)

    def parted(self, ids: Ids) -> tuple[Ids, Ids, Ids]:
        """Each id's shard, life and own id."""
        shards = (ids & (2**_LIFE_SHIFT - 1)) >> self._own_bits
        return shards, ids >> _LIFE_SHIFT, ids & (self.most_steps - 1)
