"""The uniform batch and the vector add in other shapes than the main workloads'."""

from typing import Any, NamedTuple

import numpy as np
from cpprb import ReplayBuffer

import replaybank as rb
from benchmarks import limit, report, speed
from benchmarks.contenders import cpprb, numpy_ring, ours
from benchmarks.limit import Limit
from benchmarks.report import Target
from benchmarks.steps import ACTIONS, BATCH, HELD, OBS, Steps, make_steps
from benchmarks.timing import Draws, median_microseconds


class Shape(NamedTuple):
    batch: int = BATCH
    width: int = OBS
    keys: int = 1  # above 1, the observation is a dict that splits its width
    streams: int = 1


SHAPES = {
    "batches of 32": Shape(batch=32),
    "batches of 4,096": Shape(batch=4096),
    "observations of 376": Shape(width=376),
    "a dict of 4 observations": Shape(keys=4),
    "filled by 1,024 streams": Shape(streams=1024),
}


def _split(obs: np.ndarray, keys: int, name: str = "") -> dict[str, np.ndarray]:
    parts = np.array_split(obs, keys, axis=-1)
    return {f"{name}{key}": np.ascontiguousarray(part) for key, part in enumerate(parts)}


def _our_sampler(steps: Steps, keys: int) -> rb.Sampler:
    def form(step: Steps) -> Steps:
        obs, next_obs = _split(step.obs, keys), _split(step.next_obs, keys)
        return step._replace(obs=obs, next_obs=next_obs) if keys > 1 else step

    buffer = rb.Buffer(HELD)
    if steps.streams == 1:
        buffer.extend(*form(steps.flat()))
    for step in steps.by_time() if steps.streams > 1 else ():
        buffer.add_vector(*form(step))
    return rb.Sampler(buffer)


def _draws(shape: Shape) -> dict[str, Any]:
    """Neither peer has dicts, so each key is a field of its own."""
    steps = make_steps.__wrapped__(HELD, shape.streams, shape.width)
    flat = Steps(*(rows[-HELD:] for rows in steps.flat()))
    columns = {**_split(flat.obs, shape.keys, "obs"), **_split(flat.next_obs, shape.keys, "next")}
    columns |= {"action": flat.action, "reward": flat.reward, "terminated": flat.terminated}
    fields = {
        key: {"shape": own.shape[1:] or 1, "dtype": own.dtype} for key, own in columns.items()
    }
    peer = ReplayBuffer(HELD, fields)
    peer.add(**columns)
    sampler, ring = _our_sampler(steps, shape.keys), numpy_ring.Ring(columns.values())
    return {
        ours.NAME: lambda: sampler.sample(shape.batch),
        cpprb.NAME: lambda: peer.sample(shape.batch),
        numpy_ring.NAME: lambda: ring.sample(shape.batch),
    }


def shapes() -> bool:
    """No floor is set for these, beyond being ahead of both."""
    report.heading("Uniform batches of other shapes, at rest, microseconds")
    reached = True
    for case, shape in SHAPES.items():
        timers = {name: Draws(draw, bool).timer(False) for name, draw in _draws(shape).items()}
        timers[limit.NAME] = Limit.of_steps(HELD, 4 * shape.width, 4 * ACTIONS, shape.batch).timer
        times = median_microseconds(timers)
        report.timings(case, times)
        report.distance(times[ours.NAME], times[limit.NAME])
        for peer in (cpprb.NAME, numpy_ring.NAME):
            reached &= report.ratio({peer: times[peer] / times[ours.NAME]}, Target(1, 1))
        del timers
    return speed.adding("Add 1,024 streams", 1024, Target(1, 1)) and reached


WORKLOADS = {"shapes": shapes}
