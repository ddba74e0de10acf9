"""Imports run one way, and optional packages stay optional."""

import ast
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT

from replaybank import MissingExtraError
from replaybank._optional import PACKAGE_OF_EXTRA, require

PACKAGE = ROOT / "src" / "replaybank"
# Each part may import only from the lines above its own.
LAYERS = [
    "__version__ _errors _native _nested",
    "_arguments _casting _optional _paths",
    "_batch _callbacks",
    "_store",
    "_sampling",
    "_recipes _targets",
    "_checkpoint",
    "_formats _recording",
    "integrations _audit",
    "_cli __init__",
    "__main__",
]
LEVELS = {part: level for level, line in enumerate(LAYERS) for part in line.split()}


def imported_parts(source, package):
    """Of imports at any depth, so those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names = [".".join(filter(None, [*base, node.module, own.name])) for own in node.names]
        for top, part, *_ in ([*name.split("."), "__init__"] for name in names):
            if top == "replaybank":
                yield part if part in LEVELS else "__init__"


def test_every_form_of_import_is_seen():
    source = (
        "import os, replaybank._cli.main\nfrom replaybank import load\nfrom . import x\n"
        "def late():\n    from .._audit import audit"
    )
    found = imported_parts(source, ("replaybank", "_store"))
    assert list(found) == ["_cli", "__init__", "_store", "_audit"]


def test_imports_run_one_way():
    upward = []
    for file in sorted(PACKAGE.rglob("*.py")):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in LEVELS, f"give {own} its place in LAYERS"
        parts = imported_parts(file.read_text(), file.relative_to(PACKAGE.parent).parent.parts)
        upward += [(str(file), p) for p in parts if p != own and LEVELS[p] >= LEVELS[own]]
    assert upward == []


@pytest.mark.parametrize("module", ["replaybank", "replaybank._cli.main"])
def test_importing_loads_only_numpy_and_the_standard_library(module):
    code = (
        f"import sys, numpy.random; before = set(sys.modules); import {module}; "
        "print(*{name.partition('.')[0] for name in sys.modules.keys() - before})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded - sys.stdlib_module_names - {"numpy", "__mp_main__"} == {"replaybank"}


def test_each_extra_names_the_package_that_it_installs():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    del extras["formats"], extras["examples"]  # bundles of the others
    assert {extra: own.partition(">")[0] for extra, (own,) in extras.items()} == PACKAGE_OF_EXTRA


def test_an_absent_package_and_a_broken_one_are_told_apart(tmp_path, monkeypatch):
    with pytest.raises(
        MissingExtraError, match="^it needs the absent.part package: pip install av$"
    ):
        require("absent.part", extra="video", purpose="it")
    (tmp_path / "broken.py").write_text("import absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtraError, match="fails to import .*'absent'"):
        require("broken", extra="video", purpose="it")
