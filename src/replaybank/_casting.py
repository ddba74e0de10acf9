"""Turns what callers pass into plain arrays, refusing any conversion that would change it."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Nested, map_named, named_leaves

Ids: TypeAlias = NDArray[np.int64]

BOOL: np.dtype[Any] = np.dtype(np.bool_)
INT64: np.dtype[Any] = np.dtype(np.int64)
FLOAT32: np.dtype[Any] = np.dtype(np.float32)
NUMERIC_KINDS = "biufc"
_NARROW_FLOATS = ("bfloat16", "float8")  # NumPy has none, and float32 holds them exactly


def is_tensor(value: Any) -> bool:
    """Whether it is PyTorch's, which this does not import."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numbers(name: str, value: Any) -> np.ndarray:
    """A numeric NumPy array from an array of any framework, a list or a scalar."""
    if type(value) is not np.ndarray:
        value = _from_foreign(name, value)
    if value.dtype.kind not in NUMERIC_KINDS:
        if value.dtype.name.startswith(_NARROW_FLOATS):  # as JAX hands them over
            return np.asarray(value, FLOAT32)
        found = repr(value.item())[:60] if value.ndim == 0 else f"an array of {value.dtype}"
        raise InputTypeError(f"{name} must hold numbers or booleans, but is {found}")
    array: np.ndarray = value
    return array


def _from_foreign(name: str, value: Any) -> np.ndarray:
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries; fill them first")
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, perhaps with a gradient or on a GPU
            value = value.detach().cpu()
            is_narrow = str(value.dtype).removeprefix("torch.").startswith(_NARROW_FLOATS)
            value = value.float() if is_narrow else value
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputTypeError(f"{name} cannot be read as an array: {error}") from error


def cast(name: str, array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """A contiguous array of `dtype`. Floats may be rounded; nothing else may change."""
    if array.dtype == dtype:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise InputError(f"{name} is complex, but is stored as {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        changed = _changed(array, converted)
    if changed.any():
        raise InputError(
            f"{name} is stored as {dtype}, which cannot hold its value {array[changed].flat[0]}"
        )
    return converted


def _changed(array: np.ndarray, converted: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "fc" and converted.dtype.kind in "fc":
        return np.asarray(np.isinf(converted) & np.isfinite(array))
    restored = converted.real.astype(array.dtype)
    # A wrap between signed and unsigned survives the round trip, but not the sign test.
    return np.asarray((restored != array) | ((converted.real < 0) != (array < 0)))


def as_rewards(name: str, value: Any) -> np.ndarray:
    array = as_numbers(name, value)
    rewards = cast(name, array.astype(np.float64) if array.dtype.kind in "iu" else array, FLOAT32)
    finite = np.isfinite(rewards)
    if np.count_nonzero(finite) < finite.size:
        where = f" at index {np.argmin(finite)}" if rewards.ndim else ""
        raise InputError(f"{name} must be finite, but is {rewards[~finite].flat[0]}{where}")
    return rewards


def as_flags(name: str, value: Any) -> np.ndarray:
    return cast(name, as_numbers(name, value), BOOL)


def as_ids(value: Any, name: str = "ids") -> Ids:
    """Step ids, keeping their shape; a lone id becomes an array of one."""
    if type(value) is np.ndarray and value.dtype is INT64 and value.ndim and value.flags.carray:
        return value
    array = np.atleast_1d(as_numbers(name, value))
    if array.size and array.dtype.kind not in "iu":
        raise InputTypeError(f"{name} must be integers, as in batch.id, not {array.dtype}")
    return cast(name, array, INT64)


def as_row_ids(value: Any) -> Ids:
    ids = as_ids(value)
    if ids.ndim != 1:
        raise InputError(f"ids must be one-dimensional, one for each row, not {ids.shape}")
    return ids


def as_errors(value: Any, ids: Ids) -> np.ndarray:
    """The errors that priorities are made of: a float64 for each id."""
    errors = as_numbers("errors", value)
    if errors.shape != ids.shape:
        errors = one_per_row("errors, one for each id,", errors, ids.shape)
    if errors.dtype.kind == "c":
        raise InputError("errors must be real numbers")
    return errors.astype(np.float64, order="C")


def require_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def one_per_row(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` in `shape`, dropping the trailing axis of 1 that networks tend to leave."""
    if array.shape == (*shape, 1) or (array.ndim == 0 and shape == (1,)):
        return array.reshape(shape)
    return require_shape(name, array, shape)


def pick_rows(name: str, value: Nested, mask: np.ndarray, specs: Nested = None) -> Nested:
    """The rows under a mask over the leading axes. The others may hold anything.

    `specs`, if known, has the shape of each leaf's row.
    """
    known = {} if specs is None else dict(named_leaves(specs, name))

    def pick(leaf_name: str, leaf: Any) -> Any:
        array = as_numbers(leaf_name, leaf)
        if leaf_name in known:
            require_shape(leaf_name, array, mask.shape + known[leaf_name].shape)
        elif array.shape[: mask.ndim] != mask.shape:
            raise InputError(
                f"{leaf_name} must have a row for each step, so a shape that starts with "
                f"{mask.shape}, not {array.shape}"
            )
        return array[mask]

    return map_named(pick, value, name)
