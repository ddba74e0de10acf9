"""JSON Lines, and tables that are one JSON document."""

import base64
import json

import lz4.frame
import pytest

from replaybank import FormatError, ReplayWarning, load
from replaybank._formats.tables import text

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like a time limit")


ROWS = [
    {"eps_id": n, "obs": [10 * n + t, 0.5], "actions": t, "rewards": 1.5, "dones": t == 2}
    for n in range(2)
    for t in range(3)
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def columns(rows, *without):
    return {name: [row[name] for row in rows] for name in rows[0] if name not in without}


def changed(index, **members):
    return lines({**row, **members} if at == index else row for at, row in enumerate(ROWS))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / "a.json", **options).read()

    return read


BATCHES = [{"type": "SampleBatch", **columns(rows)} for rows in (ROWS[:1], ROWS[1:4], ROWS[4:])]
SAME = {
    "lines": lines(ROWS),
    "windows": lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "bom and comment": f"# run 3\n{lines(ROWS)}".encode("utf-8-sig"),
    "indented": "".join(json.dumps(row, indent=2) for row in ROWS),
    "list": json.dumps(ROWS, indent=1),
    "wrapped list": json.dumps({"version": 1, "data": ROWS}),
    "columns": json.dumps(columns(ROWS), indent=1),
    "pandas": json.dumps({name: dict(enumerate(own)) for name, own in columns(ROWS).items()}),
    "rllib batches": lines(BATCHES),
    "rllib policy": lines({"type": "MultiAgentBatch", "policy_batches": {"p": b}} for b in BATCHES),
    "episodes": lines({**columns(ROWS[n : n + 3], "eps_id"), "dones": True} for n in (0, 3)),
    "strings": lines({f" {name.upper()}": str(own) for name, own in row.items()} for row in ROWS),
    "numbered": lines(
        {"obs_1": row["obs"][1], "obs_0": row["obs"][0], **{k: row[k] for k in row if k != "obs"}}
        for row in ROWS
    ),
    "mixed": changed(4, rewards="1.5", dones=0, obs="[11, 0.5]"),
}


@pytest.mark.parametrize("kind", SAME)
@pytest.mark.parametrize("at_once", [1, 1 << 20])
def test_each_layout_gives_the_same_steps(read, monkeypatch, kind, at_once):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", at_once)
    steps = read(SAME[kind])
    found = [own.tolist() for own in (steps.obs, steps.action, steps.reward, steps.terminated)]
    assert found == list(columns(ROWS, "eps_id").values())


def test_an_episode_a_line_may_hold_its_final_observation(read):
    episodes = [
        {"observations": [n, n + 1, n + 2], "actions": [0, 1], "rewards": [0, 1], "terminated": end}
        for n, end in ((0, False), (10, True))
    ]
    steps = read(lines(episodes))
    assert steps.next_obs.tolist() == [1, 2, 11, 12] and steps.next_known.all()
    assert steps.terminated.tolist() == [0, 0, 0, 1] and steps.truncated.tolist() == [0, 1, 0, 0]


def test_objects_nest_and_what_cannot_be_stored_is_skipped(read):
    rows = [
        {**row, "obs": {"arm": {"q": row["obs"]}, "lit": True}, "info": {"path": [0] * index}}
        for index, row in enumerate(ROWS)
    ]
    with pytest.warns(ReplayWarning, match="skipped 'info.path'.*line 2"):
        steps = read(lines(rows))
    assert steps.obs["arm"]["q"][4].tolist() == [11, 0.5] and steps.obs["lit"].dtype == bool
    assert list(read(lines(rows), fields=["obs.lit"]).obs) == ["lit"]


def test_torchrl_keeps_a_steps_outcome_under_next(read):
    row = {"observation": 0, "action": 1, "done": False}
    steps = read(lines([{**row, "next": {"observation": 1, "reward": 5, "done": True}}]))
    assert (steps.next_obs[0], steps.reward[0], steps.terminated[0]) == (1, 5, True)


def test_the_nan_and_infinity_that_python_writes_are_numbers(read):
    steps = read(changed(4, obs=[float("nan"), -float("inf")]))
    assert str(steps.obs[3:5].tolist()) == "[[10.0, 0.5], [nan, -inf]]"


def test_episode_ids_beyond_64_bits_are_told_apart(read):
    rows = [{**row, "eps_id": 2**100 + row["eps_id"], "dones": False} for row in ROWS]
    assert read(lines(rows)).truncated.tolist() == [False, False, True] * 2


def test_a_broken_character_in_a_remark_does_no_harm(read):
    text = lines(ROWS).replace("}", ', "note": "\ud83d"}')
    steps = read(text.encode("utf-16", "surrogatepass"), fields=[])
    assert steps.obs.tolist() == columns(ROWS)["obs"]


PACKED = base64.b64encode(lz4.frame.compress(b"\x80\x04 never opened")).decode()
REFUSED = {
    "cut off": (lines(ROWS)[:-9], "line 6 is not valid JSON.*cut off"),
    "cut-off list": (json.dumps(ROWS)[:-1], "cut off"),
    "python": (str(ROWS[0]), "line 1 is not valid JSON"),
    "no object": (lines([*ROWS, [1, 2]]), "line 7 has '1' where an object"),
    "key twice": ('{"obs": 1, "action": 1, "obs": 2}', "'obs' comes twice"),
    "inner key twice": ('{"obs": {"a": 1, "a": 2}, "action": 1, "at": "9:30"}', "'a' comes twice"),
    "null": (changed(1, rewards=None), "'rewards' is empty in line 2"),
    "null member": (changed(1, obs=[1, None]), "line 2, where a number is missing"),
    "ragged": (changed(3, obs=[1]), r"line 4, which has shape \(1,\)"),
    "object": (changed(3, obs={"x": 1}), "line 4, which is not a number"),
    "huge": (changed(3, actions=2**63), "line 4, which does not fit"),
    "endless": ('{"obs": ' + "9" * 5000 + "}", "line 1 cannot be read"),
    "unequal": (json.dumps({**columns(ROWS), "rewards": [1, 2]}), "2 rows in line 1.*6 actions"),
    "pickled": (lines([{**BATCHES[1], "obs": PACKED}]), "pickles are never loaded"),
    "policies": (
        lines([{"type": "MultiAgentBatch", "policy_batches": {"a": {}, "b": {}}}]),
        "2 policies",
    ),
    "no rows": ("[]", "no rows"),
    "settings": ('{"lr": 0.1}', "no array is named like 'obs'"),
    **{
        f"{depth} {opener}": (
            '{"action": 1, "obs":' + f"{opener * depth}1{closer * depth}}}",
            "nested",
        )
        for depth in (20, 900, 100_000)
        for opener, closer in (("[", "]"), ('{"a":', "}"))
    },
}


@pytest.mark.parametrize("kind", REFUSED)
def test_bad_json_gets_one_line_with_its_cause(read, kind):
    content, cause = REFUSED[kind]
    with pytest.raises(FormatError, match=cause) as caught:
        read(content)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500
