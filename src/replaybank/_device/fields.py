"""The tensors that hold observations and actions, and the checks of what is written to them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from replaybank._errors import InputError, InputTypeError
from replaybank._nested import Nested, dotted, is_mapping
from replaybank._optional import require

torch = require("torch", extra="torch", purpose="DeviceReplay")

Tensor: TypeAlias = Any

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_dtype(dtype: Any) -> Any:
    return dtype if dtype == torch.bool else _INTEGERS[dtype.itemsize]


def bits_of(values: Tensor) -> Tensor:
    """The same memory as integers, which every device can index, and in which NaN equals NaN."""
    return values.detach().view(bits_dtype(values.dtype))


class Field:
    """One leaf of the observations or actions, with a row for each row of the store."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.shape, self.dtype = shape, dtype
        self.bits = _empty((rows, *shape), bits_dtype(dtype), device).zero_()

    def take(self, rows: Tensor) -> Tensor:
        return self._bits_at(rows).view(self.dtype)

    def differs(self, rows: Tensor, bits: Tensor) -> Tensor:
        """Whether each of these rows holds anything other than its row of `bits`."""
        if 0 in self.shape:
            return torch.zeros_like(rows, dtype=torch.bool)
        # On a CPU this is several times as fast as `!=` and `any`, which are not vectorised.
        return self._bits_at(rows).ne_(bits).reshape(len(bits), -1).amax(1).bool()

    def _bits_at(self, rows: Tensor) -> Tensor:
        out = _empty((len(rows), *self.shape), self.bits.dtype, self.bits.device)
        return torch.index_select(self.bits, 0, rows, out=out)


def _empty(shape: tuple[int, ...], dtype: Any, device: Any) -> Tensor:
    """On a CPU it is NumPy's, which asks for huge pages. Faults on small ones double a draw."""
    if device.type != "cpu" or torch.compiler.is_compiling() or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))


def require_tensor(name: str, value: Any, device: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputTypeError(f"{name} must be a tensor on {device}, not {type(value).__name__}")
    if value.device != device:
        raise InputError(f"{name} must be on {device}, not {value.device}")
    if value.dtype.is_complex or value.layout != torch.strided:
        raise InputTypeError(f"{name} must be a dense tensor of real numbers or booleans")


def checked(
    name: str, value: Any, shape: tuple[int, ...], dtype: Any, device: Any, why: str = ""
) -> Tensor:
    """`value`, if it is such a tensor. A `dtype` of None stands for any."""
    require_tensor(name, value, device)
    if value.shape != shape:
        raise InputError(f"{name} must have shape {shape}{why}, not {tuple(value.shape)}")
    if dtype is not None and value.dtype != dtype:
        raise InputTypeError(f"{name} must be {dtype}{why}, not {value.dtype}")
    return value


def map_matching(function: Callable[..., Any], name: str, fields: Nested, value: Nested) -> Nested:
    """`function(name, field, leaf)` for each leaf, if `value` is nested as `fields` is."""
    if isinstance(fields, dict):
        given = dict(value.items()) if is_mapping(value) else None
        if given is None or given.keys() != fields.keys():
            found = type(value).__name__ if given is None else list(given)
            raise InputError(f"{name} must be a dict with keys {list(fields)}, not {found}")
        return {
            key: map_matching(function, dotted(name, key), field, given[key])
            for key, field in fields.items()
        }
    if isinstance(fields, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(fields):
            raise InputError(f"{name} must be a tuple of {len(fields)} items")
        return tuple(
            map_matching(function, dotted(name, i), field, value[i])
            for i, field in enumerate(fields)
        )
    return function(name, fields, value)
