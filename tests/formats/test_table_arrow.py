"""Tables in Parquet and Arrow files."""

import numpy as np
import pytest

from replaybank import FormatError, load

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore:.*looks like a time limit")


OBS = [[0.0, 1.0], [1.0, 1.0], [10.0, 2.0], [11.0, 2.0]]
REST = {"Action": [0, 1, 2, 3], "reward": [0.0, 1.0, 0.0, 1.0], "done": [False, True] * 2}


def write(path, columns):
    parquet.write_table(pa.table(columns), path, row_group_size=3)
    return path


@pytest.mark.parametrize(
    "own",
    [
        {"obs": OBS, "__index_level_0__": [5, 6, 7, 8]},
        {"obs": list(map(str, OBS)), "episode": ["b", "b", "a", "a"]},
        {"obs_1": [1, 1, 2, 2], "obs_0": np.float32([0, 1, 10, 11])},
        {"obs_1": ["1", "1", "2", "2"], "obs_0": [0, 1, 10, 11]},
    ],
)
def test_vectors_as_lists_text_or_columns(tmp_path, own):
    steps = load(write(tmp_path / "a", {**own, **REST})).read()
    assert steps.obs.tolist() == OBS and steps.terminated.tolist() == REST["done"]
    assert len(list(steps)) == 8


def test_an_arrow_stream_is_a_table_too(tmp_path):
    table = pa.table({"obs": OBS, **REST})
    with pa.ipc.new_stream(tmp_path / "a", table.schema) as writer:
        writer.write_table(table)
    assert load(tmp_path / "a", episodes=[1]).read().obs.tolist() == OBS[2:]


def test_structs_keep_their_names_shapes_and_dtypes(tmp_path):
    kind = pa.struct(
        {"image": pa.list_(pa.list_(pa.uint8(), 2), 1), "x0": pa.int8(), "x1": pa.int8()}
    )
    obs = pa.array([{"image": [[t, 7]], "x0": t, "x1": 0} for t in range(3)], kind)
    columns = {"obs": obs[:2], "action": [0, 1], "reward": [1, 1], "next_obs": obs[1:]}
    flags = {"terminated": [False] * 2, "truncated": [False, True], "next_known": [True, False]}
    extras = {"episode": [0, 0], "q0": [1, 2], "q1": [3, 4]}
    steps = load(write(tmp_path / "a", {**columns, **flags, **extras})).read()
    assert steps.obs["image"].tolist() == [[[0, 7]], [[1, 7]]]
    assert steps.obs["image"].dtype == np.uint8 and steps.obs["x0"].dtype == np.int8
    assert steps.next_known.tolist() == [True, False] and steps.q1.tolist() == [3, 4]


def test_nulls_mark_final_observations_and_are_otherwise_refused(tmp_path):
    columns = {"episode": [0, 0, 1, 1], "obs": OBS, "action": [1, None] * 2}
    path = write(tmp_path / "a", {**columns, "reward": [0.5, None] * 2, "note": list("abcd")})
    assert load(path).read().next_obs.tolist() == OBS[1::2]
    assert load(path).episodes.table().note.tolist() == ["a", "c"]  # each episode has one step
    with pytest.raises(FormatError, match="'reward' is empty in row 3"):
        load(write(tmp_path / "a", {"obs": OBS, **REST, "reward": [0.0, 1.0, 0.0, None]}))


def test_shards_share_the_widest_dtype_and_must_be_whole(tmp_path):
    write(tmp_path / "9.parquet", {"obs": OBS, **REST})
    last = write(tmp_path / "10.parquet", {"obs": OBS, **REST, "Action": [0.5] * 4})
    assert load(tmp_path).read().action.tolist() == [0, 1, 2, 3, *[0.5] * 4]
    last.write_bytes(last.read_bytes()[:-20])
    with pytest.raises(FormatError, match="10.parquet.*cut off"):
        load(tmp_path)


def test_a_column_of_tensors_keeps_their_shape(tmp_path):
    images = np.arange(24.0).reshape(4, 2, 3)
    columns = {"obs": pa.FixedShapeTensorArray.from_numpy_ndarray(images), **REST}
    assert load(write(tmp_path / "a", columns)).read().obs.tolist() == images.tolist()
