"""A cloud in tiles: the leaves of a k-d tree, which is built once, on the host."""

from typing import NamedTuple

import numpy as np

from ..._arrays import Host
from .frame import Framed, squares

# By dimension, and in units of sqrt(eps): no tile is wider than the first number. One with more
# points than the third is split down to the second, since a narrow tile needs fewer nodes.
SIZES = {1: (12.0, 4.0, 8192), 2: (8.0, 3.0, 4096), 3: (5.0, 2.0, 1024)}


class Tiling(NamedTuple):
    """Lengths and extras are in the units of the cost, so that it serves any eps."""

    order: Host  # The points of each tile in turn, and then the strays.
    places: Host  # Where each point stands in that order.
    starts: Host  # Of each tile in that order, and then of the strays.
    centres: Host  # (tiles, d), of their boxes.
    radii: Host  # (tiles, d)
    offsets: Host  # (d, points in tiles), from the centre of their tile.
    extra: Host

    @property
    def strays(self) -> Host:
        """Points that are streamed: lonely ones, and those whose exponents would be too coarse."""
        return self.order[self.starts[-1] :]

    @property
    def tiled(self) -> Host:
        return self.order[: self.starts[-1]]


class Leaf(NamedTuple):
    index_of: Host  # Its points.
    centre: Host
    radii: Host
    offsets: Host


def leaves_of(cloud: Framed, eps: float, largest_exponent: float, most: int) -> list[Leaf]:
    """None at all if there would be more than ``most``."""
    near = squares(cloud.points) + np.abs(cloud.extra) <= largest_exponent * eps
    widest, narrowest, fullest = SIZES[len(cloud.points)]
    pending = [(np.flatnonzero(near), np.compress(near, cloud.points, axis=1))] * bool(near.any())
    leaves: list[Leaf] = []
    while pending:
        index, points = pending.pop()
        low, high = points.min(axis=1), points.max(axis=1)
        axis, middle = np.argmax(high - low), (low + high) / 2
        if high[axis] - low[axis] <= (narrowest if len(index) > fullest else widest) * eps**0.5:
            leaves.append(Leaf(index, middle, (high - low) / 2, points - middle[:, None]))
        elif len(leaves) + len(pending) >= most:
            return []
        else:
            below = points[axis] < middle[axis]
            for part in np.flatnonzero(below), np.flatnonzero(~below):
                pending.append((index.take(part), points.take(part, axis=1)))
    return leaves


def tiling(cloud: Framed, leaves: list[Leaf]) -> Tiling:
    indices, centres, radii, offsets = zip(*leaves, strict=True)
    tiled, starts = np.concatenate(indices), np.cumsum([0, *map(len, indices)])
    places = np.zeros(len(cloud.extra), np.int64)
    places[tiled] = 1
    order = np.append(tiled, np.flatnonzero(places == 0))
    places[order] = np.arange(len(order))
    boxes = np.array(centres), np.array(radii)
    return Tiling(order, places, starts, *boxes, np.concatenate(offsets, 1), cloud.extra[tiled])
