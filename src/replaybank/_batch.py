"""The rows that every read and draw returns."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from replaybank._errors import InputError
from replaybank._nested import Fields, map_named, named_leaves
from replaybank._optional import require

# These only ever come back to replaybank. JAX would cut ids to 32 bits, and names can be strings.
_STAY_NUMPY = frozenset(("id", "step_id", "stream"))
_ARRAY = np.ndarray
_HINTS = {
    "discount": "give the view a gamma, as in Transition(gamma=0.99)",
    "weight": "only Prioritized and Mix add importance weights",
}


class Batch(Mapping[str, Any]):
    """A mapping from field names to arrays, with attribute access.

    Rows run along axis 0. The arrays are contiguous, and the caller's to keep or change.

    >>> batch = Batch({"reward": np.array([1.0, 2.0, 3.0])})
    >>> batch.size, batch[1:].reward
    (3, array([2., 3.]))
    """

    # The instance's own __dict__ holds the fields, which makes attribute access direct.
    def __init__(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        self.__dict__.update(fields or {}, **named)

    @property
    def size(self) -> int:
        """The number of rows."""
        return next((len(leaf) for _, leaf in named_leaves(self)), 0)

    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: int | slice | list[int] | np.ndarray) -> "Batch": ...
    def __getitem__(self, key: Any) -> Any:
        """A field by name, or a Batch of the rows picked by a slice, indices or a mask."""
        if isinstance(key, str):
            return self.__dict__[key]
        return adopt(map_named(lambda _, leaf: _contiguous(leaf[key]), self))

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        """The number of fields, as for any mapping; `size` counts rows."""
        return len(self.__dict__)

    def __contains__(self, name: object) -> bool:
        return name in self.__dict__

    def __getattr__(self, name: str) -> Any:
        hint = _HINTS.get(name, f"it has {', '.join(self.__dict__)}")
        raise AttributeError(f"this batch has no field {name!r}; {hint}")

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

    def to_torch(self, device: Any = None) -> "Batch":
        """The same fields as PyTorch tensors, sharing memory on the CPU. Ids stay NumPy."""
        from_numpy = require("torch", extra="torch", purpose="to_torch").from_numpy
        if device is None:
            return converted(self, from_numpy)
        return converted(self, lambda array: from_numpy(array).to(device))

    def to_jax(self) -> "Batch":
        """The same fields as JAX arrays, in JAX's default precision. Ids stay NumPy."""
        jax = require("jax", extra="jax", purpose="to_jax")

        arrays: list[np.ndarray] = []

        def collect(array: np.ndarray) -> None:
            if array.itemsize == 8 and array.dtype.kind in "iu" and not jax.config.jax_enable_x64:
                array = _in_32_bits(array)
            arrays.append(array)

        converted(self, collect)
        moved = iter(_jax_identity(jax)(arrays))
        return converted(self, lambda _: next(moved))


def converted(batch: Batch, convert: Callable[[np.ndarray], Any]) -> Batch:
    """A batch with `convert` applied to each array, except those that stay NumPy."""
    fields = batch.__dict__.copy()
    for name, value in fields.items():
        if name not in _STAY_NUMPY:
            fields[name] = convert(value) if type(value) is _ARRAY else _convert(convert, value)
    result = Batch.__new__(Batch)
    result.__dict__ = fields
    return result


def adopt(fields: Fields) -> Batch:
    """A Batch that takes over `fields` instead of copying it."""
    batch = Batch.__new__(Batch)
    if "one_step" in fields:
        fields["one_step"] = Batch(fields["one_step"])
    batch.__dict__ = fields
    return batch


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
    return convert(value) if isinstance(value, _ARRAY) else value


def _contiguous(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.c_contiguous else leaf


@functools.cache
def _jax_identity(jax: Any) -> Any:
    """A compiled identity, which moves arrays several times faster than device_put does."""
    return jax.jit(lambda arrays: arrays, donate_argnums=0)


def _in_32_bits(integers: np.ndarray) -> np.ndarray:
    narrowed = integers.astype(f"{integers.dtype.kind}4")
    if (narrowed != integers).any():
        raise InputError(
            "this batch has integers beyond 32 bits, which JAX would change; "
            "leave that field out with fields=, or set jax_enable_x64"
        )
    return narrowed
