import copy
import sys

import jax
import numpy as np
import pytest
import torch

import replaybank
from replaybank import Batch, Buffer, InputError, MissingExtraError, Sampler, Transition


@pytest.fixture
def batch():
    buffer = Buffer(10)
    for t in range(5):
        buffer.add({"x": [t, t]}, 0.5, t, {"x": [t + 1, t + 1]}, False, False)
    return Sampler(buffer, view=Transition(2, 0.5, one_step=True)).read([0, 1, 2, 3])


def test_it_is_a_mapping_with_attributes(batch):
    assert batch["reward"] is batch.reward
    assert dict(batch).keys() == {
        *("obs", "action", "reward", "next_obs", "terminated", "truncated"),
        *("id", "discount", "one_step"),
    }
    assert batch.size == 4 and "weight" not in batch and "obs.x: int64[4, 2]" in repr(batch)
    with pytest.raises(AttributeError, match="Prioritized"):
        _ = batch.weight
    assert copy.deepcopy(batch) == batch != batch[:2]


@pytest.mark.parametrize("rows", [slice(None, None, 2), [0, 2], np.array([1, 0, 1, 0], bool)])
def test_rows_are_picked_from_every_leaf(batch, rows):
    picked = batch[rows]
    assert picked.obs["x"][:, 0].tolist() == picked.one_step.reward.tolist() == [0, 2]
    assert picked.obs["x"].flags.c_contiguous


def test_to_torch_shares_memory_and_keeps_ids_numpy(batch):
    tensors = batch.to_torch("cpu")
    assert tensors.obs["x"].data_ptr() == batch.obs["x"].ctypes.data
    assert tensors.one_step.terminated.dtype == torch.bool
    assert isinstance(tensors.id, np.ndarray) and tensors[1:].size == 3
    assert batch.to_torch("meta").reward.device.type == "meta"


def test_to_jax_keeps_ids_whole(batch):
    batch.id += 2**40
    arrays = batch.to_jax()
    assert isinstance(arrays.one_step.reward, jax.Array)
    assert arrays.obs["x"].tolist() == batch.obs["x"].tolist() and arrays.id[0] == 2**40
    with pytest.raises(InputError, match="32 bits"):
        Batch(seed=np.array([2**40])).to_jax()


def test_a_missing_framework_gives_the_install_command(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match="pip install torch"):
        batch.to_torch()


def test_every_error_is_a_replay_error_and_a_built_in():
    errors = [getattr(replaybank, name) for name in replaybank.__all__ if name.endswith("Error")]
    errors.remove(replaybank.ReplayError)
    assert errors
    for error in errors:
        assert issubclass(error, replaybank.ReplayError)
        assert issubclass(error, (ValueError, OSError, ImportError, MemoryError, RuntimeError))


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_torch_casts_only_floats(batch, device, dtype):
    batch.id += 2**40
    batch.task, batch.weight = np.array(list("abcd")), np.ones(4, np.float32)
    tensors = batch.to_torch(device, dtype=dtype)
    assert {tensors.action.dtype, tensors.weight.dtype, tensors.one_step.reward.dtype} == {dtype}
    assert (tensors.obs["x"].dtype, tensors.terminated.dtype) == (torch.int64, torch.bool)
    assert tensors.id.tolist() == batch.id.tolist() and tensors.task is batch.task
    assert tensors.action.is_meta if device else tensors.action.tolist() == [0.5] * 4


@pytest.mark.parametrize("dtype", [torch.int64, np.float32, "float32"])
def test_to_torch_takes_only_a_float_dtype_of_pytorch(batch, dtype):
    with pytest.raises(InputError, match="like torch.float32"):
        batch.to_torch(dtype=dtype)


def test_a_device_without_doubles_never_sees_one_given_a_dtype(batch, monkeypatch):
    def to(tensor, target, to=torch.Tensor.to):
        if target == "meta" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return to(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", to)
    with pytest.raises(InputError, match="cannot hold action.*dtype=torch.float32"):
        batch.to_torch("meta")
    assert batch.to_torch("meta", torch.float32).action.is_meta
