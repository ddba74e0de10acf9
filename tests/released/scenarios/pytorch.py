"""The PyTorch dataset and the TorchRL buffer."""

import numpy as np
import torch
from tensordict import TensorDict

import replaybank as rb
from released.scenarios import Scenario, value
from released.scenarios.core import FULL, filled, loaded
from replaybank.integrations.torch import ReplayDataset
from replaybank.integrations.torchrl import TensorDictReplay


def dataset(make_source):
    def build(seed):
        return ReplayDataset(make_source(seed), 5, batches=2, device="cpu")

    return Scenario(build, lambda batches, turn: list(batches), before=1, after=2)


def collected(turn):
    """Three steps of two environments."""
    count = 3 * turn + torch.arange(3) + torch.tensor([[0], [2]])
    at = (count + count // 5 * 3 + torch.tensor([[0], [100]]))[..., None].float()
    done = (count % 5 == 4)[..., None]
    following = {"observation": at + 1, "reward": at % 4, "done": done}
    following["terminated"] = done & (count // 5 % 2 == 0)[..., None]
    return TensorDict({"observation": at, "action": -at, "cost": at / 2, "next": following}, [2, 3])


def play(replay, turn):
    ids, sample = replay.extend(collected(turn)), replay.sample()
    # A sample's keys come in no fixed order.
    fields = dict(sorted(sample.flatten_keys("/").items()))
    shown = [ids, fields, list(sample.shape), len(replay), replay.write_count]
    sample["td_error"] = (sample["index"] + turn) % 5 / 2
    replay.update_tensordict_priority(sample)
    return shown


def torchrl(view):
    def build(seed):
        sampler = rb.Sampler(rb.Buffer(30), rb.Prioritized(), view, seed=seed)
        return TensorDictReplay(sampler.buffer, sampler, batch_size=5, extra_keys=["cost"])

    return Scenario(build, play, lambda replay: replay.source)


def state_dict():
    replay = SCENARIOS["torchrl"].build(0)
    for turn in range(7):
        play(replay, turn)
    return replay.state_dict()


def resume(state):
    replay = SCENARIOS["torchrl"].build(99)
    replay.load_state_dict(state)
    return [play(replay, turn) for turn in range(7, 10)]


SCENARIOS = {
    "dataset": dataset(lambda seed: rb.Sampler(filled(), rb.Prioritized(), FULL, seed=seed)),
    "dataset_of_mix": dataset(lambda seed: rb.sqil(loaded(), loaded(), seed=seed)),
    "torchrl": torchrl(rb.Transition(3, 0.9)),
    "torchrl_sequences": torchrl(rb.Sequence(3, pad="zeros")),
    "torchrl_state_dict": value(state_dict, resume),
    "batch": value(lambda: filled().read(np.arange(40, 43)).to_torch(), lambda batch: batch),
}
