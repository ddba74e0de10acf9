"""A DeviceReplay that is saved or pickled resumes with the same batches."""

import copy
import json
import os
import pickle

import numpy as np
import pytest
import torch

import replaybank as rb
from device.simulator import DEVICE, Recorder, Simulator, demonstrations, make, same, tensors
from replaybank._checkpoint import device as checkpoint
from replaybank._checkpoint import folder as folders


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(checkpoint, "_PART_BYTES", 1000)


def assert_goes_on_alike(replay, other, simulator):
    for _ in range(6):
        assert same(simulator.fill(1, replay, other).sample(7), other.sample(7))
    assert replay.to_buffer().read() == other.to_buffer().read()


@pytest.mark.parametrize("steps", [0, 2, 23])
@pytest.mark.parametrize("with_demos", [False, True])
@pytest.mark.parametrize("way", ["fresh", "used", "pickle", "deepcopy"])
def test_it_resumes_with_the_same_batches(tmp_path, steps, with_demos, way):
    options = {"n_step": 3, "demos": demonstrations() if with_demos else None, "demo_share": 0.3}
    simulator, replay, other = Simulator(), make(20, **options), make(20, seed=None, **options)
    simulator.fill(steps, replay)
    if steps:
        replay.sample(5)
    if way in ("pickle", "deepcopy"):
        other = pickle.loads(pickle.dumps(replay)) if way == "pickle" else copy.deepcopy(replay)
    else:
        Simulator(seed=1).fill(9 * (way == "used"), other)
        rb.save(replay, tmp_path)
        rb.restore(other, tmp_path)
    assert len(other) == len(replay)
    if not (steps or with_demos):
        with pytest.raises(rb.NothingToSampleError):
            other.sample(1)
    assert_goes_on_alike(replay, other, simulator)


def test_it_restores_on_the_cpu_with_keys_in_another_order_and_any_dtype(tmp_path):
    replay, other = make(), make(device="cpu")
    for target, device, order in ((replay, DEVICE, 1), (other, "cpu", -1)):
        step = tensors(Simulator(seed=order + 1, withheld=0).step(), device)
        for name in ("obs", "next_obs"):
            step[name] = {key: leaf.bfloat16() for key, leaf in list(step[name].items())[::order]}
        target.add(**step)
    rb.save(replay, tmp_path)
    expected = replay.sample(9)
    for target in (other, make(device="cpu")):
        rb.restore(target, tmp_path)
        obs = target.sample(9).obs
        assert all(torch.equal(obs[key], leaf.cpu()) for key, leaf in expected.obs.items())
        assert obs["policy"].dtype == torch.bfloat16


@pytest.fixture
def saved(tmp_path):
    rb.save(Simulator().fill(20, make()), tmp_path)
    return tmp_path


def assert_refused(path, error, message):
    replay, other, simulator = make(), make(), Simulator(seed=3)
    with pytest.raises(error, match=message):
        rb.restore(simulator.fill(2, replay, other), path)
    assert same(replay.sample(30), other.sample(30))


def test_other_settings_fields_and_kinds_are_named(saved):
    others = {"capacity": 32, "n_step": 2, "gamma": 0.5, "demos": demonstrations(), "envs": 2}
    for name, value in others.items():
        with pytest.raises(rb.InputError, match=f"{name[:4]}.* in the checkpoint, but .* target"):
            rb.restore(make(**{name: value}), saved)
    step, replay = tensors(Simulator().step()), make()
    replay.add(**{**step, "action": step["action"].double()})
    with pytest.raises(rb.InputError, match="action is torch.int64 of shape .* but torch.float64"):
        rb.restore(replay, saved)
    with pytest.raises(rb.InputError, match="kind is DeviceReplay in the checkpoint, but Buffer"):
        rb.restore(rb.Buffer(64), saved)
    with pytest.raises(rb.FormatError, match="holds a DeviceReplay"):
        rb.load(saved)
    with pytest.raises(rb.InputError, match="meta device"):
        rb.save(make(device="meta"), saved)
    assert json.loads((saved / "manifest.json").read_text())["version"] == 2
    rb.save(demonstrations(), saved)
    assert_refused(saved, rb.InputError, "kind is Buffer in the checkpoint, but DeviceReplay")


def test_damage_to_any_file_leaves_the_target_as_it_was(saved):
    files = [saved / "manifest.json", *(saved / "parts").iterdir()]
    assert len(files) > 3
    for file in files:
        data = file.read_bytes()
        file.write_bytes(data[:-1])
        assert_refused(saved, rb.FormatError, f"{file.name} is damaged")
        file.write_bytes(data)


@pytest.mark.parametrize(
    "changes",
    [
        {"chunk_rows": 0},
        {"chunk_rows": 1},
        {"chunks": []},
        {"counter": -1},
        {"dtypes": ["float32"]},
        {"dtypes": ["load", "float64", "int64"]},
        {"dtypes": ["float64", "float64", "int64"]},
        {"fields": {"dict": []}},
        {"settings": None},
        {"head": lambda head: head + 17},
        {"head": lambda head: (head + 16) % 17},
        {"flags": lambda flags: flags | 64},
        {"flags": lambda flags: np.where(flags == 1, 3, flags).astype(np.uint8)},
        {"flags": np.zeros_like},
    ],
)
def test_content_that_is_not_valid_is_refused_although_its_checksums_hold(saved, changes):
    with folders.writing(saved) as folder:
        content = folder.manifest()
        entry = content["device_replay"]
        ends = folder.get(entry["ends"])
        for name, change in changes.items():
            (ends if name in ends else entry)[name] = change(ends[name]) if name in ends else change
        entry["ends"] = folder.put(ends, False)
        parts = set(os.listdir(saved / "parts"))
        list(map(folder.get, parts))
        folder.publish(content, parts)
    assert_refused(saved, rb.FormatError, "is not valid")


def test_a_failed_save_leaves_the_previous_checkpoint(saved, monkeypatch):
    before, calls = sorted(os.listdir(saved / "parts")), iter(range(100))

    def fill_the_disk(descriptor):
        if next(calls) >= 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_the_disk)
        with pytest.raises(rb.FileAccessError, match="No space"):
            rb.save(Simulator(seed=5).fill(20, make()), saved)
    rb.restore(replay := make(), saved)
    assert same(replay.sample(30), Simulator().fill(20, make()).sample(30))
    assert sorted(os.listdir(saved / "parts")) == before


def test_a_save_in_the_middle_of_a_step_as_by_a_signal_handler_has_all_of_it(tmp_path):
    replay, simulator, count = make(8), Simulator(), iter(range(1000))

    def before(operation):
        if operation is torch.ops.aten.index_copy_.default and next(count) == 4:
            rb.save(replay, tmp_path)

    simulator.fill(3, replay)
    with Recorder(before):
        simulator.fill(1, replay)
    rb.restore(other := make(8), tmp_path)
    assert_goes_on_alike(replay, other, simulator)


def test_after_an_interrupted_restore_it_refuses_calls_until_the_next(saved):
    def before(operation):
        if operation is torch.ops.aten.copy_.default:
            raise KeyboardInterrupt

    replay = Simulator(seed=1).fill(3, make())
    with pytest.raises(KeyboardInterrupt), Recorder(before):
        rb.restore(replay, saved)
    with pytest.raises(rb.InputError, match="interrupted; restore it again"):
        replay.sample(1)
    rb.restore(replay, saved)
    assert same(replay.sample(30), Simulator().fill(20, make()).sample(30))
