"""The members of a file as Tianshou's `save_hdf5` writes them. A name with @ is an attribute's."""

import numpy as np


def ring(size, *written, cursor="_insertion_idx", without=()):
    """A buffer with a ring of `size` slots for each number of steps written.

    Ring r's observations and actions count from 100 r. Its episodes have four steps, and the first
    terminates, the second is truncated, and so on.
    """
    count = np.zeros(size * len(written), int)
    for number, steps in enumerate(written):
        for t in range(steps):
            count[number * size + t % size] = 100 * number + t
    t = count % 100
    meta = {
        **{"obs": count.astype(np.float32), "obs_next": np.float32(count + 1 + 50 * (t % 4 == 3))},
        **{"act": count, "rew": t / 2, "info": {"t": t}, "policy": {}},
        **{"terminated": t % 8 == 3, "truncated": t % 8 == 7, "done": t % 4 == 3},
    }
    root = {"_meta": {name: meta[name] for name in meta if name not in without}, "@stack_num": 1}
    if len(written) == 1:
        return {**root, "@_size": min(written[0], size), f"@{cursor}": written[0] % size}
    starts, steps = np.arange(len(written)) * size, np.array(written)
    lasts = starts + np.maximum(steps - 1, 0) % size
    own = {"_offset": starts, "_lengths": np.minimum(steps, size), "last_index": lasts}
    return {**root, **own, "@_size": 0, f"@{cursor}": 0}
