import gc
import os
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from helpers import needs_posix
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from replaybank import (
    Buffer,
    FileAccessError,
    InputError,
    OutOfMemoryError,
    ReplayWarning,
    Sampler,
    Sequence,
    Transition,
    load,
    record,
)
from replaybank._nested import map_leaves
from replaybank._store import storage

OPTIONS = [{}, {"compress": True}]


class Pictures(gym.Env):
    """Short episodes of noise, which end in either way."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        ending = self.np_random.integers(14)
        return self.observation_space.sample(), 1.0, ending == 0, ending == 1, {}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8, seed=0)


def assert_same_as_plain(buffer, plain):
    assert buffer.read() == plain.read()
    for view in (Transition(3, 0.9, one_step=True), Sequence(5, burn_in=2, pad="edge")):
        assert Sampler(buffer, view=view, seed=0).sample(64) == Sampler(
            plain, view=view, seed=0
        ).sample(64)


def play(env, steps):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_gymnasiums_stacks_come_back_byte_for_byte(padding, options):
    env = FrameStackObservation(Pictures(image(20, 20)), 4, padding_type=padding)
    buffer, plain = Buffer(200, like=env, frame_stack=4, **options), Buffer(200, like=env)
    play(record(record(env, buffer), plain), 700)
    assert_same_as_plain(buffer, plain)
    assert buffer.nbytes < 0.65 * plain.nbytes


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("space", "order", "frame_stack"),
    [
        (image(20, 20, 1), "last", 4),
        (image(20, 20, 3), "last", (4, -1)),
        (image(3, 20, 20), "first", 4),
        (spaces.Box(-1, 1, (5,)), "last", 4),
        (spaces.Dict(a=image(20, 20, 3), b=spaces.Box(-1, 1, (5,))), "last", {"a": (4, 2)}),
    ],
)
def test_stable_baselines_stacks_come_back_byte_for_byte(space, order, frame_stack, options):
    envs = VecFrameStack(DummyVecEnv([lambda: Pictures(space)] * 3), 4, order)
    buffer, plain = (
        Buffer(100, like=envs, frame_stack=frame_stack, **options),
        Buffer(100, like=envs),
    )
    envs.seed(0)
    obs = envs.reset()
    for _ in range(100):
        returned, rewards, dones, infos = envs.step(np.zeros(3, int))
        next_obs = map_leaves(np.copy, returned)
        for member in np.flatnonzero(dones):
            final = infos[member]["terminal_observation"]
            map_leaves(lambda rows, row, at=member: rows.__setitem__(at, row), next_obs, final)
        for target in (buffer, plain):
            target.add_vector(obs, [0] * 3, rewards, next_obs, [False] * 3, dones)
        obs = map_leaves(np.copy, returned)
    assert_same_as_plain(buffer, plain)
    assert buffer.nbytes < plain.nbytes


def test_a_new_episodes_first_stack_is_the_one_given():
    buffer = Buffer(9, frame_stack=2)
    buffer.add([1, 1], 0, 0, [1, 2], False, True)
    buffer.add([7, 7], 0, 0, [7, 8], True, False)
    assert (buffer.read().obs.tolist(), buffer.read().next_obs.tolist()) == (
        [[1, 1], [7, 7]],
        [[1, 2], [7, 8]],
    )


def test_an_episode_of_stacks_has_one_terminal_transition():
    stacks = np.maximum(np.arange(9)[:, None] + np.arange(-3, 1), 0)
    buffer, last = Buffer(9, frame_stack=4), np.arange(8) == 7
    buffer.extend(stacks[:-1], np.zeros(8), np.zeros(8), stacks[1:], last, last & False)
    rows = Sampler(buffer).read(buffer.ids)
    assert (
        rows.terminated.sum() == 1
        and (rows.obs == stacks[:-1]).all()
        and (rows.next_obs == stacks[1:]).all()
    )


def test_stacks_on_the_wrong_axis_are_still_right_but_warned_of():
    env = FrameStackObservation(Pictures(image(20, 20)), 4)
    buffer, plain = Buffer(50, frame_stack=(4, 1)), Buffer(50)
    with pytest.warns(ReplayWarning, match="stored whole"):
        play(record(record(env, plain), buffer), 100)
    assert_same_as_plain(buffer, plain)


def test_real_atari_frames_take_a_frame_a_step_or_a_small_part_of_one():
    gym.register_envs(pytest.importorskip("ale_py"))
    env = FrameStackObservation(AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1)), 4)
    plain, stacked = Buffer(1000), Buffer(1000, frame_stack=4)
    packed = Buffer(1000, frame_stack=4, compress=True)
    play(record(record(record(env, plain), stacked), packed), 2500)
    assert_same_as_plain(stacked, plain)
    assert_same_as_plain(packed, plain)
    assert stacked.nbytes / 1000 < 7500 and packed.nbytes / 1000 < 600


def test_a_compressed_extra_field_can_be_updated_without_growing():
    buffer, rng = Buffer(20, compress=True), np.random.default_rng(0)
    for t in range(20):
        buffer.add(t, 0, 0, t + 1, False, False, mask_image=np.zeros(1000, np.uint8))
    expected, sizes = buffer.read().mask_image, []
    for _ in range(2000):
        row = rng.integers(20)
        expected[row] = rng.integers(2, size=1000) * (rng.random(1000) < rng.random())
        buffer.update(row, mask_image=expected[row])
        sizes.append(buffer.nbytes)
    assert (buffer.read().mask_image == expected).all() and sizes[-1] < 1.5 * sizes[500]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frame_stack": 3}, r"shape \(4, 20, 20\), which is not 3 frames"),
        ({"frame_stack": (4, 3)}, "along axis 3"),
        ({"frame_stack": {"pixels": 4}}, "names 'pixels'"),
        ({"frame_stack": 0}, "at least 1"),
        ({"frame_stack": (4, 0, 1)}, r"\(count, axis\)"),
        ({"compress": "lz4"}, "True or False"),
        ({"directory": 3}, "directory"),
    ],
)
def test_bad_options_are_refused(options, named):
    with pytest.raises(InputError, match=named):
        Buffer(9, like=(image(4, 20, 20), spaces.Discrete(2)), **options)


def test_a_buffer_that_cannot_fit_says_so_with_its_size_and_the_cures(monkeypatch, tmp_path):
    like = (image(84, 84, 9), spaces.Discrete(2))
    monkeypatch.setattr(storage, "memory_limit", lambda: 16e9)
    with pytest.raises(
        OutOfMemoryError, match="21.2 GB of memory.*16.0 GB.*compress=True.*directory="
    ):
        Buffer(1_000_000, like=like, frame_stack=3)
    late = Buffer(1_000_000)
    with pytest.raises(OutOfMemoryError, match="63.5 GB.*frame_stack="):
        late.add(like[0].sample(), 0, 0, like[0].sample(), False, False)
    assert len(late) == len(Buffer(1_000_000, like=like, compress=True)) == 0
    with pytest.raises(FileAccessError, match="GB of disk, but .* has only"):
        Buffer(2_000_000_000, like=like, directory=tmp_path)
    assert not list(tmp_path.iterdir())


def test_files_are_scratch_space_beside_whatever_else_is_there(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    buffers = [Buffer(1000, directory=tmp_path) for _ in range(2)]
    for number, buffer in enumerate(buffers):
        buffer.add(np.full(100, number), 0, 0, np.ones(100, int), True, False)
        buffer.annotate("note", [number])
    assert [(own.read().obs.max(), own.read().note) for own in buffers] == [(0, 0), (1, 1)]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 2 * 800_000
    del buffers, buffer
    gc.collect()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]
    with pytest.raises(FileAccessError, match="notes.txt"):
        Buffer(9, directory=tmp_path / "notes.txt")


def test_a_forked_child_can_read_loaded_files_but_not_ones_still_written(tmp_path):
    arrays = {"obs": [0, 1], "acts": [0], "rews": [1], "dones": [1]}
    sealed, writable = (
        load(arrays, directory=tmp_path),
        load(arrays, capacity=9, directory=tmp_path),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        child = os.fork()
    if child == 0:
        try:
            sealed.read()
            writable.read()
        except InputError as error:
            os._exit(7 if "forked" in str(error) and len(sealed) == 1 else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and len(writable) == 1


CAPPED = """
import resource, sys, numpy as np, h5py, replaybank as rb
folder, cap = sys.argv[1], 256 << 20
steps, frame = 4 * cap // 65536, np.ones((1, 256, 256), np.uint8)
with h5py.File(folder + "/images.h5", "w") as file:
    rows = np.arange(steps)
    file.update(actions=rows, rewards=np.ones(steps), timeouts=rows % 100 == 99)
    images = file.create_dataset("observations", (steps, 256, 256), np.uint8)
    for t in range(steps):
        images[t : t + 1] = frame * np.uint8(t % 251)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
try:
    rb.load(folder + "/images.h5")
    sys.exit("the cap does not bind")
except rb.OutOfMemoryError as error:
    assert "directory=" in str(error)
buffer = rb.load(folder + "/images.h5", directory=folder)
assert buffer.nbytes >= 4 * cap
sampler = rb.Sampler(buffer, rb.Prioritized(), rb.Transition(3, 0.9))
for _ in range(50):
    batch = sampler.sample(32)
    assert (batch.obs == (batch.action % 251)[:, None, None]).all()
"""


@needs_posix
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="a sanitizer's own mappings pass any cap")
def test_a_gigabyte_of_images_loads_to_disk_under_a_quarter_of_that_in_private_memory(tmp_path):
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    (tmp_path / "images.h5").unlink()
    assert result.returncode == 0, result.stderr
