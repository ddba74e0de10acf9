import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from replaybank._audit import motion
from replaybank._audit.audit import audit
from replaybank._audit.source import AuditedData
from replaybank._audit.survey import survey_of

PENDULUM = "Pendulum-v1"


def alarms(findings):
    return {
        kind: finding["severity"]
        for kind, finding in findings.items()
        if finding["severity"] != "note"
    }


@pytest.fixture
def assert_cured(check, saved, following):
    def run(arrays, kind, severity, *options):
        path = saved(arrays)
        finding = check(path, *options)[kind]
        assert finding["severity"] == severity
        after = check(path, *options, *following(finding))
        assert kind not in after and "error" not in alarms(after).values()
        return finding

    return run


@pytest.mark.parametrize("without", [(), ("next_obs",)])
@pytest.mark.parametrize(
    ("name", "episodes"),
    [
        *(("CartPole-v1", 100), (PENDULUM, 12), ("Acrobot-v1", 4), ("MountainCar-v0", 10)),
        *(("MountainCarContinuous-v0", 3), ("FrozenLake-v1", 400), ("Blackjack-v1", 500)),
        (next(name for name in gym.registry if name.startswith("Taxi")), 10),
    ],
)
def test_clean_rollouts_raise_no_alarm(check, saved, rollout, name, episodes, without):
    path = saved(rollout(name, episodes, without=without))
    assert alarms(check(path)) == {}
    if name != "Blackjack-v1":  # whose tuples were saved as rows of one array
        assert alarms(check(path, "--env", name)) == {}


@pytest.mark.parametrize(("name", "episodes"), [("CartPole-v1", 100), ("Blackjack-v1", 500)])
def test_dones_are_no_alarm_where_episodes_always_terminate(check, saved, rollout, name, episodes):
    arrays = rollout(name, episodes, without=("truncated", "next_obs"))
    arrays["dones"] = arrays.pop("terminated")
    assert alarms(check(saved(arrays))) == {}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({"dones": "ended"}, ()),
        ({"terminals": "ended"}, ()),
        ({"terminals": "ended", "timeouts": "truncated"}, ()),
        ({"Terminated": "ended", "truncated": "truncated"}, ()),
        ({"terminated": "ended"}, ("--time-limit", 20)),
        ({"terminations": "ended", "truncations": "never"}, ("--time-limit", 20)),
    ],
)
def test_timeouts_stored_as_terminals(assert_cured, rollout, flags, options):
    arrays = rollout("CartPole-v1", 40, limit=20)
    terminated, truncated = arrays.pop("terminated"), arrays.pop("truncated")
    columns = {"ended": terminated | truncated, "truncated": truncated, "never": truncated * 0}
    arrays |= {name: columns[meaning] for name, meaning in flags.items()}
    finding = assert_cured(arrays, "timeout-as-terminal", "error", *options)
    assert finding["row"] == np.argmax(truncated)
    assert finding["episode"] == terminated[: finding["row"]].sum()


def test_jumps_are_found_exactly_with_next_obs(check, saved, rollout):
    arrays = rollout(PENDULUM)
    arrays["truncated"][599] = False
    finding = check(saved(arrays))["unflagged-jump"]
    assert (finding["severity"], finding["episode"], finding["row"]) == ("warning", 2, 599)


@pytest.mark.parametrize(
    ("name", "limit"), [(PENDULUM, 200), ("MountainCar-v0", 200), ("CartPole-v1", 20)]
)
def test_missing_timeouts_are_found_from_step_sizes(assert_cured, rollout, name, limit):
    arrays = rollout(name, 30, limit=limit, without=("next_obs", "truncated"))
    assert assert_cured(arrays, "unflagged-jump", "error")["cure"] == {"time_limit": limit}


def test_irregular_resets_with_no_flags_at_all(check, saved, rollout):
    arrays = rollout("CartPole-v1", 100)
    finding = check(saved({name: arrays[name] for name in ("obs", "actions")}))["unflagged-jump"]
    assert finding["severity"] == "error" and arrays["terminated"][finding["row"]]


def test_advice_that_would_not_work_is_not_given(check, saved, rollout):
    arrays = rollout(PENDULUM, without=("next_obs", "truncated"))
    finding = check(saved({**arrays, "episode": np.arange(2400) // 800}))["unflagged-jump"]
    assert finding["severity"] == "error" and finding["cure"] is None


def test_one_lost_flag_is_found_from_step_sizes(check, saved, rollout):
    arrays = rollout("MountainCar-v0", 10, without=("next_obs",))
    position = arrays["obs"][:, 0]
    row = 199 + 200 * np.argmax(
        np.abs(arrays["obs"][199:-1:200, 1]) * np.abs(np.diff(position)[199::200])
    )
    arrays["truncated"][row] = False
    assert check(saved(arrays))["unflagged-jump"]["row"] == row


@pytest.mark.parametrize("without", [(), ("next_obs",)])
def test_flags_with_no_reset(assert_cured, rollout, without):
    arrays = rollout(PENDULUM, without=without)
    arrays["terminated"][70::200] = True
    assert assert_cured(arrays, "flag-without-reset", "error")["row"] == 70


@pytest.mark.parametrize("without", [(), ("next_obs",)])
def test_runs_of_flags(assert_cured, rollout, without):
    arrays = rollout(PENDULUM, without=without)
    arrays["terminated"] = np.isin(np.arange(2400) % 200, range(150, 155))
    assert assert_cured(arrays, "run-of-flags", "error")["row"] == 150


def test_final_observations_taken_after_the_reset(assert_cured, rollout):
    arrays = rollout(PENDULUM)
    arrays["next_obs"] = np.roll(arrays["obs"], -1, axis=0)
    assert assert_cured(arrays, "final-observation-after-reset", "error")["row"] == 199


@pytest.mark.parametrize(
    ("column", "field", "value"),
    [
        *(("obs", "obs", np.nan), ("actions", "action", np.inf), ("rewards", "reward", np.nan)),
        *(
            ("next_obs", "next_obs", -np.inf),
            ("rewards", "reward", 1e300),
            ("cost", "cost", np.nan),
        ),
    ],
)
def test_values_that_are_not_finite(assert_cured, rollout, column, field, value):
    arrays = {**rollout(PENDULUM), "cost": np.ones(2400)}
    row = 600 if column == "obs" else 799
    arrays[column][row] = value
    finding = assert_cured(arrays, "not-finite", "warning" if field == "cost" else "error")
    assert (finding["field"], finding["episode"], finding["row"]) == (field, 3, row)


@pytest.mark.parametrize(("name", "episodes"), [(PENDULUM, 12), ("FrozenLake-v1", 400)])
def test_a_dataset_merged_with_itself(check, saved, following, rollout, name, episodes):
    twice = {key: np.concatenate([rows, rows]) for key, rows in rollout(name, episodes).items()}
    path = saved(twice)
    finding = check(path)["duplicate-episodes"]
    assert max(finding["cure"]["episodes"]) < episodes or name != PENDULUM
    assert "duplicate-episodes" not in check(path, *following(finding))


def test_an_unflagged_tail(assert_cured, rollout):
    arrays = {name: values[:2250] for name, values in rollout(PENDULUM).items()}
    assert assert_cured(arrays, "unflagged-tail", "note")["episode"] == 11


def test_episodes_longer_than_the_limit(assert_cured, rollout):
    arrays = rollout(PENDULUM, 3, limit=250)
    assert assert_cured(arrays, "longer-than-limit", "warning", "--env", PENDULUM)["row"] == 200


def test_constants_and_rewards(check, saved, rollout):
    arrays = rollout(PENDULUM, without=("next_obs",))
    arrays["obs"][:, 1] = 3
    findings = check(saved({**arrays, "rewards": np.zeros(2400)}))
    assert "1 of its 3 dimensions (1)" in findings["constant-dimension"]["message"]
    assert "12 of 12 episodes" in findings["missing-final-observation"]["message"]
    assert alarms(findings) == {"zero-rewards": "warning"}
    del arrays["rewards"]
    findings = check(saved({**arrays, "actions": np.ones(2400)}))
    assert alarms(findings) == {"missing-rewards": "warning", "constant-dimension": "warning"}
    assert findings["missing-rewards"]["advice"].startswith("name them with columns=")


@pytest.mark.parametrize(
    ("columns", "change", "kind", "field"),
    [
        (["actions"], lambda a: a / 2, "wrong-scale", "action"),
        (["actions"], lambda a: a * 2, "outside-space", "action"),
        (["obs", "next_obs"], lambda a: a * 3, "outside-space", "obs"),
        (["obs", "next_obs"], lambda a: a[:, :2], "space-mismatch", None),
    ],
)
def test_values_against_the_spaces(check, saved, rollout, columns, change, kind, field):
    arrays = rollout(PENDULUM)
    path = saved(arrays | {name: change(arrays[name]) for name in columns})
    findings = check(path, "--env", PENDULUM)
    assert alarms(findings) == {kind: "error"} and findings[kind]["field"] == field
    assert alarms(check(path)) == {}


def findings_of(arrays, **options):
    return audit(survey_of(AuditedData(arrays, options)))


def test_images_divided_by_255():
    pixels = np.random.default_rng(0).integers(256, size=(30, 16, 16, 3), dtype=np.uint8)
    steps = {"actions": np.arange(30) % 2, "rewards": np.ones(30), "dones": np.arange(30) == 29}
    like = (spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2))
    for obs, kinds in ((pixels, set()), (pixels / 255, {"wrong-scale", "space-mismatch"})):
        found = findings_of({"obs": obs, **steps}, like=like)
        assert {finding.kind for finding in found if finding.severity != "note"} == kinds


@pytest.mark.parametrize("name", [PENDULUM, "CartPole-v1", "MountainCar-v0"])
def test_states_recorded_after_their_actions(check, saved, rollout, name):
    arrays = rollout(name, 30)
    arrays["obs"] = arrays.pop("next_obs")
    assert alarms(check(saved(arrays))) == {"misaligned-actions": "error"}


def test_a_controller_that_gives_its_state_away_is_not_misaligned():
    state, random = np.zeros((3000, 1)), np.random.default_rng(0)
    for t in range(2999):
        state[t + 1] = 0.5 * state[t] + random.normal()
    steps = {"obs": state, "actions": -0.5 * state, "rewards": np.ones(3000)}
    assert "misaligned-actions" not in [finding.kind for finding in findings_of(steps)]


def test_the_findings_do_not_depend_on_how_the_data_is_split(rollout, monkeypatch):
    arrays = rollout(PENDULUM, 6, limit=50)
    arrays = {name: np.concatenate([rows, rows[:120]]) for name, rows in arrays.items()}
    arrays["truncated"][149], arrays["actions"][222] = False, np.nan
    whole = findings_of(arrays, like=gym.make(PENDULUM))
    assert {"unflagged-jump", "not-finite", "duplicate-episodes"} <= {
        finding.kind for finding in whole
    }
    for size in (1, 1000):
        monkeypatch.setattr("replaybank._formats.arrays._CHUNK_BYTES", size)
        monkeypatch.setattr(motion, "_BLOCK_STEPS", 130)
        assert findings_of(arrays, like=gym.make(PENDULUM)) == whole


@pytest.mark.parametrize("columns", [{"obs": "s"}, {"obs.arm": "s"}])
def test_states_after_actions_are_cured_under_the_files_own_names(rollout, columns):
    arrays = rollout(PENDULUM, without=("obs",))
    arrays["s"] = arrays.pop("next_obs")

    def errors(**options):
        findings = audit(survey_of(AuditedData(arrays, options)))
        return [finding for finding in findings if finding.severity == "error"]

    (finding,) = errors(columns=columns)
    assert finding.kind == "misaligned-actions" and errors(**finding.cure) == []


def test_leaving_out_a_spoilt_extra_keeps_a_renamed_one(assert_cured, rollout):
    arrays = {**rollout(PENDULUM), "id": np.arange(2400), "cost": np.full(2400, np.nan)}
    assert assert_cured(arrays, "not-finite", "warning")["cure"] == {"fields": ["id"]}


def test_what_a_reader_assumed_is_a_finding_with_its_advice(check, tmp_path):
    (tmp_path / "a.csv").write_text("t,obs,action,reward,x\n0,0,0,1,\n1,1,0,1,1\n5,2,0,1,1\n")
    findings = check(tmp_path / "a.csv")
    assert findings["missing-rows"]["advice"].endswith('columns={"t": None}')
    assert [findings[k]["severity"] for k in ("missing-rows", "empty-cells")] == ["warning", "note"]
