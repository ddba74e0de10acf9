"""Whether `check` tells which row's action moves the state, on scripted arms."""

import h5py
import numpy as np
import pytest
from formats.records import episode, write_rlds
from formats.samples import write_hdf5

KIND = "misaligned-actions"
CONTROLS = ("velocity", "position", "exact position", "offset")


def demonstrations(control, count=10, steps=60):
    """Each one's states and actions. The arm is noisy, lags, and does not report its speed."""
    random = np.random.default_rng(0)
    for _ in range(count):
        states, actions, target = [random.normal(size=3)], [], 0
        wish, speed = np.zeros((2, 3))
        for _ in range(steps):
            wish = 0.9 * wish + 0.03 * random.normal(size=3)
            target = (target if actions and control != "offset" else states[-1]) + wish
            actions.append(10 * wish if control == "velocity" else target)
            pull = wish if control == "velocity" else target - states[-1]
            speed = pull if control == "exact position" else 0.5 * speed + 0.3 * pull
            states.append(states[-1] + speed + 0.001 * random.normal(size=3))
        yield np.float32(states), np.float32(actions)


def flat(episodes):
    obs, actions = map(np.concatenate, zip(*episodes, strict=True))
    last = np.concatenate([np.arange(len(own)) == len(own) - 1 for _, own in episodes])
    return {"obs": obs, "actions": actions, "rewards": np.ones(len(obs)), "timeouts": last}


@pytest.mark.parametrize("control", CONTROLS)
def test_states_after_their_actions_are_found_and_those_before_are_not(check, saved, control):
    before = saved(flat([(s[:-1], a) for s, a in demonstrations(control)]), "before.npz")
    after = saved(flat([(s[1:], a) for s, a in demonstrations(control)]), "after.npz")
    finding = check(after)[KIND]
    assert (finding["severity"], finding["cure"]) == ("error", {"rows": "action-reward-obs"})
    assert KIND not in check(before) and KIND not in check(after, "--rows", "action-reward-obs")


def test_a_dummy_first_row_is_named(check, saved, following):
    padded = [(s, np.pad(a, ((1, 0), (0, 0)))) for s, a in demonstrations("velocity")]
    finding = check(path := saved(flat(padded)))[KIND]
    assert finding["advice"] == "pass rows='dummy+action-reward-obs'"
    assert KIND not in check(path, *following(finding))


def test_rows_that_were_shifted_in_error_are_found(check, saved):
    path = saved(flat([(s[:-1], a) for s, a in demonstrations("velocity")]))
    finding = check(path, "--rows", "action-reward-obs")[KIND]
    assert (finding["severity"], finding["cure"]) == ("warning", {"rows": "obs-action-reward"})


@pytest.mark.parametrize("is_regenerated", [False, True])
def test_liberos_doubt_gives_way_to_what_the_data_show(check, tmp_path, is_regenerated):
    arrays = {}
    for number, (states, actions) in enumerate(demonstrations("velocity")):
        arrays[f"data/demo_{number}/obs/ee_pos"] = states[:-1] if is_regenerated else states[1:]
        arrays[f"data/demo_{number}/actions"] = actions
    with h5py.File(path := write_hdf5(tmp_path, arrays), "a") as file:
        file["data"].attrs["bddl_file_name"] = "lift.bddl"
    expected = "ambiguous-rows" if is_regenerated else KIND
    assert check(path).keys() & {KIND, "ambiguous-rows"} == {expected}


def test_an_embedding_does_not_hide_the_state(check, tmp_path):
    def one(states, actions):
        observation = {"embedding": np.ones((60, 64), np.float32), "state": states[1:]}
        return episode(0, 60, flagged=False, observation=observation, action=actions)

    shard = [one(*both) for both in demonstrations("velocity")]
    assert check(write_rlds(tmp_path, shard))[KIND]["cure"] == {"rows": "action-reward-obs"}


def test_targets_made_from_a_noisy_state_are_not_misaligned(check, saved):
    """Each gives away the noise of the step before, as a later action would its own effect."""
    random, wishes = np.random.default_rng(0), np.sin(np.arange(1500)[:, None] * [0.05, 0.13]) / 5
    states = np.cumsum(wishes / 2 + 0.003 * random.normal(size=wishes.shape), axis=0)
    assert KIND not in check(saved(flat([(states[:-1], states[:-1] + wishes[1:])])))
