"""Steps whose values say where they come from, and the device that these tests run on."""

import os
import warnings

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import replaybank as rb
from replaybank._nested import leaves, map_leaves, named_leaves
from replaybank.integrations.torch import DeviceReplay

DEVICE = torch.device(os.environ.get("REPLAYBANK_DEVICE", "cpu"))


def make(capacity=64, envs=4, **options):
    return DeviceReplay(capacity, envs, **{"device": DEVICE, "gamma": 0.9, "seed": 0, **options})


def tensors(values, device=DEVICE):
    return map_leaves(lambda leaf: torch.tensor(leaf, device=device), values)


def arrays(batch):
    return {name: leaf.cpu().numpy() for name, leaf in named_leaves(batch)}


def same(batch, other):
    return list(batch) == list(other) and all(
        torch.equal(a.cpu(), b.cpu()) for a, b in zip(leaves(batch), leaves(other), strict=True)
    )


class Simulator:
    """Gives `add`'s arguments. Actions count the steps from `first`; no observation comes twice.

    The rates, of which each may have an entry for each environment, are those of terminations,
    timeouts, unreported resets, and ends whose final observation is withheld.
    """

    def __init__(self, envs=4, ends=0.1, timeouts=0.1, resets=0.1, withheld=0.3, seed=0, first=0):
        self.envs, self.rates = envs, (ends, timeouts, resets, withheld)
        self.rng, self.count = np.random.default_rng(seed), first
        self.obs = self.fresh()

    def fresh(self):
        policy, critic = self.rng.random((self.envs, 2), np.float32), self.rng.random(self.envs)
        return {"policy": policy, "critic": critic}

    def step(self):
        terminated, truncated, reset, withheld = (
            self.rng.random(self.envs) < p for p in self.rates
        )
        obs, next_obs, ended = self.obs, self.fresh(), terminated | truncated
        self.obs = {name: leaf.copy() for name, leaf in next_obs.items()}
        for name, leaf in self.fresh().items():  # an unreported reset may show in one leaf alone
            changed = ended | reset & (self.rng.random(self.envs) < 0.7)
            self.obs[name][changed] = leaf[changed]
            next_obs[name][ended & withheld] = np.nan
        self.count += self.envs
        return {
            "obs": obs,
            "action": np.arange(self.count - self.envs, self.count),
            "reward": self.rng.normal(size=self.envs).astype(np.float32),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
            "next_known": ~(ended & withheld),
        }

    def fill(self, steps, *targets):
        for _ in range(steps):
            step = self.step()
            for target in targets:
                if isinstance(target, rb.Buffer):
                    target.add_vector(**step)
                else:
                    target.add(**tensors(step))
        return targets[0]


class Recorder(TorchDispatchMode):
    """Notes each operation, and where its tensors are. `before` is called ahead of each."""

    def __init__(self, before=lambda operation: None):
        super().__init__()
        self.operations, self.devices, self.before = [], set(), before

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.before(operation)
        result = operation(*arguments, **options or {})
        used = torch.utils._pytree.tree_leaves((arguments, result))
        self.operations.append((operation, [own.shape for own in used if torch.is_tensor(own)]))
        self.devices |= {own.device.type for own in used if torch.is_tensor(own)}
        return result


def demonstrations(steps=10, capacity=1000, **options):
    """Their actions are negative."""
    with warnings.catch_warnings(action="ignore", category=rb.ReplayWarning):  # of the cuts
        return Simulator(3, first=-1000, seed=7, **options).fill(steps, rb.Buffer(capacity))


def rows_by_action(buffer, n_step=1, gamma=0.9):
    """The buffer's transitions, and each one's place among them."""
    sampler = rb.Sampler(buffer, view=rb.Transition(n_step, gamma))
    rows = sampler.read(sampler.ids)
    return rows, {action: place for place, action in enumerate(rows.action.tolist())}


def assert_rows_of(batch, buffer, n_step=1, gamma=0.9):
    rows, places = rows_by_action(buffer, n_step, gamma)
    expected = dict(named_leaves(rows[[places[action] for action in batch.action.tolist()]]))
    found = arrays(batch)
    assert found.keys() - {"source"} == expected.keys() - {"id"}
    for name in found.keys() - {"source"}:
        assert found[name].dtype == expected[name].dtype, name
        np.testing.assert_array_equal(found[name], expected[name], name)
