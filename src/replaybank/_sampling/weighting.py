"""Turns importance weights normalised within each source into ones normalised once."""

import math

import numpy as np

from replaybank._nested import Fields
from replaybank._sampling.shares import Shares
from replaybank._sampling.source import Source


def weight_scales(
    sources: list[Source], shares: Shares | None, leasts: dict[int, float], beta: float | None
) -> list[float]:
    """A factor for each source. `leasts` has the mass of weight 1, for those that gave rows."""
    largest = []  # the logarithm of each source's largest (N * P) ** -beta
    for index, source in enumerate(sources):
        census = source._census()
        least = leasts.get(index, census.least_mass)
        if least == math.inf or (shares and shares.weights[index] == 0):
            largest.append(-math.inf)
        elif (select := source._prioritized) is None:
            largest.append(0.0)
        else:
            # Over one distribution, N and the total mass are common to all and cancel.
            mean = census.total_mass / census.steps if shares and census.total_mass else 1.0
            largest.append(-(select.beta if beta is None else beta) * math.log(least / mean))
    top = max(largest)
    return [math.exp(own - top) for own in largest]


def normalise_once(parts: list[Fields | None], scales: list[float]) -> None:
    for part, scale in zip(parts, scales, strict=True):
        if part and "weight" not in part:
            part["weight"] = np.full(len(part["id"]), scale, np.float32)
        elif part and scale != 1:
            part["weight"] *= scale
