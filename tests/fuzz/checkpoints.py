"""Checkpoints that are damaged and then sealed again, so that their checksums hold."""

import functools
import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

import replaybank as rb
from fuzz.files import as_json
from fuzz.mutations import mutated, mutated_bytes
from replaybank._checkpoint.layout import (
    MANIFEST,
    decode_manifest,
    decode_part,
    encode_manifest,
    encode_part,
)


def _plain():
    return rb.Buffer(20)


def _stacked():
    buffer = rb.Buffer(20, frame_stack={"frames": 3}, compress=True)
    return rb.Sampler(buffer, rb.Prioritized(), rb.Sequence(3, burn_in=1, pad="edge"), seed=0)


def _mixed(shares):
    view = rb.Transition(2, 0.9)
    samplers = {name: rb.Sampler(rb.Buffer(20), rb.Prioritized(), view) for name in "ab"}
    return rb.Mix(samplers, shares, seed=0)


_BUILDERS = (_plain, _plain, _stacked, lambda: _mixed(None), lambda: _mixed("priority"))


def _buffers(target):
    sources = target.samplers.values() if isinstance(target, rb.Mix) else [target]
    return [getattr(source, "buffer", source) for source in sources]


def _add(buffer, steps):
    def obs(t):
        return {"frames": np.repeat(np.arange(t, t + 3, dtype=np.uint8), 300), "pair": (t, 0.5)}

    for step in steps:
        for stream, period in ((0, 1), ("b", 2), ("slow", 50)):
            if step % period == 0:
                t = step // period
                next_obs = None if t % 10 == 9 else obs(t + 1)
                buffer.add(obs(t), t, 1, next_obs, t % 15 == 4, t % 5 == 4, stream=stream, cost=0.0)


@functools.cache
def _saved(build):
    """Its manifest and its parts. Two saves leave several chunks, and columns apart from them."""
    target = build()
    with tempfile.TemporaryDirectory() as name:
        for steps in (range(12), range(12, 18)):
            for buffer in _buffers(target):
                _add(buffer, steps)
                buffer.annotate("value", np.arange(len(buffer)))
                buffer.update(buffer.ids[:2], cost=[1.0, 2.0], reward=[1, 2])
                if build is _stacked:
                    buffer.label(buffer.ids[-1], task="lift", context=[0.5, 1])
                    buffer.info["fps"] = 30
            rb.save(target, name)
        files = sorted(Path(name, "parts").iterdir())
        arrays = {file.name: decode_part(file.name, file.read_bytes()) for file in files}
        return decode_manifest(Path(name, MANIFEST).read_bytes()), arrays


def prepare(rng, folder):
    build = rng.choice(_BUILDERS)
    content, arrays = _saved(build)
    arrays, spoilt = dict(arrays), None
    for _ in range(rng.choice((1, 1, 2, 3))):
        name, kind = rng.choice(list(arrays)), rng.random()
        if kind < 0.45:
            content = mutated(rng, content)
        elif kind < 0.92:
            arrays[name] = mutated(rng, arrays[name])
        else:
            spoilt = rng.choice((name, name, MANIFEST))
    _seal(rng, folder, as_json(content), arrays, spoilt)
    if len(_buffers(target := build())) == 1 and rng.random() < 0.4:
        capacity = rng.choice((None, 7, 30))
        return lambda: _use(rb.load(folder, capacity=capacity), folder)
    return lambda: (rb.restore(target, folder), _use(target, folder))


def _seal(rng, folder, manifest, arrays, spoilt):
    (folder / "parts").mkdir()
    for name, own in arrays.items():
        data = bytes(encode_part(own, name.endswith(".lz4"))[1])
        data = mutated_bytes(rng, data) if name == spoilt else data
        checksum = hashlib.sha256(data).hexdigest()
        manifest = manifest.replace(name[:64], checksum)
        (folder / "parts" / (checksum + name[64:])).write_bytes(data)
    data = encode_manifest(json.loads(manifest))
    (folder / MANIFEST).write_bytes(mutated_bytes(rng, data) if spoilt == MANIFEST else data)


def _use(target, folder):
    """Whatever opened must hold together: it is read, drawn from, added to and saved."""
    sampler = rb.Sampler(target, None, rb.Episode()) if isinstance(target, rb.Buffer) else target
    for steps in (range(18, 40), ()):
        for buffer in _buffers(target):
            if len(buffer):
                buffer.read(fields=["obs", "next_obs", "episode", "t", "stream"])
                assert sum(episode.size for episode in buffer.episodes) <= len(buffer)
                rb.returns(buffer, 0.9)
        if sampler.can_sample():
            batch = sampler.sample(8)
            assert batch.size == 8 and np.isfinite(batch.get("weight", 1)).all()
        for buffer in _buffers(target):
            buffer.annotate("value", None)
            _add(buffer, steps)
    rb.save(target, folder)
