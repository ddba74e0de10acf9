"""A new format takes two short functions and one registration."""

import json

import numpy as np
import pytest

from replaybank import FormatError, ReplayWarning, load
from replaybank._cli.main import main
from replaybank._formats import registry
from replaybank._formats.episodes import EpisodeList


def is_logbook(container, options):
    return container.folder is not None and (container.folder / "logbook.txt").is_file()


def read_logbook(container, options):
    """A folder with an .npz for each run, and a text file that lists them."""
    runs = (container.folder / "logbook.txt").read_text().split()
    return EpisodeList(
        ids=runs,
        arrays=lambda at: container.open(container.folder / f"{runs[at]}.npz").arrays,
        names={"obs": "seen", "action": "did", "reward": "got", "terminated": "won"},
        splits={"latest": lambda: [len(runs) - 1]},
        details={"version": "1"},
    )


@pytest.fixture
def logbook(tmp_path, monkeypatch):
    """Run k has k + 2 steps from the observation 10 k, and only the second is won."""
    added = registry.Format("logbook", is_logbook, read_logbook)
    monkeypatch.setattr(registry, "FORMATS", [added, *registry.FORMATS])
    folder = tmp_path / "logbook"
    folder.mkdir()
    (folder / "logbook.txt").write_text("mon tue wed")
    for number, run in enumerate(("mon", "tue", "wed")):
        seen = 10 * number + np.arange(number + 3)
        did, won = seen[:-1], seen[1:] == 13
        np.savez(folder / run, seen=seen, did=did, got=did / 2, won=won, fuel=-did, wind=did)
    return folder


def test_load_detects_it_and_keeps_its_episodes(logbook):
    episodes = load(logbook, time_limit=9).episodes
    assert [e.next_obs.tolist() for e in episodes] == [[1, 2], [11, 12, 13], [21, 22, 23, 24]]
    assert [e.terminated[-1] for e in episodes] == [False, True, False]
    assert all((e.reward == e.action / 2).all() and (e.fuel == -e.obs).all() for e in episodes)


def test_it_takes_the_options_of_load_and_opens_only_the_picked_episodes(logbook):
    (logbook / "tue.npz").write_bytes(b"PK")
    steps = load(logbook, format="logbook", episodes=[2, 0], fields=["fuel"]).read()
    assert steps.obs.tolist() == [20, 21, 22, 23, 0, 1] and "fuel" in steps and "wind" not in steps
    steps = load(logbook, episodes="latest", columns={"action": "fuel"}).read()
    assert steps.action.tolist() == [-20, -21, -22, -23]
    with pytest.raises(FormatError, match="cannot load .*logbook: the zip file is damaged"):
        load(logbook)


def test_the_commands_take_it(logbook, tmp_path, capsys):
    assert main(["inspect", str(logbook), "--json", "--episodes", "1:", "--fields", "wind"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["format"], summary["details"]) == ("logbook", {"version": "1"})
    assert (summary["episodes"], summary["steps"]) == (2, 7)
    assert list(summary["fields"]) == ["obs", "action", "reward", "wind"]
    assert main(["check", str(logbook), "--format", "logbook"]) == 0
    assert "logbook, 9 steps, 3 episodes" in capsys.readouterr().out
    assert main(["convert", str(logbook), str(tmp_path / "all.npz")]) == 0
    assert np.load(tmp_path / "all.npz")["actions"].tolist() == [0, 1, 10, 11, 12, 20, 21, 22, 23]


def test_a_formats_names_come_before_the_usual_ones():
    episode = {"observations": [0, 1, 2], "actions": [0, 1], "rewards": [1, 2], "reward": [7, 7]}
    with pytest.warns(ReplayWarning, match="loaded as 'file_reward'"):
        steps = load({"episode_0": episode}).read()
    assert (steps.reward.tolist(), steps.file_reward.tolist()) == ([1, 2], [7, 7])


def test_a_member_that_columns_takes_leaves_the_formats_field():
    obs = {"arm": [0, 1], "goal": [5, 5]}
    demo = {"obs": obs, "actions": [0, 1], "rewards": [1, 0]}
    steps = load({"data": {"demo_0": demo}}, columns={"target": "obs.goal"}).read()
    assert list(steps.obs) == ["arm"] and steps.target.tolist() == [5, 5]


def test_data_of_another_format_than_the_one_named_is_refused(logbook):
    with pytest.raises(FormatError, match="not laid out as 'logbook'; leave out format="):
        load(logbook / "mon.npz", format="logbook")
