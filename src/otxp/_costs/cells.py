"""A smaller problem that stands for one between clouds: the points of each cell, merged.

A cell's points give way to their centroid, so the soft minimum changes only by the square of its
side. Cells are cubes in the clouds' common `frame`, and are found on the host.
"""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, library
from .lattice.frame import framed
from .streamed import Quadratic

# The side of the finest cells, in units of sqrt(eps), is this times the root of tol: the error that
# merging leaves is then about tol.
SIDE = 8.0
# Cells grow by this factor until they are this many times fewer than the points.
GROWTH, FEWER = 2**0.5, 3
# A side of no more points is left as it is.
FEW = 600
# Cells that are wider than this many sqrt(eps) are solved at a larger eps.
WIDEST = 1.4


class Merged(NamedTuple):
    cost: Quadratic
    a: Array
    b: Array
    eps: Array


def merged(cost: Quadratic, a: Array, b: Array, eps: Array, tol: float) -> Merged:
    """The problems of a batch are padded to one size."""
    lib, batch = library(a), cost.batch
    arrays = [lib.to_numpy(x) for x in (cost.x, cost.y, a, b, eps)]
    parts = [_merged(tol, *(x[index] for x in arrays)) for index in np.ndindex(*batch)]

    def stacked(arrays: tuple[Host, ...]) -> Array:
        padded = np.zeros((len(arrays), *max(x.shape for x in arrays)))
        for row, x in zip(padded, arrays, strict=True):
            row[:] = x[0] if x.ndim == 2 else 0.0
            row[: len(x)] = x
        return lib.from_numpy(padded.reshape(*batch, *padded.shape[1:]), a, a.dtype)

    x, y, a, b, eps = map(stacked, zip(*parts, strict=True))
    return Merged(Quadratic(x, y, cost.centre, cost.metric, cost.flipped), a, b, eps)


def _merged(tol: float, x: Host, y: Host, a: Host, b: Host, eps: Host) -> tuple[Host, ...]:
    """The merged points, their weights, and their eps."""
    unit = math.sqrt(eps[0])
    if not (0 < unit < math.inf and a.sum() > 0):  # An unsound problem stays one.
        return x[:1], y[:1], a[:1], b[:1], eps
    (x, a), (y, b) = ((p[w > 0], w[w > 0].astype(np.float64)) for p, w in ((x, a), (y, b)))
    clouds, side = framed(x, y, a, b, unit**2), min(SIDE * math.sqrt(tol), WIDEST)
    while True:
        cells = [_cells(cloud.points / (side * unit)) for cloud in clouds]
        excess = max((k.max() + 1) / max(FEW, len(k) / FEWER) for k in cells)
        if excess <= 1:
            break
        side *= max(GROWTH, excess ** (1 / x.shape[1]))
    (x, a), (y, b) = _centroids(x, a, cells[0]), _centroids(y, b, cells[1])
    return x, y, a, b, eps * max(1.0, side / WIDEST) ** 2


def _cells(points: Host) -> Host:
    """For points (d, n), the number of each one's unit cube among those that hold any."""
    corners = np.floor(points.clip(-(2**20) + 1, 2**20 - 1)).astype(np.int64)
    keys = np.zeros(points.shape[1], np.int64)
    for axis in corners - corners.min(axis=1, keepdims=True):
        keys = keys * (axis.max() + 1) + axis
    if keys.max() > 16 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def _centroids(points: Host, weights: Host, cells: Host) -> tuple[Host, Host]:
    if len(points) <= FEW:
        return points, weights
    masses = np.bincount(cells, weights)
    return np.stack([np.bincount(cells, weights * p) / masses for p in points.T], -1), masses
