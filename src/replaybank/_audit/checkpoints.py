"""Presents a saved buffer as any other dataset: episode after episode."""

from collections.abc import Iterator

import numpy as np

from replaybank._casting import Ids
from replaybank._formats.dataset import Dataset, Ending, Run
from replaybank._formats.findings import report
from replaybank._store.buffer import Buffer
from replaybank._store.schema import STEP_FIELDS

_BYTES_AT_ONCE = 4 << 20


def dataset_of(buffer: Buffer) -> Dataset:
    return Dataset("checkpoint", len(buffer), _runs(buffer) if len(buffer) else iter(()))


def _runs(buffer: Buffer) -> Iterator[Run]:
    store = buffer._store
    ids = _by_episode(buffer)
    names = [*STEP_FIELDS, "next_known", *(store.schema.extras if store.schema else ())]
    rows = max(1, _BYTES_AT_ONCE // max(store.step_bytes, 1))
    for start in range(0, len(ids), rows):
        steps = buffer.read(ids[start : start + rows], names)
        ending = np.where(steps.terminated, Ending.TERMINATED, steps.truncated).astype(np.int8)
        extras = {name: steps[name] for name in names[len(STEP_FIELDS) + 1 :]}
        yield Run(
            steps.obs, steps.action, steps.reward, steps.next_obs, steps.next_known, ending, extras
        )


def _by_episode(buffer: Buffer) -> Ids:
    """Whole episodes come first, so that their numbers are those of `buffer.episodes`."""
    steps = buffer.read(fields=["episode", "t"])
    _, firsts, episode = np.unique(steps.episode, return_index=True, return_inverse=True)
    partial = steps.t[firsts] > 0
    if partial.any():
        report(
            "partial-episodes",
            f"the last {partial.sum():,} of the episodes counted here lost their first steps to "
            "eviction, so their lengths and returns are partial and buffer.episodes omits them",
        )
    ids: Ids = steps.id[np.lexsort((firsts[episode], partial[episode]))]
    return ids
