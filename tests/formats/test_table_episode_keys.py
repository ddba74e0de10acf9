"""Which rows of a table, or of a folder of them, make an episode."""

import numpy as np
import pytest
from helpers import public_data

from replaybank import FormatError, ReplayWarning, load
from replaybank._formats import arrays as lazy_arrays

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like a time limit")


def step(episode, t, length=3, **others):
    """Its observation, 100 * episode + t, shows where it belongs."""
    obs = 100 * episode + t
    return {
        **{"episode": episode, "step": t, "env_id": episode % 2, "obs": obs, "next_obs": obs + 1},
        **{"action": obs, "reward": 1, "done": int(t == length - 1), **others},
    }


def episode(number, length=3, **others):
    return [step(number, t, length, **others) for t in range(length)]


def write(path, names, rows):
    names = ["obs", "action", "reward", *names.split()]
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    path.write_text("".join(",".join(line) + "\n" for line in lines))
    return path


def observations(buffer):
    steps = buffer.read()
    assert (steps.action == steps.obs).all()
    assert (steps.next_obs == steps.obs + 1)[steps.next_known].all()
    return [episode.obs.tolist() for episode in buffer.episodes]


def final(number, t=3, **others):
    return {"episode": number, "obs": 100 * number + t, **others}


TWO = [[0, 1, 2], [100, 101, 102]]
IN_TURN = [step(number, t) for t in range(3) for number in range(2)]
IN_BLOCKS = [step(number, t, 6) for ts in ((0, 1, 2), (3, 4, 5)) for number in (0, 1) for t in ts]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize(
    "names", ["episode done", "done", "step done", "step next_obs", "next_obs"]
)
def test_any_one_key_finds_the_episodes(path, names):
    assert observations(load(write(path, names, episode(0) + episode(1)))) == TWO


def test_a_counter_shows_an_end_that_has_no_flag(path):
    buffer = load(write(path, "step done", episode(0, done=0) + episode(1)))
    assert observations(buffer) == TWO
    assert [member.terminated[-1] for member in buffer.episodes] == [False, True]


def test_a_table_with_no_key_is_one_episode_and_says_so(path):
    with pytest.warns(ReplayWarning, match="nothing marks where episodes end"):
        assert observations(load(write(path, "", episode(0)))) == TWO[:1]


@pytest.mark.parametrize("names", [("run-b", "run-a"), (2**70, 2**70 + 1), ("1.1", "1.10")])
def test_episode_names_are_told_apart_exactly(path, names):
    rows = episode(0, **{"ep": names[0]}) + episode(1, **{"ep": names[1]})
    assert observations(load(write(path, "ep next_obs", rows), episodes=[1])) == TWO[1:]


@pytest.mark.parametrize("names", ["episode done", "episode step done", "env_id done"])
@pytest.mark.parametrize("in_memory", [8, 1 << 20])
def test_rows_that_take_turns_are_sorted_into_episodes(path, monkeypatch, names, in_memory):
    monkeypatch.setattr(lazy_arrays, "_BYTES_AT_ONCE", in_memory)
    with pytest.warns(ReplayWarning, match="from line 3; they were sorted"):
        assert observations(load(write(path, names, IN_TURN))) == TWO


@pytest.mark.parametrize("names", ["episode step done", "episode next_obs"])
def test_blocks_are_joined_on_evidence(path, names):
    with pytest.warns(ReplayWarning, match="sorted"):
        buffer = load(write(path, names, IN_BLOCKS))
    assert observations(buffer) == [list(range(6)), list(range(100, 106))]


def test_a_name_that_comes_back_is_not_joined_without_evidence(path):
    rows = episode(0, done=0) + episode(1) + [{**row, "episode": 0} for row in episode(2)]
    expected = [*TWO, [200, 201, 202]]
    with pytest.warns(ReplayWarning, match="comes back in line 8"):
        assert observations(load(write(path, "episode done", rows))) == expected
    for names in ("episode step done", "episode next_obs"):
        assert observations(load(write(path, names, rows))) == expected


def test_shuffled_rows_are_sorted_by_episode_and_counter_or_refused(path):
    rows = np.random.default_rng(0).permutation(episode(0, 20) + episode(1, 20))
    with pytest.warns(ReplayWarning, match="sorted"):
        found = observations(load(write(path, "episode step done", rows)))
    assert sorted(found) == [list(range(20)), list(range(100, 120))]
    with pytest.warns(ReplayWarning, match="sorted into"), pytest.warns(match="as if shuffled"):
        observations(load(write(path, "episode next_obs", rows)))
    for jumbled in (rows, IN_TURN):
        with pytest.raises(FormatError, match="'step' goes from.*shuffled or interleaved"):
            load(write(path, "step done", jumbled))


def test_a_missing_row_is_not_bridged(path):
    write(path, "episode step done", [row for row in episode(0, 6) if row["step"] != 3])
    with pytest.warns(ReplayWarning, match="from 2 to 4 in line 5"):
        assert observations(load(path)) == [[0, 1, 2], [4, 5]]
    assert len(load(path, columns={"step": None}).episodes) == 1


@pytest.mark.parametrize("names", ["episode done", "done", "episode step done"])
@pytest.mark.parametrize("on_final_row", [False, True])
def test_a_row_with_no_action_holds_the_final_observation(path, names, on_final_row):
    early, late = ({"done": 0}, {"done": 1}) if on_final_row else ({}, {})
    rows = [*episode(0, **early), final(0, **late), *episode(1, **early), final(1, **late)]
    buffer = load(write(path, names, [*rows, final(2, 0)]))
    assert observations(buffer) == TWO and buffer.read().next_known.all()
    assert buffer.read().terminated.tolist() == [False, False, True] * 2


def test_a_table_may_begin_each_episode_with_its_first_observation(path):
    after = [[{**row, "obs": row["next_obs"]} for row in episode(number)] for number in (0, 1)]
    rows = [final(0, 0), *after[0], final(1, 0), *after[1]]
    assert observations(load(write(path, "episode done", rows))) == TWO
    with pytest.raises(FormatError, match="the one in line 6 does not"):
        load(write(path, "episode done", [final(0, 0), *after[0], *after[1]]))


def test_a_row_with_no_action_inside_an_episode_is_refused(path):
    with pytest.raises(FormatError, match="line 3 has neither an action nor a reward"):
        load(write(path, "episode", [step(0, 0), final(0, 1), step(0, 2)]))


def test_an_empty_next_obs_is_unknown_only_at_an_end(path):
    rows = [step(0, 0), step(0, 1), step(0, 2, next_obs="")]
    assert load(write(path, "next_obs done", rows)).read().next_known.tolist() == [1, 1, 0]
    with pytest.raises(FormatError, match="'next_obs' is empty in line 2"):
        load(write(path, "next_obs done", [step(0, 0, next_obs=""), *rows[1:]]))


@pytest.mark.parametrize("names", ["episode done", "done", "step done", "next_obs"])
def test_episodes_span_shards_in_natural_order(tmp_path, names):
    rows = [row for number in range(8) for row in episode(number)]
    for index in range(12):
        write(tmp_path / f"part-{index}.csv", names, rows[2 * index : 2 * index + 2])
    for other in ("_SUCCESS", ".part-0.csv", "README.md", "metadata.json", "~$part-1.csv"):
        (tmp_path / other).write_text('{"shard": false}')
    assert observations(load(tmp_path)) == [[100 * n + t for t in range(3)] for n in range(8)]


def test_files_that_may_each_be_an_episode_are_not_joined(tmp_path):
    write(tmp_path / "1.csv", "done", episode(0, done=0))
    write(tmp_path / "2.csv", "done", episode(1))
    with pytest.warns(ReplayWarning, match="line 2 of '2.csv'.*each file"):
        assert observations(load(tmp_path)) == TWO
    with pytest.warns(ReplayWarning, match="each file"):
        assert observations(load(tmp_path, time_limit=2)) == [[0, 1], [2], [100, 101], [102]]


def test_files_may_each_number_their_episodes_from_zero(tmp_path):
    for file in range(2):
        rows = [{**row, "episode": n} for n in range(2) for row in episode(2 * file + n, done=0)]
        write(tmp_path / f"{file}.csv", "episode done", rows)
    assert observations(load(tmp_path)) == [[100 * n + t for t in range(3)] for n in range(4)]


def test_shards_that_disagree(tmp_path):
    write(tmp_path / "1.csv", "done step", episode(0))
    write(tmp_path / "2.csv", "done", episode(1))
    with pytest.warns(ReplayWarning, match="skipped 'step', which is missing from '2.csv'"):
        assert observations(load(tmp_path)) == TWO
    write(tmp_path / "3.csv", "done", episode(2, obs="[1 2]"))
    with pytest.raises(FormatError, match=r"line 2 of '3.csv' which has shape \(2,\)"):
        load(tmp_path)
    write(tmp_path / "3.csv", "", episode(2))
    with pytest.raises(FormatError, match="'done' is missing from '3.csv'"):
        load(tmp_path)
    (tmp_path / "3.csv").write_text("")
    with pytest.raises(FormatError, match="in '3.csv', the file is empty"):
        load(tmp_path)


def test_a_folder_of_two_formats_or_none_is_refused(tmp_path):
    with pytest.raises(FormatError, match="folder with no tables"):
        load(tmp_path)
    write(tmp_path / "a.csv", "done", episode(0))
    (tmp_path / "a.jsonl").write_text('{"obs": 0, "action": 0}')
    with pytest.raises(FormatError, match="different formats"):
        load(tmp_path)
    assert observations(load(tmp_path, format="csv")) == TWO[:1]


@pytest.mark.filterwarnings("ignore:skipped 'episode_name'", "ignore:the name 't' is taken")
@pytest.mark.parametrize(
    ("name", "limit", "counts"),
    [
        ("csv/acrobot-coach/acrobot_dataset.csv", 500, (30, 9804, -9787, 83, 17)),
        ("rllib/cartpole-rows-jsonl/1_000000_000000.json", None, (3, 102, 102, 56, 3)),
        ("rllib/cartpole-parquet", 200, (21, 4137, 4137, 200, 1)),
    ],
)
def test_public_tables(name, limit, counts):
    if "parquet" in name:
        pytest.importorskip("pyarrow")
    buffer = load(public_data(name), time_limit=limit)
    steps, episodes = buffer.read(), buffer.episodes
    first = len(episodes[0].reward)
    assert (len(episodes), len(buffer), steps.reward.sum(), first, steps.terminated.sum()) == counts
    assert steps.next_known.all()
