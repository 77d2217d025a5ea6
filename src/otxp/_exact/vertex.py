"""What an exact solver returns: a vertex of the transport polytope, and duals that prove it."""

from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend import Host

# These hold float64 and int64. With the dtype spelt out, they would not pass for an `Array`.
Floats: TypeAlias = Host
Indices: TypeAlias = Host

# Mass that is left over is real if it exceeds this share of the part of the problem that holds it.
# That is far above the rounding of float64 or float32 weights, and below the default tolerance.
REAL_SHARE_64, REAL_SHARE_32 = 2.0**-20, 2.0**-15

# A problem is thin if its long side has this many points, and this many times those of the other.
# Below either, ordinary pivots are as fast.
THIN_POINTS, THIN_RATIO = 1000, 64

# Brings the largest float far enough down for sums along any path, and changes no digit.
SHRINK = 2.0**-100
# Sums of larger costs could overflow, so those are multiplied by `SHRINK`.
HUGE = 2.0**960


def is_thin(n: int, m: int) -> bool:
    return max(n, m) >= max(THIN_POINTS, THIN_RATIO * min(n, m))


class Vertex(NamedTuple):
    """An optimal plan as n + m - 1 entries, padded with zero mass at (0, 0), and its duals.

    The duals are finite. To rounding, f + g <= C for all pairs, zero weights included, and
    <a, f> + <b, g> is the optimal value.
    """

    rows: Indices
    columns: Indices
    masses: Floats
    f: Floats
    g: Floats

    def unshrunk(self) -> "Vertex":
        """The vertex of a cost, from that of the cost times `SHRINK`. Its duals stay finite."""
        largest = np.finfo(np.float64).max * SHRINK
        f, g = (np.clip(dual, -largest, largest) / SHRINK for dual in (self.f, self.g))
        return self._replace(f=f, g=g)


def weighted_median(values: Floats, weights: Floats) -> Floats:
    """The value that has half of the weight on either side, over the last axis, which is kept."""
    order = np.argsort(values, axis=-1)
    below = np.cumsum(np.take_along_axis(weights, order, axis=-1), axis=-1, dtype=np.float64)
    middle = np.argmax(below >= below[..., -1:] / 2, axis=-1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, axis=-1), axis=-1)
