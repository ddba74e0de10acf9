"""Goes over many steps in pieces large enough to vectorise and small enough to hold."""

from collections.abc import Iterable, Iterator

from replaybank._casting import Ids
from replaybank._nested import Fields
from replaybank._store.reading import Reader, written_names
from replaybank._store.store import Store

_MOST_BYTES, _MOST_ROWS = 32 << 20, 1 << 16


def in_chunks(store: Store, ids: Ids, names: Iterable[str] | None = None) -> Iterator[Fields]:
    """The steps' fields, with `id`. The lock is free between chunks; evicted steps are left out.

    Without `names`, a chunk has the written fields and the annotations that cover all of it.
    """
    rows = max(1, min(_MOST_ROWS, _MOST_BYTES // max(1, store.step_bytes)))
    for start in range(0, len(ids), rows):
        with store.ring:
            part = ids[start : start + rows]
            part = part[part >= store.ring.first_id]
            if len(part) == 0:
                continue
            chunk = Reader(store, names or _complete_names(store, part)).read(part, part)
        yield {**chunk, "id": part}


def _complete_names(store: Store, ids: Ids) -> list[str]:
    covering = (name for name, own in store.annotations.items() if own.covers(ids).all())
    return [*written_names(store), "next_known", *covering]
