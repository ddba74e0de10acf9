"""A pytest plugin that skips only the tests that call a framework, not their whole files."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import pytest

MODULES = (
    "ale_py",
    "jax",
    "minari",
    "minari.data_collector",
    "stable_baselines3",
    "stable_baselines3.common.buffers",
    "stable_baselines3.common.vec_env",
    "torch",
)


class Absent:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith(("_", "pytest")):
            raise AttributeError(attribute)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> None:
        pytest.skip(f"needs {self._name}", allow_module_level=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Iterator[None]:
    absent = [name for name in MODULES if find_spec(name.partition(".")[0]) is None]
    sys.modules.update({name: Absent(name) for name in absent})
    try:
        return (yield)
    finally:
        for name in absent:
            del sys.modules[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    try:
        return (yield)
    except ImportError as error:
        if (name := getattr(error.__cause__ or error, "name", None)) in MODULES:
            pytest.skip(f"needs {name}")
        raise
