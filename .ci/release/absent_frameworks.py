"""A pytest plugin that skips only the tests that call a framework, not their whole files."""

import builtins
from collections.abc import Iterator
from typing import Any

import pytest

FRAMEWORKS = ("ale_py", "cv2", "jax", "minari", "stable_baselines3", "torch")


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
def pytest_collection(session: pytest.Session) -> Iterator[None]:
    real_import, tests = builtins.__import__, str(session.config.rootpath / "tests")

    # Only test files get a stand-in: libraries must still see that the framework is absent.
    def lenient_import(name: str, globals: Any = None, *rest: Any, **options: Any) -> Any:
        try:
            return real_import(name, globals, *rest, **options)
        except ModuleNotFoundError as error:
            if error.name in FRAMEWORKS and (globals or {}).get("__file__", "").startswith(tests):
                return Absent(error.name)
            raise

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtins, "__import__", lenient_import)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Iterator[None]:
    try:
        return (yield)
    except ImportError as error:
        if (name := getattr(error.__cause__ or error, "name", None)) in FRAMEWORKS:
            pytest.skip(f"needs {name}")
        raise
