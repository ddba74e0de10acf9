"""What inspect says of tasks, labels and info."""

import pytest
from cli.test_report import HOSTILE, Page
from helpers import buffer_of

import replaybank as rb


@pytest.fixture
def labelled(tmp_path, no_plots):
    """Writes episodes of 2, 3, 4, 2... steps with these tasks, where None is no task."""

    def write(tasks, name="data.npz", /, **info):
        buffer = buffer_of(*(2 + number % 3 for number in range(len(tasks))))
        firsts = buffer.episodes.table().first_id[[task is not None for task in tasks]]
        buffer.label(firsts, task=[task for task in tasks if task is not None])
        buffer.info.update(info)
        (rb.save if name == "checkpoint" else rb.export)(buffer, tmp_path / name)
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", ["data.npz", "data.parquet", "data-v0", "checkpoint"])
def test_episodes_and_steps_by_task(command, as_json, labelled, name):
    info = {"fps": 0.25, "robot_type": "arm", "names": {"action": ["grip"]}, "tasks": ["unused"]}
    path = labelled(["lift", "push", None, "push", "lift", "push"], name, **info)
    summary = as_json("inspect", path)[1]
    assert summary["tasks"] == [
        {"task": "push", "episodes": 3, "steps": 9},
        {"task": "lift", "episodes": 2, "steps": 5},
        {"task": None, "episodes": 1, "steps": 4},
    ]
    assert summary["info"] == info
    assert summary["labels"]["task"] == {"shape": [], "dtype": "str", "episodes": 5}
    lines = [" ".join(line.split()) for line in command("inspect", path)[1].splitlines()]
    assert lines[-3:] == ["3 9 50.0% push", "2 5 27.8% lift", "1 4 22.2% (no task)"]
    assert {"info.robot_type arm", "info.names.action grip", "labels task (in 5 episodes)"} < {
        *lines
    }
    assert "steps 18 (0:01:12 at 0.25 a second)" in lines


def test_only_the_episodes_read_are_counted_and_tasks_may_be_numbers(as_json, labelled):
    summary = as_json("inspect", labelled([7, 8, 9, 7]), "--episodes", "3,1")[1]
    assert [tuple(task.values()) for task in summary["tasks"]] == [(8, 1, 3), (7, 1, 2)]


def test_data_without_tasks_has_no_table(command, as_json, saved, rollout):
    path = saved(rollout("CartPole-v1"))
    assert as_json("inspect", path)[1]["tasks"] == []
    assert "share" not in command("inspect", path)[1]


def test_task_text_stays_text(command, as_json, labelled, tmp_path):
    words = ["把杯子\u3000叠起来", "می\u200cچیند", "$\\frac{$"]
    tasks = [HOSTILE, "\x1b[2J\x07\r\n\u202eup\ud800", *words]
    path = labelled(tasks, **{HOSTILE: tasks[1], "names": {"action": [HOSTILE]}})
    assert {task["task"] for task in as_json("inspect", path)[1]["tasks"]} == set(tasks)
    status, out, err = command("inspect", path, "--report", tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    assert (status, err) == (0, "") and HOSTILE in page.text
    for text in (out, page.text):
        assert not set("\x1b\x07\r\u202e") & set(text) and r"\x1b[2J\x07\r\n\u202eup" in text
        assert all(word in text for word in words)
    assert any(name.startswith('action "><script>') for name in page.images)
    assert "script" not in {tag for tag, _ in page.tags}
    assert all(source.startswith("data:") or not source for source in page.images.values())


def test_many_long_tasks_stay_readable(command, as_json, labelled, tmp_path, monkeypatch):
    monkeypatch.setattr("replaybank._cli.report._MOST_TASKS", 100)
    tasks = [f"{'pick up ' * 80 if n % 2 else '拿起' * 300}the cup {n}" for n in range(300)]
    path = labelled(tasks, **{f"key {n}": "long " * 99 for n in range(99)})
    assert len(as_json("inspect", path)[1]["tasks"]) == 300
    lines = command("inspect", path, "--report", tmp_path / "out.html")[1].splitlines()
    assert len(lines) < 75 and lines[-20].endswith("the cup 2")
    assert max(len(line.encode("gbk")) for line in lines[-20:]) <= 150  # two bytes for a wide one
    assert lines[-1].split()[:4] == ["281", "824", "91.6%", "(281"]
    page = Page(tmp_path / "out.html")
    assert "280 more tasks" in page.text and "(201 more tasks" in page.text
    assert page.text.count("the cup") == 99 and len(page.text) < 60_000
