"""The `out=` of `sample`: an earlier batch, whose arrays a draw writes into."""

import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from replaybank._batch import Batch
from replaybank._casting import is_tensor
from replaybank._errors import InputError, InputTypeError
from replaybank._native import adopt
from replaybank._nested import Fields, Nested, children, get_at
from replaybank._sampling.source import RowSource
from replaybank._store.placement import Shared

_Path: TypeAlias = tuple[Any, ...]

NO_DESTINATION: tuple[Shared, Callable[[Fields], Batch]] = (Shared(), adopt)  # for `out=None`
_VARY = ("UU", "iO", "Oi")  # kinds of dtype: text varies in length, and streams in having names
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
    return target.named, target.write


class _Destination:
    """A batch, with a NumPy array for the memory of each leaf."""

    def __init__(self, out: Batch, rows: int, is_ragged: bool) -> None:
        self._out, self._is_ragged = out, is_ragged
        self._leaves = _leaves(out)
        self.arrays = {path: _memory(path, leaf, rows) for path, leaf in self._leaves.items()}
        self.named = Shared(zip(map(_name, self.arrays), self.arrays.values(), strict=True))
        if len({id(a) for a in self.arrays.values() if a.flags.owndata}) < len(self.arrays):
            self._require_apart()

    def _require_apart(self) -> None:
        spans = sorted((a.ctypes.data, a.nbytes, _name(p)) for p, a in self.arrays.items())
        for (start, size, name), (following, _, other) in pairwise(s for s in spans if s[1]):
            if start + size > following:
                raise InputError(f"out.{name} and out.{other} share memory; give each its own")

    def require_fit(self, sources: list[RowSource], added: tuple[str, ...]) -> None:
        """Raise for all that can be told without a draw, which a transform's results cannot."""
        templates = [source.template() for source in sources]
        first, *others = forms = [_leaves(adopt(dict(t.fields))) for t in templates]
        for path, leaf in first.items():
            if all(path in other and self._is_like(other[path], leaf) for other in others):
                self._require_like(path, leaf)
        for name in added:
            if (name,) not in self.arrays:
                raise _missing((name,))
        if all(template.unknown == frozenset() for template in templates):
            self._require_only({(name,) for name in added}.union(*forms))

    def write(self, fields: Fields) -> Batch:
        """Copy in the leaves that were not placed, and return the batch."""
        drawn = _leaves(adopt(fields))
        for path, leaf in drawn.items():
            self._require_like(path, leaf)
        self._require_only(set(drawn))
        for path, leaf in drawn.items():
            array, given = self.arrays[path], self._leaves[path]
            if array.shape != leaf.shape or array.dtype != leaf.dtype:
                as_tensor = is_tensor(given) and array.dtype == leaf.dtype
                _replace(self._out, path, given.new_tensor(leaf) if as_tensor else leaf)
                continue
            if leaf is not array:
                array[...] = leaf
            if is_tensor(given):  # so that a backward pass that needs the old values raises
                sys.modules["torch"].autograd.graph.increment_version(given)
        return self._out

    def _is_like(self, array: np.ndarray, leaf: np.ndarray) -> bool:
        """Whether their rows differ in no more than two draws can."""
        axis = 1 + self._is_ragged
        is_shaped = array.ndim == leaf.ndim and array.shape[axis:] == leaf.shape[axis:]
        return is_shaped and (
            array.dtype == leaf.dtype or array.dtype.kind + leaf.dtype.kind in _VARY
        )

    def _require_like(self, path: _Path, leaf: np.ndarray) -> None:
        if (array := self.arrays.get(path)) is None:
            raise _missing(path)
        if not self._is_like(array, leaf):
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


def _leaves(node: Nested, path: _Path = ()) -> dict[_Path, Any]:
    """Each leaf by its keys, since two leaves can have one dotted name."""
    found = {}
    for key, child in enumerate(node) if isinstance(node, tuple) else _items(node):
        if type(child) is np.ndarray or is_tensor(child) or children(child) is None:
            found[(*path, key)] = child
        else:
            found.update(_leaves(child, (*path, key)))
    return found


def _items(node: Any) -> Any:
    return (vars(node) if type(node) is Batch else node).items()


def _name(path: _Path) -> str:
    return ".".join(map(str, path))


def _missing(path: _Path) -> InputError:
    return InputError(f"out has no field {_name(path)!r}; {_CURE}")


def _memory(path: _Path, leaf: Any, rows: int) -> np.ndarray:
    """A plain array that shares the leaf's memory, once that is known to take `rows` rows."""
    if is_tensor(leaf):
        if not leaf.is_cpu:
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
