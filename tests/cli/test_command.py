import os
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import h5py
import numpy as np
import pytest

import replaybank as rb
from replaybank._cli import commands

HOSTILE = "\x1b[2J\x07\n\u202ename"


def assert_agrees(summary, buffer):
    steps = buffer.read()
    lengths = [episode.size for episode in buffer.episodes]
    returns = [episode.reward.sum(dtype=np.float64) for episode in buffer.episodes]
    assert (summary["steps"], summary["episodes"]) == (len(buffer), len(lengths))
    for name, values in (("lengths", lengths), ("returns", returns)):
        measures = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
        assert summary[name] == pytest.approx({key: f(values) for key, f in measures.items()})
    ends = summary["ends"]
    assert (ends["terminated"], ends["truncated"]) == (
        steps.terminated.sum(),
        steps.truncated.sum(),
    )
    assert ends["without_final_observation"] == (~steps.next_known).sum()
    for name in ("obs", "action"):
        field, values = summary["fields"][name], steps[name]
        assert (field["shape"], field["dtype"]) == (list(values.shape[1:]), values.dtype.name)
        expected = [values.min(), values.mean(dtype=np.float64), values.max()]
        assert [field["min"], field["mean"], field["max"]] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::replaybank.ReplayWarning")
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("", {}),
        ("--time-limit 20", {"time_limit": 20}),
        ("--env CartPole-v1", {"like": gym.make("CartPole-v1")}),
        ("--episodes 2:9", {"episodes": slice(2, 9)}),
        ("--episodes 4,1 --format flat", {"episodes": [4, 1]}),
        (
            "--columns next_obs=None obs=obs[0:2]",
            {"columns": {"next_obs": None, "obs": "obs[0:2]"}},
        ),
    ],
)
def test_inspect_agrees_with_load(as_json, saved, rollout, arguments, options):
    arrays = rollout("CartPole-v1", 40, limit=20)
    arrays["dones"] = arrays.pop("terminated") | arrays.pop("truncated")
    arrays["dones"][np.flatnonzero(arrays["dones"])[5]] = False
    path = saved(arrays | {name: arrays[name].astype(float) for name in ("obs", "next_obs")})
    status, summary = as_json("inspect", path, *arguments.split())
    assert status == 0
    assert_agrees(summary, rb.load(path, **options))


def recorded(capacity, **options):
    buffer = rb.Buffer(capacity, **options)
    envs = rb.record(gym.make_vec("CartPole-v1", 3, "sync"), buffer)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(200):
        envs.step(envs.action_space.sample())
    return buffer


@pytest.mark.parametrize("compress", [False, True])
def test_a_checkpoints_streams_are_sorted_into_episodes(as_json, check, tmp_path, compress):
    rb.save(recorded(1000, compress=compress), tmp_path / "saved")
    assert_agrees(as_json("inspect", tmp_path / "saved")[1], rb.load(tmp_path / "saved"))
    assert check(tmp_path / "saved", "--env", "CartPole-v1") == {}


def test_checkpoints_that_have_evicted_steps_or_have_none(check, command, tmp_path):
    rb.save(recorded(300), tmp_path / "full")
    assert list(check(tmp_path / "full")) == ["partial-episodes"]
    rb.save(rb.Buffer(5), tmp_path / "new")
    assert list(check(tmp_path / "new")) == ["empty"]
    assert command("inspect", tmp_path / "new", "--report", tmp_path / "new.html")[0] == 0


def test_the_text_says_what_the_json_does(command, saved, rollout):
    arrays = rollout("Pendulum-v1", without=("terminated",))
    arrays["dones"] = arrays.pop("truncated")
    status, out, err = command("inspect", saved(arrays))
    assert (status, err) == (0, "") and "2,400" in out and "12 terminated, 0 truncated" in out
    status, out, err = command("check", saved(arrays))
    assert (status, err) == (1, "") and "pass time_limit=200" in out
    assert "error: timeout-as-terminal (field terminated, episode 0, row 199)" in out


def test_json_has_no_nan(as_json, saved):
    path = saved({name: np.full(3, np.nan) for name in ("obs", "actions", "rewards")})
    summary = as_json("inspect", path)[1]
    assert summary["returns"] is None and summary["fields"]["obs"]["mean"] is None


@pytest.mark.parametrize("name", ["inspect", "check"])
def test_control_characters_do_not_reach_the_terminal(command, saved, rollout, name):
    stem = HOSTILE[-5:] if sys.platform == "win32" else HOSTILE  # which refuses the rest in a path
    path = saved({**rollout("Pendulum-v1"), HOSTILE: np.full(2400, np.nan)}, f"{stem}.npz")
    for text in (command(name, path)[1], command(name, path, "--columns", "obs=none")[2]):
        assert ascii(HOSTILE)[1:-1] in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["inspect", "check"])
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        *(("absent.npz", "absent.npz"), ("cut.npz", "cut.npz"), ("empty", "empty")),
        ("data.npz --env Nowhere-v0", "--env Nowhere-v0"),
        ("data.npz --columns obs", "OURS=THEIRS"),
        ("data.npz --time-limit 0", "at least 1"),
        ("data.npz --episodes 99", "12 episodes"),
        ("data.npz --format tape", "tape"),
        ("", "PATH"),
    ],
)
def test_a_failure_is_one_line(command, saved, rollout, monkeypatch, name, arguments, said):
    path = saved(rollout("Pendulum-v1"))
    monkeypatch.chdir(path.parent)
    path.with_name("cut.npz").write_bytes(path.read_bytes()[:9000])
    path.with_name("empty").touch()
    status, out, err = command(name, *arguments.split(), "--json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err and "unexpected" not in err


def test_an_interrupt_is_one_line(command, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(commands, "survey_of", interrupted)
    assert command("check", "data") == (130, "", "replaybank: error: interrupted\n")


def test_a_closed_pipe_ends_it_quietly(saved, rollout):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "replaybank", "inspect", saved(rollout("Pendulum-v1"))]
    done = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_images_are_streamed(check, tmp_path):
    with h5py.File(tmp_path / "images.hdf5", "w") as file:
        file.create_dataset("obs", (4000, 128, 128, 3), np.uint8, chunks=(10, 128, 128, 3))
        file.update(actions=np.arange(4000), rewards=np.ones(4000), dones=np.arange(4000) == 3999)
    tracemalloc.start()
    findings = check(tmp_path / "images.hdf5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings["constant-dimension"]["severity"] == "warning"
    assert peak < 4000 * 128 * 128 * 3 / 4
