"""Real writers and shards, with a stand-in for Ray that loses calls, answers and processes."""

import copy
import socket
import tempfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from ray.exceptions import ActorUnavailableError

import replaybank as rb
from replaybank.integrations.ray import Writer, _outbox, _relay
from replaybank.integrations.ray._shard import Shard, ShardConfig

pytestmark = pytest.mark.filterwarnings("ignore:shard . is down")


class Actor:
    """Calls run at once, and a reference is their result or error."""

    def __init__(self, config, number, random):
        self._arguments, self._random, self._restarting = (config, number), random, 0
        self.shard, self.lost, self.faults = Shard(config, number), set(), 0.0
        self.shard.open(False)

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *arguments: self._call(name, arguments))

    def _happens(self, share=1.0):
        return self._random.random() < share * self.faults

    def _call(self, name, arguments):
        if self._restarting:
            self._restarting -= 1
            return ActorUnavailableError("The actor is restarting.", None)
        unknown = ActorUnavailableError("The connection was closed.", None)
        if self._happens():
            return unknown
        before = actions(self)
        result = name == "__ray_ready__" or getattr(self.shard, name)(*copy.deepcopy(arguments))
        if self.shard._checkpoint and self._happens(3):
            self.shard.save(None, self.shard._source.rng.random.state)
        if self._happens():
            self.shard, self._restarting = Shard(*self._arguments), self._random.integers(8)
            self.lost |= before - actions(self)  # and not this call's, which got no answer
            return unknown
        return unknown if self._happens() else result


def actions(actor):
    buffer = actor.shard._sampler.buffer
    return set(buffer.read().action.tolist()) if len(buffer) else set()


def get(reference, timeout=None):
    if isinstance(reference, Exception):
        raise reference
    return reference


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_step_is_stored_once_unless_a_crash_took_it(seed, checkpoints, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(ray, "get", get)
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(_outbox, "is_ready", lambda reference: random.random() < 0.3)
    monkeypatch.setattr(_outbox, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(Shard, "_save_periodically", lambda self: None)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    folder, view = tmp_path if checkpoints else None, rb.Sequence(2, pad="zeros")
    config = ShardConfig([1000] * (1 + seed % 3), {}, {"view": view}, folder, 1e6, bytes(16))
    actors = [Actor(config, number, random) for number in range(len(config.capacities))]
    writer = Writer(_outbox.Settings(actors, 0, True, 3, 60, 60, 4, 1e6, None, None, rb.Uniform()))
    for actor in actors:
        actor.faults = 0.05
    for step in range(300):  # equal observations, so that only a cut keeps steps from joining
        writer.add(0.0, step, 0.0, 0.0, random.random() < 0.05, False, stream=step % 2)
        if random.random() < 0.03:
            writer.flush()
    writer.close()

    samplers = [actor.shard._sampler for actor in actors if actions(actor)]
    rows = [sampler.read(sampler.ids) for sampler in samplers]
    stored = [step for part in rows for step in part.action[:, 0].tolist()]
    assert len(stored) == len(set(stored))
    assert set(stored).union(*(actor.lost for actor in actors)) == set(range(300))
    for part in rows:
        assert (np.diff(part.action)[part.mask[:, 1:]] == 2).all()


def test_a_replaced_relay_cannot_overwrite_priorities():
    shard = Shard(ShardConfig([10], {}, {"select": rb.Prioritized(1, epsilon=0)}, None, 1, b""), 0)
    token = shard.open(False)[0].token
    shard._sampler.buffer.add(0.0, 0, 0.0, 1.0, True, False)

    def update(relay, error):
        shard.serve(relay, [(token, [(np.array([0]), np.array([error]))], 0.0, None, None)])

    update(1, 2.0)
    with pytest.raises(rb.InputError, match="replaced"):
        update(0, 5.0)
    assert shard._sampler.priorities([0]) == 2


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="the relay is a thread here")
@pytest.mark.parametrize("greeting", [b"ours", b"else"])
def test_a_relay_serves_only_the_learner_that_started_it(greeting, monkeypatch):
    served = []
    monkeypatch.setattr(_relay, "_serve", lambda connection, fan_out: served.append(fan_out))
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/relay")
        listener.listen(1)
        listener.settimeout(60)
        task = threading.Thread(target=_relay.relay, args=(path, b"ours", "shards"))
        task.start()
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
        task.join()
    assert served == (["shards"] if greeting == b"ours" else [])
