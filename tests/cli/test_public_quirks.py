"""`check` on other people's files: the quirks that their manifest lists, and no other alarm."""

import pytest
from helpers import public_set

NO_FINALS = {"missing-final-observation": "note"}
UNREWARDED = {**NO_FINALS, "missing-rewards": "warning"}
CAPPED = {"timeout-as-terminal": "error"}
QUIRKS = {
    "d4rl/maze2d-umaze": {
        **{"flag-without-reset": "error", "run-of-flags": "error", "zero-rewards": "warning"},
        **{"no-timeouts": "note", "unflagged-tail": "note", **NO_FINALS},
    },
    "d4rl/pushball-expert-5k": CAPPED,
    "minari/door-human-v2": {"longer-than-limit": "warning"},
    "d3rlpy/cartpole-v1": {"flags-inside-episodes": "note", "unflagged-tail": "note", **NO_FINALS},
    "d3rlpy/pendulum-v1": NO_FINALS,
    "robomimic/robosuite-lift": {"simulator-states": "warning", **UNREWARDED},
    "imitation/cartpole-npz": {"skipped": "note", **CAPPED},
    "imitation/pendulum-npz": {"skipped": "note", **CAPPED},
    "sb2-gail/cartpole": {"no-terminations": "warning", **NO_FINALS},
    "sb2-gail/pendulum": NO_FINALS,
    "flat-npz/cartpole-imitation-2019": {"unflagged-jump": "warning", "unflagged-tail": "note"},
    "episode-arrays/fetch-pickplace-td3fd": {},
    "episode-arrays/mountaincar-human": {
        **{"misaligned-actions": "error", "discrete-actions-as-floats": "note", **UNREWARDED}
    },
    "lerobot/g1-v21": {"missing-video": "error", **UNREWARDED},
    "zarr/pusht-cchi-v7": UNREWARDED,
    "rllib/cartpole-rows-jsonl": {},
    "rllib/cartpole-parquet": CAPPED,
    "csv/acrobot-coach": CAPPED,
}


@pytest.mark.parametrize("name", QUIRKS)
def test_the_quirks_are_reported(as_json, name):
    path, truth = public_set(name)
    columns = ["--columns", "obs=array[0:2]", "action=array[2]"] * ("mountaincar" in name)
    status, result = as_json("check", path, *columns)
    assert (result["steps"], result["episodes"]) == (truth["steps"], truth["episodes"])
    found = {(finding["kind"], finding["severity"]) for finding in result["findings"]}
    assert found >= QUIRKS[name].items()
    assert {severity for _, severity in found - QUIRKS[name].items()} <= {"note"}
    assert status == ("error" in QUIRKS[name].values())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("d4rl/maze2d-umaze", ""),
        ("imitation/cartpole-npz", ""),
        ("episode-arrays/mountaincar-human", "--columns obs=array[0:2] action=array[2]"),
    ],
)
def test_following_the_first_errors_cure_leaves_no_error(as_json, following, name, options):
    path, _ = public_set(name)
    first = as_json("check", path, *options.split())[1]["findings"][0]
    assert as_json("check", path, *options.split(), *following(first))[0] == 0
