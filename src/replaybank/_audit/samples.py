"""Keeps a few frames and some actions, from all over the data, for the report."""

import numpy as np

from replaybank._formats.stretches import Stretch
from replaybank._nested import named_leaves

_FRAMES, _MOST_CAMERAS, _LONGEST_SIDE, _SHORTEST_SIDE = 6, 8, 320, 16
_ACTION_ROWS, MOST_ACTION_DIMENSIONS = 20_000, 64


class Samples:
    def __init__(self, steps: int) -> None:
        self._frame_rows = np.unique(np.linspace(0, max(steps - 1, 0), _FRAMES).astype(int))
        chosen = np.random.default_rng(0).choice(steps, min(steps, _ACTION_ROWS), replace=False)
        self._action_rows = np.sort(chosen)
        self.frames: dict[str, dict[int, np.ndarray]] = {}  # by leaf and row
        self._actions: dict[str, list[np.ndarray]] = {}

    def watch(self, stretch: Stretch) -> None:
        run, rows = stretch.run, _inside(self._frame_rows, stretch)
        for name, values in named_leaves({"obs": run.obs, **run.extras}):
            if is_image(values.shape[1:]) and (
                name in self.frames or len(self.frames) < _MOST_CAMERAS
            ):
                frames = self.frames.setdefault(name, {})
                frames.update({stretch.first_row + row: _frame(values[row]) for row in rows})
        rows = _inside(self._action_rows, stretch)
        for name, values in named_leaves(run.action, "action"):
            flat = values.real.reshape(len(values), -1)[rows, :MOST_ACTION_DIMENSIONS]
            self._actions.setdefault(name, []).append(flat)

    def actions(self) -> dict[str, np.ndarray]:
        """Each of the first dimensions, by a name such as action[0]."""
        columns = {}
        for name, parts in self._actions.items():
            values = np.concatenate(parts).astype(np.float64)
            for index, column in enumerate(values.T):
                columns[f"{name}[{index}]" if values.shape[1] > 1 else name] = column
        return dict(list(columns.items())[:MOST_ACTION_DIMENSIONS])


def is_image(shape: tuple[int, ...]) -> bool:
    """Two neighbouring long axes, with at most a stack's and the channels' beside them."""
    return 2 <= len(shape) <= 4 and 0 not in shape and _height_axis(shape) is not None


def _height_axis(shape: tuple[int, ...]) -> int | None:
    sides = [min(shape[axis : axis + 2]) for axis in range(len(shape) - 1)]
    return int(np.argmax(sides)) if max(sides) >= _SHORTEST_SIDE else None


def _frame(image: np.ndarray) -> np.ndarray:
    """Shaped (height, width) or (height, width, 3); of a stack, the newest."""
    axis = _height_axis(image.shape) or 0
    image = np.moveaxis(image.real, (axis, axis + 1), (0, 1))
    if image.ndim == 4:
        image = image[:, :, -1] if image.shape[3] in (1, 3) else image[..., -1]
    # Four channels are taken for a stack of grey frames unless the last is an opaque alpha.
    if image.ndim == 3 and image.shape[2] == 4 and np.ptp(image[..., 3].astype(float)) == 0:
        image = image[..., :3]
    if image.ndim == 3 and image.shape[2] != 3:
        image = image[..., -1]
    stride = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    return image[::stride, ::stride].astype(np.float32)


def _inside(rows: np.ndarray, stretch: Stretch) -> list[int]:
    start, stop = np.searchsorted(rows, [stretch.first_row, stretch.first_row + len(stretch.last)])
    inside: list[int] = (rows[start:stop] - stretch.first_row).tolist()
    return inside
