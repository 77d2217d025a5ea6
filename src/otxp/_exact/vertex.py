"""What an exact solver returns, and the conventions on precision that all of them share.

Other folders import this module, so it must not import numba.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend import Host

# These hold float64 and int64. With the dtype spelt out, they would not pass for an `Array`.
Floats: TypeAlias = Host
Indices: TypeAlias = Host

LARGEST_FLOAT = float(np.finfo(np.float64).max)
# Sums of costs above this size could overflow, so such costs are multiplied by `SHRINK` first.
HUGE = 2.0**960
# This brings the largest float far enough down for sums along any path, and changes no digit.
SHRINK = 2.0**-100
# Small costs that are typically below this share of the duals, as beside a sentinel that is paid,
# keep fewer than nine digits in a sum with them. An assignment is then solved more carefully.
TYPICALLY_FINE = 2.0**-22
# Costs below this share of the duals count as small.
SMALL = 2.0**-8

# How an assignment ends. It is INVALID if a cost is neither +inf nor small enough, COARSE if
# rounding may have decided between its small costs, and SLOW if the simplex would be faster.
MATCHED, INFEASIBLE, INVALID, COARSE, SLOW = range(5)

# A problem is tall if its long side has this many points, and this many times those of the other.
# Below either, ordinary pivots are as fast as those for tall problems.
TALL_POINTS, TALL_RATIO = 1000, 64

# Normalising, storing and rescaling float32 weights each move up to about an ulp of their mass.
_FLOAT32_ROUNDING = 4 * 2.0**-23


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

    @property
    def transposed(self) -> "Vertex":
        return Vertex(self.columns, self.rows, self.masses, self.g, self.f)

    def unshrunk(self) -> "Vertex":
        """The vertex of a cost, from that of the cost times `SHRINK`. Its duals stay finite."""
        largest = LARGEST_FLOAT * SHRINK
        f, g = (np.clip(dual, -largest, largest) / SHRINK for dual in (self.f, self.g))
        return self._replace(f=f, g=g)

    def renumbered(self, rows: Indices, columns: Indices) -> "Vertex":
        """The vertex of a problem whose points these permutations list in this one's order."""
        used = self.masses > 0
        f, g = np.empty_like(self.f), np.empty_like(self.g)
        f[rows], g[columns] = self.f, self.g
        return Vertex(rows[self.rows] * used, columns[self.columns] * used, self.masses, f, g)

    def with_padding_near_zero(self, a: Floats, b: Floats) -> "Vertex":
        """The vertex in which a point without weight takes the feasible dual nearest to 0."""
        f, g = (np.where(w > 0, x, np.minimum(x, 0.0)) for w, x in ((a, self.f), (b, self.g)))
        return self._replace(f=f, g=g)


def failed_vertex(n: int, m: int) -> Vertex:
    """What a problem without an answer gets while it is traced: a NaN in every row and column."""
    entries = np.arange(n + m - 1)
    return Vertex(entries % n, entries % m, *(np.full(k, np.nan) for k in (n + m - 1, n, m)))


def is_tall(n: int, m: int) -> bool:
    """Whether one side, either the rows or the columns, is far longer than the other."""
    return max(n, m) >= max(TALL_POINTS, TALL_RATIO * min(n, m))


def rounding_of(ulps: Iterable[float]) -> float:
    """The share of the mass that is put down to rounding, beyond that of float64.

    Half precision is given no more than float32, since its rounding may exceed whole weights.
    """
    return _FLOAT32_ROUNDING if max(ulps) > 2.0**-52 else 0.0


def real_share(rounding: float) -> float:
    """Leftover mass is real if it exceeds this share of the part of the problem that holds it.

    The share is far above the rounding of the weights, and below the default tolerance.
    """
    return 2.0**-15 if rounding else 2.0**-20


def weighted_median(values: Floats, weights: Floats) -> Floats:
    """The value that has half of the weight on either side, over the last axis, which is kept."""
    order = values.argsort(axis=-1)
    if values.ndim == 1:  # Plain indices have less overhead, which tiny problems notice.
        below = weights[order].cumsum(dtype=np.float64)
        return np.asarray(values[order[(below >= below[-1] / 2).argmax(keepdims=True)]])
    below = np.cumsum(np.take_along_axis(weights, order, axis=-1), axis=-1, dtype=np.float64)
    middle = np.argmax(below >= below[..., -1:] / 2, axis=-1, keepdims=True)
    return np.take_along_axis(values, np.take_along_axis(order, middle, axis=-1), axis=-1)
