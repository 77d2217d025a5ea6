"""An order of points in which each half, each quarter and so on is compact: a k-d tree."""

import numpy as np

from .._compiled.threads import stop_if_interrupted
from .vertex import Floats, Indices


def halves(count: int, level: int) -> tuple[Indices, Indices]:
    """Cut ``count`` points into 2**level parts: the first point of each, and each point's part."""
    ends = (np.arange(2**level + 1) * count) >> level
    return ends[:-1], np.repeat(np.arange(2**level), np.diff(ends))


def spatial_order(points: Floats) -> Indices:
    """Each part is sorted along its longest side, down to parts of two to four points."""
    count = len(points)
    ranks = np.stack([np.argsort(np.argsort(along)) for along in points.T], axis=1)
    order = np.arange(count)
    for level in range(count.bit_length() - 2):
        stop_if_interrupted()
        (starts, part), placed = halves(count, level), points[order]
        extent = np.maximum.reduceat(placed, starts) - np.minimum.reduceat(placed, starts)
        order = order[np.argsort(part * count + ranks[order, extent.argmax(axis=1)[part]])]
    return order
