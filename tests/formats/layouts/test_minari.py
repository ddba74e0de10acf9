"""Datasets that the real minari package wrote, against what its own reader gives."""

import json
import shutil

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer

from replaybank import Batch, FormatError, ReplayWarning, load
from replaybank._nested import map_leaves

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
SPACES = {
    "vector": (VECTOR, spaces.Discrete(4)),
    "image": (IMAGE, spaces.Box(-1, 1, (1,), np.float64)),
    "nested": (
        spaces.Dict(
            grey=spaces.Box(0, 255, (32, 32), np.uint8),
            grid=spaces.Box(0, 9, (2, 3, 2), np.int32),
            pair=spaces.Tuple((spaces.Discrete(3), spaces.Dict(bits=spaces.MultiBinary((2, 2))))),
        ),
        spaces.Tuple((spaces.MultiDiscrete([[2, 3], [4, 5]]), VECTOR)),
    ),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari" / "tests" / "set-v0"


def samples(space, count):
    return concatenate(
        space, [space.sample() for _ in range(count)], create_empty_array(space, count)
    )


def write(obs_space, action_space, storage="hdf5", lengths=(3, 1, 4), obs=samples, **options):
    obs_space.seed(0), action_space.seed(1)
    episodes = [
        EpisodeBuffer(
            id=number,
            observations=obs(obs_space, length + 1),
            actions=samples(action_space, length),
            rewards=[float(number)] * length,
            terminations=[False] * (length - 1) + [number % 2 == 0],
            truncations=[False] * (length - 1) + [number % 2 == 1],
            infos={"t": np.arange(length + 1)[:, None], "grid": np.ones((length + 1, 2, 2))},
        )
        for number, length in enumerate(lengths)
    ]
    return minari.create_dataset_from_buffers(
        "tests/set-v0",
        episodes,
        observation_space=obs_space,
        action_space=action_space,
        data_format=storage,
        **options,
    )


def assert_as_minari_reads(buffer, dataset):
    assert len(buffer.episodes) == dataset.total_episodes
    for ours, theirs in zip(buffer.episodes, dataset.iterate_episodes(), strict=True):
        expected = Batch(
            obs=map_leaves(lambda rows: rows[:-1], theirs.observations),
            next_obs=map_leaves(lambda rows: rows[1:], theirs.observations),
            action=theirs.actions,
            reward=theirs.rewards,
            terminated=theirs.terminations,
            truncated=theirs.truncations,
            infos=map_leaves(lambda rows: rows[1:], theirs.infos),
        )
        assert Batch({name: ours[name] for name in expected}) == expected
        assert type(ours.action) is type(theirs.actions) and ours.next_known.all()


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_it_equals_minaris_reader(root, storage, kind, jpeg):
    dataset = write(*SPACES[kind], storage, jpeg_encoding=jpeg)
    assert_as_minari_reads(load(root), dataset)
    assert_as_minari_reads(load(root, like=SPACES[kind]), dataset)


def test_it_is_found_by_id_or_by_any_of_its_paths(root):
    dataset = write(*SPACES["image"], lengths=[2] * 12)
    for path in ("tests/set-v0", root / "data", root / "data" / "main_data.hdf5"):
        assert_as_minari_reads(load(path), dataset)
    shutil.copy(root / "data" / "main_data.hdf5", root / "alone.bin")
    assert_as_minari_reads(load(root / "alone.bin"), dataset)


def test_jpegs_of_equal_length_are_decoded(root):
    dataset = write(IMAGE, VECTOR, obs=lambda space, count: np.full((count, *space.shape), 7, "u1"))
    with h5py.File(root / "data" / "main_data.hdf5") as file:
        assert file["episode_0/observations"].ndim == 2
    assert_as_minari_reads(load(root), dataset)


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_a_text_observation_is_skipped(root, storage):
    def obs(_, count):
        return {"mission": ["go"] * count, "position": samples(VECTOR, count)}

    write(spaces.Dict(mission=spaces.Text(5), position=VECTOR), VECTOR, storage, obs=obs)
    with pytest.warns(ReplayWarning, match="skipped the observation 'mission'"):
        assert set(load(root).read().obs) == {"position"}


def test_what_a_collector_recorded_replays(root):
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12))
    env.action_space.seed(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    env.create_dataset("tests/set-v0")
    replayed = gym.make("CartPole-v1", max_episode_steps=12)
    for seed, episode in enumerate(load(root, like=replayed).episodes):
        replayed.reset(seed=seed)
        steps = [replayed.step(action) for action in episode.action]
        np.testing.assert_array_equal(episode.next_obs, [step[0] for step in steps])
        assert episode.terminated.tolist() == [step[2] for step in steps]


def test_the_layout_before_metadata_json_is_read(root):
    dataset = write(*SPACES["nested"], jpeg_encoding=False)
    expected = load(root).read()
    metadata = json.loads((root / "data" / "metadata.json").read_text())
    with h5py.File(root / "data" / "main_data.hdf5", "a") as file:
        for name in ("observation_space", "action_space", "total_episodes"):
            file.attrs[name] = metadata[name]
        for episode in file.values():
            for name in ("rewards", "terminations", "truncations"):
                episode[name] = episode.pop(name)[:][:, None]
    (root / "data" / "metadata.json").unlink()
    assert load(root).read() == expected and len(expected.id) == dataset.total_steps


@pytest.mark.parametrize("kind", ["vector", "image"])
def test_a_lone_action_stored_without_its_time_axis_is_read(root, kind):
    write(*SPACES[kind])
    expected = load(root).read()
    with h5py.File(root / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/actions"] = file["episode_1"].pop("actions")[0]
    assert load(root).read() == expected


def test_a_missing_final_observation_shifts_nothing(root):
    write(*SPACES["vector"], lengths=(3, 5, 2))
    whole = load(root).episodes
    with h5py.File(root / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/observations"].resize(5, axis=0)
    with pytest.warns(ReplayWarning, match="episode_1"):
        episodes = load(root).episodes
    assert episodes[1].next_known.tolist() == [True] * 4 + [False]
    assert (episodes[0], episodes[2]) == (whole[0], whole[2])


def test_picked_episodes_are_read_without_the_others(root):
    write(*SPACES["vector"], "parquet")
    next((root / "data" / "0").glob("*.parquet")).write_bytes(b"PAR1 cut off")
    assert load(root, episodes=[2, 1]).read().reward.tolist() == [2] * 4 + [1]
    with pytest.raises(FormatError, match="damaged or cut off"):
        load(root)


def test_missing_episodes_are_noticed(root):
    write(*SPACES["vector"], "arrow")
    shutil.rmtree(root / "data" / "1")
    with pytest.raises(FormatError, match="counts 3 episodes, but 2"):
        load(root)
    with pytest.warns(ReplayWarning, match="counts 3"):
        assert len(load(root, episodes=slice(None))) == 7


def test_bytes_that_are_not_the_declared_image_are_refused(root):
    write(IMAGE, VECTOR)
    path = root / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["observation_space"] = json.dumps({"type": "Box", "shape": [210, 160, 3]})
    path.write_text(json.dumps(metadata))
    with pytest.raises(FormatError, match=r"shape \(210, 160, 3\)"):
        load(root)
