"""100M adds with draws, updates and streams that come and go. Memory must stay flat."""

import itertools

import numpy as np
import psutil

import replaybank as rb
from benchmarks import report
from benchmarks.memory import in_fresh_process

_ADDS, _CAPACITY, _STREAMS, _READINGS = 100_000_000, 100_000, 250, 10
_MOST_GROWTH = 1 << 20


def _resident_bytes(shared: bool) -> list[int]:
    """After each tenth. A stream's episodes end by either flag, by a cut, or not at all."""
    rng, names = np.random.default_rng(0), (f"actor {number}" for number in itertools.count())
    buffer = rb.Buffer(_CAPACITY, frame_stack=2, shared=shared)
    samplers = [
        rb.Sampler(buffer, rb.Prioritized(), rb.Transition(3, 0.99, next_action=True)),
        rb.Sampler(buffer, rb.Recent(10_000), rb.Sequence(8, burn_in=4)),
        rb.Sampler(buffer, view=rb.Episode()),
    ]
    streams = list(itertools.islice(names, _STREAMS))
    obs, readings = rng.random((_STREAMS, 2, 2), np.float32), []
    for time in range(1, _ADDS // _STREAMS + 1):
        fresh, chance = rng.random((_STREAMS, 1, 2), np.float32), rng.random(_STREAMS)
        next_obs = np.concatenate([obs[:, 1:], fresh], axis=1)
        ends = (chance < 0.01, chance > 0.99)
        buffer.add_vector(obs, chance, chance, next_obs, *ends, streams=streams, bonus=chance)
        obs = np.where((ends[0] | ends[1])[:, None, None], fresh, next_obs)
        if time % 2:
            buffer.cut(streams[time % _STREAMS])
        streams[time % _STREAMS] = next(names)
        for sampler in samplers if time % 20 == 0 else ():
            ids = sampler.sample(16).id
            sampler.update_priorities(ids, rng.random(16))
            buffer.update(ids, bonus=rng.random(16))
        if time % (_ADDS // _STREAMS // _READINGS) == 0:
            readings.append(psutil.Process().memory_info().rss)
    assert buffer.ids[-1] == _ADDS - 1
    return readings


def soak() -> bool:
    report.heading("Resident MB after every 10M of 100M adds")
    flat = True
    for shared in (False, True):
        readings = in_fresh_process(_resident_bytes, shared)
        print(f"  {'shared' if shared else 'private'}: {[round(own / 1e6, 1) for own in readings]}")
        flat &= max(readings) - readings[1] <= _MOST_GROWTH
    return flat


WORKLOADS = {"soak": soak}
