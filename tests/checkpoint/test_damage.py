import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from helpers import add_episode, buffer_of, needs_posix

from checkpoint.runs import Run
from replaybank import (
    Buffer,
    FormatError,
    InputError,
    MissingFileError,
    Mix,
    Prioritized,
    ReplayError,
    Sampler,
    Transition,
    load,
    restore,
    save,
)
from replaybank._checkpoint.layout import decode_part, encode_manifest, encode_part
from replaybank._nested import get_at


def run_of(steps):
    run = Run()
    for step in range(steps):
        run.advance(step)
    return run


@pytest.fixture
def saved(tmp_path):
    run = run_of(40)
    save(run.mix, tmp_path / "saved")
    run.advance(40)
    run.online.annotate("note", run.online.ids)
    run.demos.label(run.demos.ids[0], task="lift", context=[0.5, 1])
    run.demos.info["fps"] = 30
    save(run.mix, tmp_path / "saved")
    return tmp_path / "saved"


def content_of(folder):
    return json.loads((folder / "manifest.json").read_text())["content"]


def assert_unchanged(target):
    assert target.advance(5) == run_of(5).advance(5)


@pytest.mark.parametrize("damage", ["flipped", "cut off", "missing"])
def test_damage_to_any_file_is_named_and_leaves_the_target_alone(saved, damage):
    target, rng = run_of(5), np.random.default_rng(0)
    files = [path for path in sorted(saved.rglob("*")) if path.is_file()]
    assert len(files) > 10
    for path in files + [saved / "manifest.json"] * 100:
        whole, at = path.read_bytes(), rng.integers(path.stat().st_size)
        path.unlink()
        if damage != "missing":
            flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
            path.write_bytes(flipped if damage == "flipped" else whole[:at])
        with pytest.raises(ReplayError, match=path.name):
            restore(target.mix, saved)
        path.write_bytes(whole)
    assert_unchanged(target)


def test_a_newer_format_is_neither_read_nor_overwritten(saved):
    manifest = saved / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version":2', '"version":3'))
    for call in (restore, save):
        with pytest.raises(FormatError, match="manifest.json has format version 3.*upgrade"):
            call(Run().mix, saved)


@needs_posix
@pytest.mark.parametrize("name", ["../../outside.npz", "/etc/hostname", "..", "link"])
def test_no_name_in_a_manifest_leads_outside_its_folder(saved, name):
    content = content_of(saved)
    chunk = content["buffers"][0]["chunks"][0]
    part, outside = saved / "parts" / chunk["part"], saved.parent / "outside.npz"
    shutil.move(part, outside)
    if name == "link":
        part.symlink_to(outside)
    else:
        chunk["part"] = name
    (saved / "manifest.json").write_bytes(encode_manifest(content))
    with pytest.raises(FormatError, match="not a part|is a link"):
        restore(Run().mix, saved)
    save(Run().mix, saved)
    assert outside.exists()


def places_in(node):
    pairs = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    for key, child in list(pairs):
        yield node, key
        yield from places_in(child)


def test_a_manifest_with_a_good_checksum_and_odd_contents_gives_only_replay_errors(saved):
    content, refused = content_of(saved), 0
    for number, (node, key) in enumerate(places_in(content)):
        original, node[key] = node[key], [None, -1, "x", [], {}, 2**70, 3][number % 7]
        (saved / "manifest.json").write_bytes(encode_manifest(content))
        try:
            restore(Run().mix, saved)
        except ReplayError:
            refused += 1
        node[key] = original
    assert refused > number // 2


def test_a_part_with_a_good_checksum_and_odd_arrays_gives_only_replay_errors(saved):
    content, refused = content_of(saved), 0
    chunk = content["buffers"][1]["chunks"][0]
    arrays = decode_part(chunk["part"], (saved / "parts" / chunk["part"]).read_bytes())
    for name, array in arrays.items():
        for odd in (array.reshape(-1)[:-1], np.full_like(array, 100), np.array("x"), array[None]):
            chunk["part"], data = encode_part({**arrays, name: odd}, False)
            (saved / "parts" / chunk["part"]).write_bytes(data)
            (saved / "manifest.json").write_bytes(encode_manifest(content))
            try:
                restore((run := Run()).mix, saved)
                run.mix.sample(8)
            except ReplayError:
                refused += 1
    assert refused > 2 * len(arrays)


def with_extra():
    add_episode(buffer := Buffer(5), 0, 1, cost=1)
    return buffer


@pytest.mark.parametrize(
    ("target", "named"),
    [
        (lambda: buffer_of(5), "kind is Sampler in the checkpoint, but Buffer"),
        (lambda: Mix({"a": Sampler(Buffer(5))}), "kind is Sampler"),
        (lambda: Sampler(buffer_of(6), Prioritized()), "capacity is 5.*but 6"),
        (lambda: Sampler(buffer_of(5)), "select is Prioritized.*but Uniform"),
        (lambda: Sampler(buffer_of(5), Prioritized(alpha=1)), "select.alpha is 0.6"),
        (lambda: Sampler(buffer_of(5), Prioritized(), Transition(2, 0.9)), "view.n_step is 1"),
        (lambda: Sampler(buffer_of(5), Prioritized(), reward=1), "reward is None.*but 1.0"),
        (lambda: Sampler(with_extra(), Prioritized()), "cost is absent in the checkpoint"),
        (
            lambda: Sampler(
                Buffer(5, like=(spaces.Box(0, 1, (2,)), spaces.Discrete(2))), Prioritized()
            ),
            r"obs is float64 of shape \(\).*float32 of shape \(2,\)",
        ),
    ],
)
def test_a_target_that_does_not_match_is_refused_by_name(tmp_path, target, named):
    save(Sampler(buffer_of(5, first=500), Prioritized()), tmp_path)
    target = target()
    buffer = getattr(target, "buffer", target if isinstance(target, Buffer) else Buffer(1))
    before = buffer.read()
    with pytest.raises(InputError, match=named):
        restore(target, tmp_path)
    assert buffer.read() == before


@pytest.mark.parametrize("name", ["model.pt", "manifest.json", "parts/data.csv"])
def test_save_refuses_a_folder_that_holds_something_else(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FormatError, match=f"it holds '{name}'"):
        save(buffer_of(1), tmp_path)
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == "{}"


def test_wrong_paths_and_targets_name_the_cause(saved):
    with pytest.raises(MissingFileError, match="absent"):
        restore(Buffer(1), saved / "absent")
    with pytest.raises(ReplayError, match="manifest.json"):
        save(Buffer(1), saved / "manifest.json")
    with pytest.raises(InputError, match="target must be"):
        save(saved, Buffer(1))
    with pytest.raises(FormatError, match="several buffers"):
        load(saved)


@pytest.mark.parametrize("content", [7, "text", [1], None])
def test_a_manifest_whose_content_is_no_object_is_refused(saved, content):
    (saved / "manifest.json").write_bytes(encode_manifest(content))
    with pytest.raises(FormatError, match="not an object"):
        restore(Run().mix, saved)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("samplers", 0, "highest_mass"), float("inf")),
        (("mix", "shares", "owed", 0), float("nan")),
        (("buffers", 1, "next_episode"), 0),
    ],
)
def test_numbers_that_would_spoil_later_batches_are_refused(saved, path, value):
    content = content_of(saved)
    get_at(content, path[:-1])[path[-1]] = value
    (saved / "manifest.json").write_bytes(encode_manifest(content))
    with pytest.raises(FormatError, match="out of range|does not count"):
        restore(Run().mix, saved)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"episode_number": np.array([99])}, "episode_number is out of range"),
        ({"value": np.array(["lift"])}, "value should be 1 rows"),
        ({"value": np.full(16, 2**31, np.uint32).view("U16")}, "not Unicode"),
    ],
)
def test_a_forged_label_is_refused(saved, arrays, message):
    content, target = content_of(saved), run_of(5)
    parts = content["buffers"][0]["labels"]["task"]["parts"]
    sound = decode_part(parts[0], (saved / "parts" / parts[0]).read_bytes())
    parts[0], data = encode_part({**sound, **arrays}, False)
    (saved / "parts" / parts[0]).write_bytes(data)
    (saved / "manifest.json").write_bytes(encode_manifest(content))
    with pytest.raises(FormatError, match=message):
        restore(target.mix, saved)
    assert_unchanged(target)
