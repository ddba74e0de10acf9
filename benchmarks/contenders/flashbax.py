"""Flashbax, compiled with jit. Its windows cross episodes, which spares it all checking."""

import flashbax
import jax

from benchmarks.steps import HELD, SEQUENCE, SEQUENCES, Steps, jitted_sum
from benchmarks.timing import Adds, Draws

NAME = "Flashbax"


def sequences(steps: Steps) -> list[Draws]:
    times = HELD // steps.streams
    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=steps.streams,
        sample_batch_size=SEQUENCES,
        sample_sequence_length=SEQUENCE,
        period=1,
        min_length_time_axis=SEQUENCE,
        max_length_time_axis=times,
    )
    add = jax.jit(buffer.add, donate_argnums=0)
    state = buffer.init({name: rows[0, 0] for name, rows in steps._asdict().items()})
    state = add(
        state, {name: rows[-times:].swapaxes(0, 1) for name, rows in steps._asdict().items()}
    )
    key, read = jax.random.PRNGKey(0), jitted_sum()

    @jax.jit  # one computation, as in a learner that is compiled whole
    def sample(state: object, key: jax.Array) -> tuple[object, jax.Array]:
        key, used = jax.random.split(key)
        return read(buffer.sample(state, used).experience), key

    def draw() -> None:
        nonlocal key
        result, key = sample(state, key)
        result.block_until_ready()

    def add_step(**step: object) -> None:
        nonlocal state
        state = jax.block_until_ready(add(state, step))

    feed = ({name: row[:, None] for name, row in step._asdict().items()} for step in steps.feed())
    return [Draws(draw, Adds(add_step, feed), converts="jit")]
