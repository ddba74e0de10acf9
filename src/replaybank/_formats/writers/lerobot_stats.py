"""The statistics with which LeRobot normalises, gathered while the rows go by."""

import math

import numpy as np

from replaybank._store.moments import Moments

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_VECTORS, _MOST_VALUES = 50_000, 1 << 20  # that are kept, to take the quantiles from
_PIXELS_A_SIDE = 64


class Summary:
    """A feature's statistics over `count` rows, by its last axis as in LeRobot.

    The quantiles are of a random sample once the rows are many. A camera's statistics are of a grid
    of pixels in every frame, and from 0 to 1 if it is uint8.
    """

    def __init__(self, count: int, is_camera: bool, random: np.random.Generator) -> None:
        self._count, self._is_camera, self._random = count, is_camera, random
        self._moments = Moments()
        self._kept = bytearray()  # an array for each episode would fragment the heap

    @np.errstate(all="ignore")
    def include(self, rows: np.ndarray) -> None:
        if self._is_camera:
            down, across = (math.ceil(side / _PIXELS_A_SIDE) for side in rows.shape[1:3])
            rows = rows[:, down // 2 :: down, across // 2 :: across]
        values = rows.reshape(-1, rows.shape[-1]).T.astype(np.float64, order="C")
        if self._is_camera and rows.dtype == np.uint8:
            values /= 255
        self._moments.include(values.T)
        more = values.shape[1]
        most = min(_MOST_VECTORS, _MOST_VALUES / len(values))
        if (chance := most * len(rows) / (self._count * more)) < 1:
            wanted = self._random.binomial(more, chance) or int(not self._kept)
            values = values[:, self._random.choice(more, wanted, replace=False)]
        self._kept += values.T.tobytes()

    @np.errstate(all="ignore")
    def result(self) -> dict[str, np.ndarray]:
        moments = self._moments
        ordered = np.sort(np.frombuffer(self._kept).reshape(-1, len(moments.mean)).T)
        places = np.array(list(QUANTILES.values())) * (ordered.shape[1] - 1)
        below, above = ordered[:, places.astype(int)], ordered[:, np.ceil(places).astype(int)]
        stats = {
            **{"min": moments.min, "max": moments.max, "mean": moments.mean},
            "std": np.sqrt(moments.variance),
            **dict(zip(QUANTILES, (below + (above - below) * (places % 1)).T, strict=True)),
        }
        if self._is_camera:
            stats = {name: values.reshape(-1, 1, 1) for name, values in stats.items()}
        return {**stats, "count": np.array([self._count])}
