"""Imports run one way, packages keep their privates, and optional packages stay optional."""

import ast
import io
import subprocess
import sys
import tomllib
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from helpers import ROOT

from replaybank import MissingExtraError
from replaybank._optional import PACKAGE_OF_EXTRA, require

PACKAGE = ROOT / "src" / "replaybank"
# Each part may import only from the lines above its own.
LAYERS = [
    "__version__ _errors _moved _native _nested _system",
    "_arguments _casting _optional _paths _process",
    "_batch _callbacks _frames",
    "_store",
    "_device _sampling",
    "_recipes _returns",
    "_checkpoint",
    "_formats _recording",
    "integrations _audit",
    "_cli __init__",
    "__main__",
]
LEVELS = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
# These faces are pickled as checkpoints, so their __reduce_ex__ imports from above.
PICKLED_FACES = {"_store/buffer.py", "_sampling/sampler.py", "_sampling/mix.py"}
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def imported_parts(source, package):
    """Of imports at any depth, so those inside functions too."""
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names = [
                ".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names
            ]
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


def sources():
    """Each file's path in the package, and its text."""
    return {file.relative_to(PACKAGE): file.read_text() for file in sorted(PACKAGE.rglob("*.py"))}


def test_imports_run_one_way():
    upward = set()
    for file, text in sources().items():
        part = file.parts[0].removesuffix(".py")
        assert part in LEVELS, f"give {part} its place in LAYERS"
        found = imported_parts(text, ("replaybank", *file.parent.parts))
        upward |= {(str(file), p) for p in found if p != part and LEVELS[p] >= LEVELS[part]}
    assert upward == {(file, "_checkpoint") for file in PICKLED_FACES}


def package_of(file):
    """Each integration counts as a package, and so does each module at the top."""
    return file.parts[: 2 if file.parts[0] == "integrations" else 1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def reaching_in(files):
    """Uses of a private attribute that the user's package does not define, and of the ring."""
    trees = {file: list(ast.walk(ast.parse(text))) for file, text in files.items()}
    defined = set()
    for file, nodes in trees.items():
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                defined.add((package_of(file), node.name))
            elif isinstance(node, ast.ClassDef):
                names = (n for line in node.body for n in ast.iter_child_nodes(line))
                defined |= {(package_of(file), n.id) for n in names if isinstance(n, ast.Name)}
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined |= {(package_of(file), node.attr)} if is_self(node.value) else set()
    faces = {"_store": "_store", "_ring": "_store", "_source": "_sampling", "_mixer": "_sampling"}
    for file, nodes in trees.items():
        package = package_of(file)
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("replaybank."):
                names = {alias.name for alias in node.names}
                if package != ("_store",) and names & {"Ring", "Gather"}:
                    yield f"{file}: the ring"
                home = package_of(Path(*node.module.split(".")[1:]))
                if home[: len(package)] != package and any(map(is_private, names)):
                    yield f"{file}: {ast.unparse(node)}"
            if not isinstance(node, ast.Attribute) or is_self(node.value):
                continue
            foreign = (package, node.attr) not in defined or (
                faces.get(node.attr, package[0]) != package[0]
            )
            is_ring = node.attr == "ring" and package != ("_store",)
            if is_ring or (is_private(node.attr) and foreign and ast.unparse(node.value) != "sys"):
                yield f"{file}: {ast.unparse(node)}"


def test_every_way_of_reaching_in_is_seen():
    files = {
        Path("_store/a.py"): "class A:\n  def _b(self, x): self._c = x._c, x._b, x.ring",
        Path("_audit/d.py"): (
            "from replaybank._native import Ring\nfrom replaybank._store.a import _e\n"
            "class D:\n  def f(self, x): self._store = x._store, x._c, x.ring, x._replace()"
        ),
    }
    assert [found.partition(": ")[2] for found in reaching_in(files)] == [
        "the ring",
        "from replaybank._store.a import _e",
        "x._store",
        "x._c",
        "x.ring",
    ]


def test_no_package_reaches_into_another_and_only_the_store_touches_the_ring():
    assert list(reaching_in(sources())) == []


def test_importing_patches_nothing_into_pickle():
    registered = ForkingPickler(io.BytesIO()).dispatch_table  # with those of copyreg
    assert not [kind for kind in registered if kind.__module__.startswith("replaybank")]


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
    names = {extra: [need.partition(">")[0] for need in needs] for extra, needs in extras.items()}
    assert names == {extra: packages.split() for extra, packages in PACKAGE_OF_EXTRA.items()}


def test_an_absent_package_and_a_broken_one_are_told_apart(tmp_path, monkeypatch):
    with pytest.raises(
        MissingExtraError, match="^it needs the absent.part package: pip install av$"
    ):
        require("absent.part", extra="video", purpose="it")
    (tmp_path / "broken.py").write_text("import absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtraError, match="fails to import .*'absent'"):
        require("broken", extra="video", purpose="it")
