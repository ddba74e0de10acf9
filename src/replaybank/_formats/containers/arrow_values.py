"""Arrow's types and arrays as NumPy's. Lists become axes."""

from typing import Any

import numpy as np

from replaybank._optional import require


def pyarrow() -> Any:
    return require("pyarrow", extra="arrow", purpose="reading Parquet or Arrow")


def storage_type(kind: Any) -> Any:
    """What is beneath an extension type or a dictionary encoding."""
    kind = getattr(kind, "storage_type", kind)
    return kind.value_type if pyarrow().types.is_dictionary(kind) else kind


def is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_bytes(kind: Any) -> bool:
    return bool(pyarrow().types.is_binary(kind) or pyarrow().types.is_large_binary(kind))


def list_depth(kind: Any) -> tuple[int | None, ...]:
    """The size of each level of lists, or None where the type leaves it open."""
    sizes = []
    while is_list(kind := storage_type(kind)):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return tuple(sizes)


def element_type(kind: Any) -> Any:
    while is_list(kind := storage_type(kind)):
        kind = kind.value_type
    return kind


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def element_dtype(kind: Any) -> np.dtype[Any] | None:
    """None unless it holds numbers."""
    types, kind = pyarrow().types, element_type(kind)
    if types.is_boolean(kind):
        return np.dtype(bool)
    if not (types.is_integer(kind) or types.is_floating(kind)):
        return None
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def as_numpy(values: Any) -> np.ndarray | None:
    """None if lists differ in length or something is missing, though a missing float is NaN."""
    shape = [len(values)]
    while is_list((values := _plain(values)).type):
        lengths = None if values.null_count else values.value_lengths().to_numpy()
        if lengths is None or (lengths != lengths[:1]).any():
            return None
        shape.append(int(lengths[0]) if len(lengths) else getattr(values.type, "list_size", 0))
        values = values.flatten()
    if values.null_count and not pyarrow().types.is_floating(values.type):
        return None
    array: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


def _plain(values: Any) -> Any:
    values = getattr(values, "storage", values)
    return values.dictionary_decode() if pyarrow().types.is_dictionary(values.type) else values
