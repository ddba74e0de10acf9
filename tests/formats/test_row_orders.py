"""`rows=`. Step t of episode e has the state s = 10 e + t, action 100 + s and reward 200 + s."""

import numpy as np
import pytest
from formats.samples import ends, write_hdf5
from formats.test_after_action import as_csv

from replaybank import FormatError, InputError, ReplayWarning, load, save
from replaybank._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:the name .(discount|obs). is taken")
LENGTHS = (3, 4, 2)
SPARE = ("obs-action-reward+final", "reward-obs-action", "dummy+action-reward-obs")


def episode(order, number):
    """The rows of an episode, with -1 in the cells that mean nothing."""
    states = 10 * number + np.arange(LENGTHS[number] + 1)
    leaving, arriving = np.append(states[:-1], -1), np.append(-1, states[:-1])
    action = leaving if order.index("obs") < order.index("action") else arriving
    reward = leaving if order.index("obs") < order.index("reward") else arriving
    rows = {"obs": states, "action": 100 + action, "reward": 200 + reward, "logp": action}
    return {**rows, "discount": reward, "done": states == states[-1]}


def flat(order):
    episodes = [episode(order, number) for number in range(3)]
    return {name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]}


def assert_right(buffer, numbers=(0, 1, 2)):
    steps = buffer.read()
    states = [10 * number + t for number in numbers for t in range(LENGTHS[number])]
    assert steps.obs.tolist() == (steps.next_obs - 1).tolist() == states
    assert (steps.action - 100).tolist() == (steps.reward - 200).tolist() == states
    assert steps.logp.tolist() == steps.file_discount.tolist() == states
    assert steps.next_known.all()
    assert buffer.episodes.table().source_episode.tolist() == list(numbers)


@pytest.mark.parametrize("order", [*SPARE, "action-reward-obs"])
def test_every_order_gives_the_same_steps(saved, order):
    assert_right(load(saved(flat(order)), rows=order))
    assert_right(load(saved(flat(order)), rows=order, episodes=[2, 0]), (2, 0))


@pytest.mark.parametrize("order", [*SPARE, "action-reward-obs"])
def test_tables_and_groups_take_an_order(tmp_path, monkeypatch, order):
    monkeypatch.setattr("formats.test_after_action.ROWS", flat(order))
    assert_right(load(as_csv(tmp_path), rows=order))
    demos = {f"demo_{number}": episode(order, number) for number in range(3)}
    assert_right(load({"data": demos}, rows=order, episodes=[1, 2]), (1, 2))


@pytest.mark.parametrize("order", SPARE)
def test_the_time_limit_counts_steps_and_not_rows(order):
    found = ends(load(flat(order), rows=order, time_limit=4))
    assert found == [(3, "terminated"), (4, "truncated"), (2, "terminated")]
    unflagged = {name: rows[4:] for name, rows in flat(order).items() if name != "done"}
    with pytest.warns(ReplayWarning, match="ended at the limit"):
        assert ends(load(unflagged, rows=order, time_limit=4))[0] == (4, "truncated")


@pytest.mark.parametrize("order", SPARE)
def test_no_step_spans_a_jump_that_only_next_obs_shows(order):
    rows = flat(order)
    del rows["done"]
    assert_right(load({**rows, "next_obs": rows["obs"] + 1}, rows=order))


def test_the_flag_may_be_on_the_step_before_a_final_row():
    rows = flat(SPARE[0])
    rows |= {"episode": rows["obs"] // 10, "done": np.roll(rows["done"], -1)}
    assert ends(load(rows, rows=SPARE[0])) == [(length, "terminated") for length in LENGTHS]


@pytest.mark.parametrize(("order", "kept"), [(SPARE[0], slice(-1)), (SPARE[2], slice(1, None))])
def test_an_episode_that_lacks_the_padding_is_not_shifted(order, kept):
    demos = {f"demo_{number}": episode(order, number) for number in range(3)}
    demos["demo_1"] = {k: v if k == "obs" else v[kept] for k, v in demos["demo_1"].items()}
    assert_right(load({"data": demos}, rows=order))


def test_an_unknown_order_is_refused_with_the_known():
    with pytest.raises(InputError, match="reward-obs-action"):
        load(flat(SPARE[0]), rows="after")


def libero(folder):
    before = np.arange(4.0)[:, None]
    demo = {"obs/joints": before + 1, "robot_states": before + 1, "states": before}
    demo |= {"actions": before + 100, "rewards": [0, 0, 0, 1], "dones": [0, 0, 0, 1]}
    demo["obs/rgb"] = np.ones((4, 8, 8, 3), "u1") * np.arange(1, 5, dtype="u1")[:, None, None, None]
    arrays = {f"data/demo_0/{name}": rows for name, rows in demo.items()}
    return write_hdf5(folder, arrays, [("data", "bddl_file_name", "a.bddl")])


def test_libero_is_warned_of_and_shifted_only_when_asked(tmp_path):
    path = libero(tmp_path)
    with pytest.warns(ReplayWarning, match='LIBERO.*pass rows="action-reward-obs"'):
        assert load(path).read().obs["joints"].ravel().tolist() == [1, 2, 3, 4]
    assert len(load(path, rows="obs-action-reward")) == len(load(path, columns={"obs": "states"}))
    steps = load(path, rows="action-reward-obs").read()
    for state in (steps.obs["joints"], steps.states, steps.robot_states, steps.action - 100):
        assert state.ravel().tolist() == [1, 2, 3]
    assert steps.terminated.tolist() == steps.reward.tolist() == [0, 0, 1]


def test_a_lazy_checkpoint_keeps_the_order(tmp_path):
    save(load(libero(tmp_path), rows="action-reward-obs", lazy=True), tmp_path / "saved")
    assert load(tmp_path / "saved").read().next_obs["rgb"][:, 0, 0, 0].tolist() == [2, 3, 4]


def test_the_command_takes_the_order(tmp_path, capsys):
    path, order = str(libero(tmp_path)), ["--rows", "action-reward-obs"]
    main(["check", path])
    assert "ambiguous-rows" in capsys.readouterr().out
    main(["check", path, *order])
    assert "3 steps" in (said := capsys.readouterr().out) and "ambiguous-rows" not in said
    assert main(["convert", path, str(tmp_path / "b.npz"), *order]) == 0
    assert load(tmp_path / "b.npz").read().action.ravel().tolist() == [101, 102, 103]


@pytest.mark.parametrize("order", SPARE)
@pytest.mark.parametrize("blank", [["action"], ["reward"], ["action", "reward"]])
def test_a_table_may_leave_empty_the_cells_that_mean_nothing(tmp_path, monkeypatch, order, blank):
    rows = flat(order)
    rows |= {name: np.where(rows[name] % 100 == 99, "", rows[name].astype(str)) for name in blank}
    monkeypatch.setattr("formats.test_after_action.ROWS", rows)
    assert_right(load(as_csv(tmp_path), rows=order))
    if len(blank) == 2 and order == SPARE[2]:
        with pytest.raises(FormatError, match="its order is .dummy"):
            load(as_csv(tmp_path), rows="action-reward-obs")


@pytest.mark.parametrize(
    ("order", "actions"), [(None, [5, 6]), ("obs-action-reward", [5, 6, 7]), (SPARE[2], [6, 7])]
)
def test_a_formats_own_order_can_be_overridden(order, actions):
    rows = {"observations": [0, 1, 2], "actions": [5, 6, 7], "terminals": [0, 0, 1]}
    steps = load({**rows, "rewards": [1, 1, 1]}, format="ogbench", rows=order).read()
    assert steps.action.tolist() == actions
