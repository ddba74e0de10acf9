"""What builds a shard's buffer and sampler, in a form that Ray can send."""

from dataclasses import dataclass
from typing import Any

from replaybank._sampling.sampler import Sampler
from replaybank._store.buffer import Buffer
from replaybank._store.schema import Schema


@dataclass(frozen=True)
class Recipe:
    schema: Schema | None
    buffer_options: dict[str, Any]
    sampler_options: dict[str, Any]

    def sampler(self, capacity: int) -> Sampler:
        buffer = Buffer(capacity, like=self.schema, **self.buffer_options)
        return Sampler(buffer, **self.sampler_options)
