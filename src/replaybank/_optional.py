"""Imports of optional packages."""

import importlib
import sys
from typing import Any

from replaybank._errors import MissingExtraError

# Messages name these and not `replaybank[extra]`, which pip cannot find on any index.
PACKAGE_OF_EXTRA = {
    "arrow": "pyarrow",
    "gymnasium": "gymnasium",
    "hdf5": "h5py",
    "images": "pillow",
    "jax": "jax",
    "pettingzoo": "pettingzoo",
    "ray": "ray",
    "report": "matplotlib",
    "rlds": "protobuf google-crc32c",
    "sb3": "stable-baselines3",
    "torch": "torch",
    "torchrl": "torchrl",
    "video": "av",
    "zarr": "zarr",
}


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say how to install it."""
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        fault = "" if is_absent else f", which fails to import ({error})"
        raise MissingExtraError(
            f"{purpose} needs the {module} package{fault}: pip install {PACKAGE_OF_EXTRA[extra]}"
        ) from error
