"""The rows that every read and draw returns."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from replaybank._casting import as_numbers
from replaybank._errors import InputError, InputTypeError, ReplayError
from replaybank._native import converted, define_batch, to_torch_shortcut
from replaybank._nested import Fields, dotted, is_mapping, map_named, named_leaves
from replaybank._optional import require

# These only ever come back to replaybank. JAX would cut ids to 32 bits, and names can be strings.
_STAY_NUMPY = frozenset(("id", "step_id", "stream"))
# The key of `batch.next` until a Batch is made, which tells it from a stored field called "next".
NEXT = "_next"
_ARRAY = np.ndarray
_TEXT = "OSUT"  # kinds of dtype
_MOVING = np.empty(0)  # holds the place of an array that is on its way to JAX
_HINTS = {
    "discount": "give the view a gamma, as in Transition(gamma=0.99)",
    "weight": "only Prioritized and Mix add importance weights",
    **dict.fromkeys(
        _STAY_NUMPY,
        "ids and stream names are left out of what jax.jit, jax.tree.map and device_put make, so "
        "take them from the batch that went in",
    ),
}
_unknown_to_jax = True


class MissingFieldError(ReplayError, AttributeError, KeyError):
    """A batch has no field of that name."""

    __str__ = ReplayError.__str__  # KeyError's would quote the message


class RowIndexError(InputError, IndexError):
    """An index does not fit a batch's rows."""


class Batch(Mapping[str, Any]):
    """A mapping from field names to arrays, with attribute access.

    Rows run along axis 0. The arrays are contiguous, and the caller's to keep or change. A slice
    of rows can share their memory, as in NumPy.

    It is a JAX pytree whose ids and strings are not leaves. A batch that JAX makes of it lacks
    them, since its rows may no longer be theirs.

    Examples:
        >>> batch = Batch({"reward": np.array([1.0, 2.0, 3.0])})
        >>> batch.size, batch[1:].reward
        (3, array([2., 3.]))
    """

    # The instance's own __dict__ holds the fields, which makes attribute access direct.
    def __init__(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        try:
            self.__dict__.update(() if fields is None else fields, **named)
        except (TypeError, ValueError):
            raise InputTypeError(f"Batch takes a dict of arrays, not {fields!r:.60}") from None
        if _unknown_to_jax and "jax" in sys.modules:
            _register_pytree()

    def __setstate__(self, fields: Fields) -> None:
        Batch.__init__(self, fields)

    @property
    def size(self) -> int:
        """The number of rows."""
        try:
            if hasattr(first := next(iter(self.__dict__.values()), None), "shape"):
                return len(first)  # type: ignore[arg-type]
            return next((len(leaf) for _, leaf in named_leaves(self)), 0)
        except TypeError:
            raise InputTypeError("this batch has no axis of rows; batch[[i]] keeps one") from None

    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: int | slice | list[int] | np.ndarray) -> "Batch": ...
    def __getitem__(self, key: Any) -> Any:
        """A field by name, or a Batch of the rows picked by a slice, indices or a mask."""
        if isinstance(key, str):
            return self.__dict__[key] if key in self.__dict__ else self.__getattr__(key)
        # Each framework reads lists and tensors in its own way, and ids must get the same rows.
        if isinstance(key, list | range) or hasattr(key, "detach"):
            key = as_numbers("an index of rows", key)
            key = key if key.size else key.astype(np.int64)
        return mapped(functools.partial(_rows_of, key), self)

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        """The number of fields, as for any mapping; `size` counts rows."""
        return len(self.__dict__)

    def __contains__(self, name: object) -> bool:
        return name in self.__dict__

    def __getattr__(self, name: str) -> Any:
        hint = _HINTS.get(name) if name not in _STAY_NUMPY or "id" not in self.__dict__ else None
        hint = hint or f"it has {', '.join(map(str, self.__dict__))}. Labels come only by fields="
        raise MissingFieldError(f"this batch has no field {name!r}; {hint}")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __eq__(self, other: object) -> bool:
        """Whether both have the same fields with equal values."""
        if not isinstance(other, Mapping):
            return NotImplemented
        mine, others = dict(named_leaves(self)), dict(named_leaves(other))
        return mine.keys() == others.keys() and all(
            np.array_equal(leaf, others[name]) for name, leaf in mine.items()
        )

    def __repr__(self) -> str:
        described = (
            f"{name}: {leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "shape") else name
            for name, leaf in named_leaves(self)
        )
        return f"Batch({', '.join(described)})"

    @to_torch_shortcut("from_numpy")
    def to_torch(self, device: Any = None, dtype: Any = None) -> "Batch":
        """The same fields as PyTorch tensors, sharing memory on the CPU.

        Ids stay NumPy. With `dtype`, every float field is cast to it on the host, `reward` and
        `weight` too; integers and flags are not.
        """
        torch = require("torch", extra="torch", purpose="to_torch")
        if dtype is not None:
            require_float(torch, dtype)
            cast = mapped(functools.partial(_as_float, torch, dtype), self.to_torch())
            return cast if device is None else cast.to_torch(device)
        from_numpy = torch.from_numpy
        try:
            if device is None:
                return converted(self, from_numpy)
            batch = converted(self, lambda array: from_numpy(array).to(device))
        except (TypeError, ValueError, RuntimeError, AssertionError):  # all of these are PyTorch's
            require_device(torch, device)
            batch = mapped(functools.partial(_as_tensor, torch, device), self)
        return batch if device is None or str(device) == "cpu" else _with_own_ids(batch)

    def to_jax(self) -> "Batch":
        """Copies of the fields as JAX arrays, in JAX's default precision. Ids stay NumPy."""
        jax = require("jax", extra="jax", purpose="to_jax")
        if _unknown_to_jax:
            _register_pytree()
        arrays: list[np.ndarray] = []

        def collect(leaf: Any) -> Any:
            if type(leaf) is not _ARRAY:
                if _is_text(leaf) or isinstance(leaf, jax.Array):
                    return leaf
                leaf = as_numbers("a field", leaf)
            if (kind := leaf.dtype.kind) in _TEXT:
                return leaf.copy()
            if kind in "iu" and leaf.itemsize == 8 and not jax.config.jax_enable_x64:
                leaf = _in_32_bits(leaf, self)
            arrays.append(leaf)
            return _MOVING

        batch = converted(self, collect)
        copies = _jax_identity(jax)(arrays)
        # JAX reads the arrays in the background. It is one computation, so one wait covers all.
        if copies and isinstance(copies[0], jax.Array):
            copies[0].block_until_ready()
        else:  # under jax.disable_jit they are the batch's own arrays
            copies = jax.block_until_ready([jax.numpy.array(array) for array in arrays])
        moved = iter(copies)
        return _with_own_ids(converted(batch, lambda x: next(moved) if x is _MOVING else x))


def _with_own_ids(batch: Batch) -> Batch:
    """For a copy of a batch, whose ids must outlast a draw into the original with `out=`."""
    for name in _STAY_NUMPY:
        if type(ids := batch.__dict__.get(name)) is _ARRAY:
            batch.__dict__[name] = ids.copy()
    return batch


def mapped(function: Callable[[str, Any], Any], batch: Batch, name: str = "") -> Batch:
    """As `map_named`, but the batches within a batch stay batches."""
    return Batch(
        {
            key: (mapped if type(value) is Batch else map_named)(function, value, dotted(name, key))
            for key, value in batch.__dict__.items()
        }
    )


def _convert(convert: Callable[[np.ndarray], Any], value: Any) -> Any:
    if type(value) is dict:
        return {
            key: convert(child) if type(child) is _ARRAY else _convert(convert, child)
            for key, child in value.items()
        }
    if type(value) is tuple:
        return tuple(_convert(convert, child) for child in value)
    if type(value) is Batch:
        return converted(value, convert)
    return convert(value) if hasattr(value, "__array__") and not is_mapping(value) else value


def _rows_of(key: Any, name: str, leaf: Any) -> Any:
    try:
        rows = leaf[key]
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        raise RowIndexError(
            f"cannot pick these rows of {name}: {error}. A batch takes a field's name, or a slice, "
            "indices or a mask of its rows"
        ) from None
    return rows.copy() if isinstance(rows, np.ndarray) and not rows.flags.c_contiguous else rows


def require_device(torch: Any, device: Any) -> None:
    try:
        torch.empty(0).to(device)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"PyTorch cannot use device={device!r}: {error}") from error


def require_float(torch: Any, dtype: Any) -> None:
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputTypeError(
            f"dtype is for the float fields, so it must be one like torch.float32, not {dtype!r}"
        )


def _as_float(torch: Any, dtype: Any, name: str, leaf: Any) -> Any:
    return leaf.to(dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf


def _as_tensor(torch: Any, device: Any, name: str, leaf: Any) -> Any:
    """The slow way, for a batch with text, tensors, or arrays that PyTorch cannot share."""
    if name in _STAY_NUMPY or _is_text(leaf) or not hasattr(leaf, "__array__"):
        return leaf
    if not isinstance(leaf, torch.Tensor):
        array = as_numbers(name, leaf)
        try:
            leaf = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except TypeError as error:
            raise InputTypeError(
                f"this PyTorch has no {array.dtype} for {name} (uint16, uint32 and uint64 came "
                "with 2.3); convert it with the sampler's transform="
            ) from error
    try:
        return leaf.to(device)
    except TypeError as error:  # as MPS raises for float64
        cure = "; pass dtype=torch.float32" if leaf.dtype == torch.float64 else ""
        raise InputTypeError(f"{device} cannot hold {name}, of {leaf.dtype}{cure}") from error


@functools.cache
def _jax_identity(jax: Any) -> Any:
    """A compiled identity, which moves arrays several times faster than device_put does."""
    return jax.jit(lambda arrays: arrays, donate_argnums=0)


def _in_32_bits(integers: np.ndarray, batch: Batch) -> np.ndarray:
    narrowed = integers.astype(f"{integers.dtype.kind}4")
    if (narrowed != integers).any():
        name = next((name for name, leaf in named_leaves(batch) if leaf is integers), "a field")
        raise InputError(
            f"{name} has integers beyond 32 bits, which JAX would change; "
            "take it out of the batch first, or set jax_enable_x64"
        )
    return narrowed


def _register_pytree() -> bool:
    """Whether JAX now knows Batch. It has no protocol, so the first batch after its import asks."""
    global _unknown_to_jax
    trees = getattr(sys.modules["jax"], "tree_util", None)
    if trees is None:  # another thread is still importing it
        return False

    # Only names go into the tree's structure. Ids there would either force a compilation for each
    # batch or come back from its cache, and nothing tells whether a map has reordered the rows.
    def flatten(batch: Batch) -> tuple[list[Any], tuple[str, ...]]:
        fields = batch.__dict__
        names = sorted(n for n in fields.keys() - _STAY_NUMPY if not _is_text(fields[n]))
        return [fields[name] for name in names], tuple(names)

    def with_keys(batch: Batch) -> tuple[list[Any], tuple[str, ...]]:
        values, names = flatten(batch)
        return list(zip(map(trees.DictKey, names), values, strict=True)), names

    def unflatten(names: tuple[str, ...], values: Any) -> Batch:
        return Batch(dict(zip(names, values, strict=True)))

    with contextlib.suppress(ValueError):  # the user, or another thread, has registered it
        trees.register_pytree_with_keys(Batch, with_keys, unflatten, flatten)
    _unknown_to_jax = False
    return True


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (type(value) is _ARRAY and value.dtype.kind in _TEXT)


define_batch(Batch, _STAY_NUMPY, _convert, _register_pytree, NEXT)
