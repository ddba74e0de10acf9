"""Stacks of frames as a table of frames and an index, so that a chunk holds each frame once."""

import numpy as np

from replaybank._casting import Ids
from replaybank._store.stacking import Stack


def to_frames(stacks: np.ndarray, stack: Stack, earlier: Ids) -> tuple[np.ndarray, np.ndarray]:
    """The frames, and each stack's frames' rows among them.

    `earlier[i]` is the stack that stack i may be a shift of, or -1.
    """
    rows, count = len(stacks), stack.frames
    before, after = stacks.shape[1 : stack.axis + 1], stacks.shape[stack.axis + 2 :]
    split = stacks.reshape(rows, *before, count, stacks.shape[stack.axis + 1] // count, *after)
    by_frame = np.moveaxis(split, stack.axis + 1, 1)
    raw = stacks.reshape(rows, int(np.prod(before)), count, -1).view(np.uint8)
    shifts = earlier >= 0
    for frame in range(count - 1):
        shifts &= (raw[earlier, :, frame + 1] == raw[:, :, frame]).all(axis=(1, 2))
    new = np.ones((rows, count), bool)
    new[shifts, :-1] = False
    index = new.cumsum(dtype=np.int32).reshape(rows, count) - 1
    for frame in reversed(range(count - 1)):
        index[shifts, frame] = index[earlier[shifts], frame + 1]
    return by_frame[new], index


def from_frames(frames: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate([frames[column] for column in index.T], axis=axis + 1)
