"""The `out=` of `sample`: an earlier batch, whose arrays a draw writes into."""

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from replaybank._batch import Batch, adopt
from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Fields, Nested, children, get_at
from replaybank._sampling.source import RowSource
from replaybank._store.placement import Shared

_Path: TypeAlias = tuple[Any, ...]

NO_DESTINATION: tuple[Shared, Callable[[Fields], Batch]] = (Shared(), adopt)  # for `out=None`
_VARY = ("UU", "iO")  # kinds of dtype: text's length varies, and streams may come to have names
_CURE = "pass a batch that the same call has given, or its to_torch()"


def destination(
    out: Any, rows: int, sources: list[RowSource], *added: str
) -> tuple[Shared, Callable[[Fields], Batch]]:
    """The arrays in which a draw may place its leaves, and the function that makes its batch.

    `added` names the fields that a batch has beside its sources' rows. Within the package, `out`
    may be such arrays themselves. Those that do not fit are then passed over, and not refused.
    """
    if type(out) is Shared:
        return out, adopt
    if not isinstance(out, Batch):
        raise InputTypeError(f"out must be a Batch, not {type(out).__name__}; {_CURE}")
    target = _Destination(out, rows, any(source.is_ragged() for source in sources))
    target.require_fit(sources, added)
    return Shared({_name(path): array for path, array in target.arrays.items()}), target.write


class _Destination:
    """A batch, with a NumPy array for the memory of each leaf."""

    def __init__(self, out: Batch, rows: int, is_ragged: bool) -> None:
        self._out, self._is_ragged = out, is_ragged
        self._leaves = dict(_leaves(out))
        self.arrays = {path: _memory(path, leaf, rows) for path, leaf in self._leaves.items()}
        spans = sorted((a.ctypes.data, a.nbytes, _name(p)) for p, a in self.arrays.items())
        for (start, size, name), (following, _, other) in pairwise(s for s in spans if s[1]):
            if start + size > following:
                raise InputError(f"out.{name} and out.{other} share memory; give each its own")

    def require_fit(self, sources: list[RowSource], added: tuple[str, ...]) -> None:
        """Raise for all that can be told without a draw, which a transform's results cannot."""
        templates = [source.template() for source in sources]
        first, *others = forms = [dict(_leaves(adopt(dict(t.fields)))) for t in templates]
        for path, leaf in first.items():
            if all(path in other and self._is_like(other[path], leaf) for other in others):
                self._require_like(path, leaf)
        for name in added:
            self._require_has((name,))
        if all(template.unknown == frozenset() for template in templates):
            self._require_only({(name,) for name in added}.union(*forms))

    def write(self, fields: Fields) -> Batch:
        """Copy in the leaves that were not placed, and return the batch."""
        batch = adopt(fields)
        drawn = dict(_leaves(batch))
        for path, leaf in drawn.items():
            self._require_like(path, leaf)
        self._require_only(set(drawn))
        for path, leaf in drawn.items():
            array, given = self.arrays[path], self._leaves[path]
            if array.shape != leaf.shape or array.dtype != leaf.dtype:
                as_tensor = _is_tensor(given) and array.dtype == leaf.dtype
                _replace(self._out, path, given.new_tensor(leaf) if as_tensor else leaf)
                continue
            if leaf is not array:
                array[...] = leaf
            if _is_tensor(given):  # so that a backward pass that needs the old values raises
                sys.modules["torch"].autograd.graph.increment_version(given)
        return self._out

    def _is_like(self, array: np.ndarray, leaf: np.ndarray) -> bool:
        """Whether their rows differ in no more than two draws can."""
        axis = 1 + self._is_ragged
        is_shaped = array.ndim == leaf.ndim and array.shape[axis:] == leaf.shape[axis:]
        return is_shaped and (
            array.dtype == leaf.dtype or array.dtype.kind + leaf.dtype.kind in _VARY
        )

    def _require_has(self, path: _Path) -> None:
        if path not in self.arrays:
            raise InputError(f"out has no field {_name(path)!r}; {_CURE}")

    def _require_like(self, path: _Path, leaf: np.ndarray) -> None:
        self._require_has(path)
        if not self._is_like(array := self.arrays[path], leaf):
            raise InputError(
                f"out.{_name(path)} is {array.dtype}{list(array.shape)}, but the batch's is "
                f"{leaf.dtype}{[len(array), *leaf.shape[1:]]}; {_CURE}"
            )

    def _require_only(self, paths: set[_Path]) -> None:
        if stale := [path for path in self.arrays if path not in paths]:
            raise InputError(
                f"the batch has no field {_name(stale[0])!r}, so the one in out would keep the "
                "values of other rows; take it out"
            )


def _leaves(node: Nested, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Each leaf with its keys, since two leaves can have one dotted name."""
    if (pairs := children(vars(node) if type(node) is Batch else node)) is None:
        yield path, node
    for key, child in pairs or ():
        yield from _leaves(child, (*path, key))


def _name(path: _Path) -> str:
    return ".".join(map(str, path))


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def _memory(path: _Path, leaf: Any, rows: int) -> np.ndarray:
    """A plain array that shares the leaf's memory, once that is known to take `rows` rows."""
    if _is_tensor(leaf):
        if leaf.device.type != "cpu":
            raise InputError(
                f"out.{_name(path)} is on {leaf.device}, but a draw writes to the host's memory; "
                "keep a batch there for out=, and move it with to_torch(device)"
            )
        try:
            leaf = leaf.numpy()
        except (TypeError, RuntimeError) as error:
            raise InputError(f"out.{_name(path)} cannot be written to: {error}") from None
    elif not isinstance(leaf, np.ndarray):
        raise InputTypeError(
            f"out.{_name(path)} must be a NumPy array or a CPU tensor, not {type(leaf).__name__}"
        )
    array = np.asarray(leaf)
    if array.shape[:1] != (rows,):
        raise InputError(f"out.{_name(path)} has shape {array.shape}, but batch_size is {rows}")
    if not array.flags.carray:
        fault = "is not contiguous and aligned" if array.flags.writeable else "is read-only"
        raise InputError(f"out.{_name(path)} {fault}; {_CURE}")
    return array


def _replace(batch: Batch, path: _Path, leaf: Any) -> None:
    holder, key = get_at(batch, path[:-1]), path[-1]
    if isinstance(holder, tuple):
        _replace(batch, path[:-1], (*holder[:key], leaf, *holder[key + 1 :]))
    else:
        (vars(holder) if isinstance(holder, Batch) else holder)[key] = leaf
