"""DrQ's and Dreamer's files. The action at the observation x is 100 + x, and earns 200 + x."""

import numpy as np
import pytest
from formats.samples import ends

from replaybank import FormatError, ReplayWarning, load

STAMP, NONE = "20240102T030405", "0" * 22


def rows(start, steps, *, led_here, terminal=False):
    x = start + np.arange(steps + 1.0)
    first, last = x == x[0], x == x[-1]
    action = (99 + x) * ~first if led_here else (100 + x) * ~last
    image = np.zeros((len(x), 8, 8, 3), np.uint8) + np.uint8(x)[:, None, None, None]
    flags = {"is_first": first, "is_last": last, "is_terminal": last & terminal}
    return {"x": x, "image": image, "action": action, "reward": (199 + x) * ~first, **flags}


def stream(*episodes):
    return {name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]}


def assert_steps(buffer, *starts):
    steps, x = buffer.read(), [x for episode in starts for x in episode]
    assert [episode.size for episode in buffer.episodes] == list(map(len, starts))
    assert (steps.action.ravel() - 100).tolist() == (steps.reward - 200).tolist() == x
    assert steps.next_known.all()
    for obs, shift in ((steps.obs, 0), (steps.next_obs, 1)):
        for part in obs.values() if isinstance(obs, dict) else [obs]:
            assert (part.reshape(len(x), -1)[:, 0] - shift).tolist() == x


def drq(start, steps, last_discount=1):
    r = rows(start, steps, led_here=True)
    arrays = {"observation": r["image"], "action": r["action"][:, None], "physics": r["x"]}
    discount = np.where(r["is_last"], last_discount, 1.0)
    return arrays | {"reward": r["reward"][:, None], "discount": discount[:, None]}


@pytest.mark.parametrize("lazy", [False, True])
def test_drq_loses_its_dummy_row_and_ends_by_its_discount(tmp_path, lazy):
    np.savez_compressed(tmp_path / f"{STAMP}_9_4", **drq(0, 4))
    np.savez_compressed(tmp_path / f"{STAMP}_10_2", **drq(10, 2, 0))
    buffer = load(tmp_path, lazy=lazy)
    assert_steps(buffer, [0, 1, 2, 3], [10, 11])
    assert ends(buffer) == [(4, "truncated"), (2, "terminated")]
    assert buffer.read().physics.tolist() == [0, 1, 2, 3, 10, 11]
    assert buffer.read().file_discount.ravel().tolist() == [1, 1, 1, 1, 1, 0]
    assert_steps(load(tmp_path / f"{STAMP}_9_4.npz", lazy=lazy), [0, 1, 2, 3])


def test_a_renamed_drq_episode_is_warned_of_and_can_be_overridden(saved):
    with pytest.warns(ReplayWarning, match='DrQ-v2.*pass rows="obs-action-reward"'):
        assert_steps(load(saved(drq(0, 4))), [0, 1, 2, 3])
    assert_steps(load(saved(drq(0, 4)), rows="dummy+action-reward-obs"), [0, 1, 2, 3])
    steps = load(saved(drq(0, 4)), rows="obs-action-reward").read()
    assert steps.action.ravel().tolist() == [0, 100, 101, 102, 103]


@pytest.mark.parametrize("lacks", [(), ("is_last",), ("is_first", "is_last", "is_terminal")])
def test_dreamer_2_its_ports_and_dreamer_1(tmp_path, lacks):
    for number, terminal in enumerate((True, False)):
        arrays = rows(10 * number, 3, led_here=True, terminal=terminal)
        arrays |= {"discount": 1.0 - arrays["is_terminal"], "logprob": -arrays["action"]}
        kept = {name: array for name, array in arrays.items() if name not in lacks}
        np.savez_compressed(tmp_path / f"{STAMP}-{number}f3a-4", **kept)
    buffer = load(tmp_path)
    assert_steps(buffer, [0, 1, 2], [10, 11, 12])
    assert ends(buffer) == [(3, "terminated"), (3, "truncated")]
    steps = buffer.read()
    assert list(steps.obs) == ["x", "image"] and (steps.logprob == -steps.action).all()


def test_a_name_that_the_rows_contradict_is_warned_of(tmp_path):
    np.savez(tmp_path / f"{STAMP}-f3a-4", **rows(0, 3, led_here=False))
    with pytest.warns(ReplayWarning, match='pass rows="reward-obs-action"'):
        load(tmp_path)
    assert_steps(load(tmp_path, rows="reward-obs-action"), [0, 1, 2])


@pytest.mark.parametrize("led_here", [False, True])
def test_an_unnamed_stream_is_judged_by_its_zeros_with_a_warning(saved, led_here):
    path = saved(stream(rows(0, 3, led_here=led_here), rows(10, 2, led_here=led_here, terminal=1)))
    with pytest.warns(ReplayWarning, match="DreamerV3.*DreamerV2.*pass rows="):
        buffer = load(path)
    assert_steps(buffer, [0, 1, 2], [10, 11])
    assert ends(buffer) == [(3, "truncated"), (2, "terminated")]


def chunk(folder, time, name, successor, arrays, start, stop, size=None):
    part = {key: array[start:stop] for key, array in arrays.items()}
    part |= {"stepid": np.ones((stop - start, 20), np.uint8), "dyn/deter": part["x"]}
    if size:  # as the version of 2023 leaves the rest unwritten
        part = {key: np.resize(array, (size, *array.shape[1:])) for key, array in part.items()}
    path = folder / f"{STAMP}F{time:06}-{name}-{successor}-{stop - start}.npz"
    np.savez_compressed(path, **part)
    return path


def chunks(folder):
    """Two workers' streams, whose chunks take turns. The first has lost its start."""
    one = stream(*(rows(x, n, led_here=False, terminal=x == 10) for x, n in ((0, 3), (10, 7))))
    other = stream(rows(50, 2, led_here=False), rows(60, 5, led_here=False))
    return [
        chunk(folder, 1, "a", "b", one, 1, 6),
        chunk(folder, 2, "x", "y", other, 0, 3),
        chunk(folder, 3, "b", "c", one, 6, 9),
        chunk(folder, 4, "y", "z", other, 3, 7),
        chunk(folder, 5, "c", NONE, one, 9, 12),
    ]


@pytest.mark.parametrize("lazy", [False, True])
def test_episodes_run_across_chunks_by_their_successors(tmp_path, lazy):
    paths = chunks(tmp_path)
    buffer = load(tmp_path, lazy=lazy)
    assert_steps(buffer, [1, 2], range(10, 17), [50, 51], [60, 61, 62])
    assert buffer.episodes.table().terminated.tolist() == [False, True, False, False]
    steps = buffer.read()
    assert (steps.dyn["deter"] == steps.obs["x"]).all() and "stepid" not in steps
    assert_steps(load(tmp_path, episodes=[3, 1], lazy=lazy), [60, 61, 62], range(10, 17))
    assert_steps(load(paths[0], lazy=lazy), [1, 2], [10])


def test_no_step_spans_a_chunk_that_is_absent_or_cut_off(tmp_path):
    middle = chunks(tmp_path)[2]
    middle.write_bytes(middle.read_bytes()[:300])
    with pytest.raises(FormatError, match=f"{middle.name}.*cut off.*episodes="):
        load(tmp_path)
    assert_steps(load(tmp_path, episodes=[1, 3]), [10], [15, 16])
    middle.unlink()
    assert_steps(load(tmp_path), [1, 2], [10], [50, 51], [60, 61, 62], [15, 16])


def test_chunks_of_2023_are_read_once_and_only_as_far_as_they_were_written(tmp_path):
    arrays = rows(0, 9, led_here=False)
    chunk(tmp_path, 1, "a", NONE, arrays, 0, 3, size=6)
    chunk(tmp_path, 1, "a", "b", arrays, 0, 6, size=6)
    chunk(tmp_path, 2, "b", NONE, arrays, 6, 8, size=6)
    assert_steps(load(tmp_path), range(7))


def test_steps_that_merely_have_dreamers_flags_as_extras_stay_as_they_are():
    arrays = {"obs": [0, 1], "action": [5, 6], "reward": [1, 2], "terminated": [0, 1]}
    steps = load({**arrays, "truncated": [0, 0], "is_first": [1, 0], "is_last": [0, 1]}).read()
    assert (steps.action.tolist(), steps.is_first.tolist()) == ([5, 6], [1, 0])
