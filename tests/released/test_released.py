"""What each release saved still opens, and gives the batches that the release gave.

Never regenerate the fixtures: they stand for what users have saved.
"""

import base64
import importlib
import io
import json
import pickletools
import pkgutil
import sys
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

import replaybank as rb
from released import runs
from released.scenarios import GROUPS

# These come from pow, whose last bit differs between maths libraries.
pytestmark = pytest.mark.filterwarnings("ignore:.*long episodes come more often")

POWERS = ("weight", "priority_weight", "discount", "discounts", "gamma", "mass", "highest_mass")


def read_fixtures():
    """The files of each RELEASE/GROUP/SCENARIO, by name."""
    fixtures = {}
    for path in sorted(Path(__file__).parent.glob(f"*/{runs.ARCHIVE}")):
        with tarfile.open(path) as archive:
            for member in archive:
                group, scenario, name = member.name.split("/", 2)
                files = fixtures.setdefault(f"{path.parent.name}/{group}/{scenario}", {})
                files[name] = archive.extractfile(member).read()
    return fixtures


FIXTURES = read_fixtures()


def having(*names):
    found = [fixture for fixture, files in FIXTURES.items() if files.keys() & set(names)]
    assert found, f"no fixture has any of {names}"
    return pytest.mark.parametrize("fixture", found)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def module_of(fixture):
    group = fixture.split("/")[1]
    for package in GROUPS[group]:
        pytest.importorskip(package)
    if "shared" in fixture and sys.platform != "linux":
        pytest.skip("shared buffers need Linux")
    return importlib.import_module(f"released.scenarios.{group}")


def scenario_of(fixture):
    return module_of(fixture).SCENARIOS[PurePosixPath(fixture).name]


def unpacked(fixture):
    for name, data in FIXTURES[fixture].items():
        if not name.endswith(".json") or name.startswith("checkpoint/"):
            Path("released", name).parent.mkdir(parents=True, exist_ok=True)
            Path("released", name).write_bytes(data)
    return Path("released")


def pickles_of(fixture):
    for name, data in FIXTURES[fixture].items():
        if name.endswith(".pkl"):
            yield data
        elif name == "model.zip":
            for entry in json.loads(zipfile.ZipFile(io.BytesIO(data)).read("data")).values():
                if isinstance(entry, dict) and ":serialized:" in entry:
                    yield base64.b64decode(entry[":serialized:"])


def names_in(fixture):
    """The (module, name) pairs in a fixture's pickles, found without running them."""
    names = set()
    for data in pickles_of(fixture):
        pushed, memo = [], []
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name == "MEMOIZE":
                memo.append(pushed[-1])
            elif opcode.name != "FRAME":
                if opcode.name == "STACK_GLOBAL":
                    names.add(tuple(pushed[-2:]))
                pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return names


def skip_if_numpy_is_too_old(fixture):
    if np.lib.NumpyVersion(np.__version__) < "2.0.0" and any(
        module.startswith("numpy._core") for module, _ in names_in(fixture)
    ):
        pytest.skip("NumPy 1 cannot open the arrays that NumPy 2 pickled")


def assert_same(found, expected):
    for row, wanted in zip(found, expected, strict=False):
        if json.dumps(row) == json.dumps(wanted):  # as text, -0.0 is not 0.0, and NaN is NaN
            continue
        path, kind, _, values = wanted
        message = f"{row} is not the release's {wanted}"
        assert row[:3] == wanted[:3] and path.rpartition("/")[2] in POWERS, message
        assert "float" in kind, message
        np.testing.assert_array_max_ulp(np.float32(row[3]), np.float32(values), 1)
    assert len(found) == len(expected)


def assert_as_released(found, fixture, name):
    assert_same(found, json.loads(FIXTURES[fixture][name]))


@having("fresh.json")
def test_the_same_seed_gives_the_same_batches(fixture):
    assert_as_released(runs.fresh(scenario_of(fixture), "today"), fixture, "fresh.json")


@having("restored.json")
def test_a_checkpoint_restores(fixture):
    found = runs.restored(scenario_of(fixture), unpacked(fixture) / "checkpoint")
    assert_as_released(found, fixture, "restored.json")


@having("loaded.json")
def test_a_checkpoint_loads_as_data(fixture):
    assert_as_released(runs.loaded(unpacked(fixture) / "checkpoint"), fixture, "loaded.json")


@having("unpickled.json")
def test_a_pickle_opens(fixture):
    skip_if_numpy_is_too_old(fixture)
    found = runs.unpickled(scenario_of(fixture), FIXTURES[fixture]["subject.pkl"])
    assert_as_released(found, fixture, "unpickled.json")


@having("model.zip")
def test_an_sb3_model_and_its_replay_buffer_load(fixture):
    skip_if_numpy_is_too_old(fixture)
    found = module_of(fixture).resume_model(fixture.partition("model_")[2], unpacked(fixture))
    assert_as_released(runs.described(found), fixture, "resumed.json")


@having("restored.json")
def test_format_1_is_still_what_is_written(fixture):
    """The one addition is the label that `load` gives, under a key that the release ignores."""
    runs.start(scenario_of(fixture), "today")
    manifest = json.loads(Path("today/manifest.json").read_text())
    labels = [entry.pop("labels") for entry in manifest["content"]["buffers"] if "labels" in entry]
    assert all(list(names) == ["source_episode"] for names in labels)
    Path("today/manifest.json").write_text(json.dumps(manifest))
    assert_same(runs.stored("today"), runs.stored(unpacked(fixture) / "checkpoint"))


@having("subject.pkl", "model.zip")
def test_the_names_in_pickles_resolve(fixture):
    module_of(fixture)
    names = [pair for pair in names_in(fixture) if pair[0].partition(".")[0] == "replaybank"]
    assert names or fixture.endswith("state_dict")
    for module, name in names:
        found = pkgutil.resolve_name(f"{module}:{name}")
        assert found is getattr(rb, name) if name in rb.__all__ else callable(found)
