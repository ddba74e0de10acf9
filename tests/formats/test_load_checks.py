"""What `load` warns of, and what it does not."""

import numpy as np
import pytest
from formats.samples import rows
from gymnasium import spaces

from replaybank import ReplayWarning, load


@pytest.mark.parametrize(
    ("arrays", "options", "said"),
    [
        (rows(6, dones=[0, 1] * 3), {}, "looks like a time limit.*time_limit=2"),
        ({"obs": [0, 1], "acts": [0, 0], "dones": [0, 1]}, {}, "no rewards"),
        (rows(2, rewards=[0, 1], timeouts=[0, 1]), {}, "cannot draw"),
        (rows(3, dones=[0, 0, 1]), {"like": (spaces.Discrete(9), spaces.Discrete(2))}, "row 2"),
        (rows(3, dones=[0, 0, 1]), {"capacity": 2}, "capacity 2 is below the 3"),
        (rows(3), {}, "one episode"),
        (rows(3, timeouts=[0, 0, 0]), {"time_limit": 2}, "ended at the limit"),
        (rows(40, terminals=np.arange(40) == 5), {}, "no timeouts.*time_limit="),
        (rows(4, terminals=[0, 1] * 2, timeouts=[0, 1] * 2), {}, "also set on every timeout"),
        (rows(3, is_terminal=[0, 1, 0]), {"time_limit": 9}, "'is_terminal' was not recognised"),
        (rows(3, dones=[0, 0, 1], time_out=[0, 0, 1]), {}, '{"truncated": "time_out"}'),
        (rows(3, is_first=[1, 0, 0]), {"time_limit": 9}, '{"episode_start": "is_first"}'),
        (rows(3, masks=[1, 1, 0]), {"time_limit": 9}, 'rename it "not_done"'),
        (rows(3, dones=[0, 0, 1], s_prime=[1, 2, 3]), {}, "'s_prime' may be the next"),
        (rows(20, next_obs=np.arange(20.0) + 2), {}, "shuffled"),
        (rows(20, next_obs=np.arange(20.0) + 1, timeouts=[0, 1] * 10), {}, "after a reset"),
        (rows(2, dones=[0, 1], notes=["a", "b"]), {}, "skipped 'notes'"),
        (rows(6, episode=[0, 0, 1, 1, 0, 0]), {}, "interleaved"),
    ],
)
def test_load_warns_of_what_it_assumed(arrays, options, said):
    with pytest.warns(ReplayWarning, match=said):
        load(arrays, **options)


def test_sound_files_that_merely_look_odd_give_no_warning():
    one_step_games = rows(4, next_obs=[9] * 4, terminated=[1] * 4, truncated=[0] * 4)
    equally_fast_wins = rows(9, dones=[0, 0, 1] * 3)
    assert len(load(one_step_games).episodes) == 4
    assert load(equally_fast_wins, time_limit=200).read().terminated.sum() == 3
