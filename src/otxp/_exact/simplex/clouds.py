"""The distances of many pairs of small clouds, without returning to Python in between."""

import math

import numpy as np

from ..._compiled.numba_ import helper, jit
from ..vertex import Floats, Indices
from .readout import finish
from .rounds import advance
from .rows import plain
from .state import OPTIMAL, allocate, begin

# A sum of squares below this has lost digits to underflow.
_LEAST_SQUARE = 1e-280
# If a plan's dearest pair costs less than this share of the dearest of all, a large p has made
# the others underflow.
_LEAST_COST = 1e-100


def small_distances(
    points: Floats, weights: Floats, starts: Indices, pairs: Indices, p: float, rounding: float
) -> Floats:
    """W_p for each row of ``pairs``, or -1 for the few that need more care than one bold run.

    Cloud k has the points and the positive weights, of mass 1, from starts[k] to starts[k + 1].
    """
    sizes = starts[pairs + 1] - starts[pairs]
    scratch, distances = np.empty(np.max(sizes[:, 0] * sizes[:, 1])), np.full(len(pairs), -1.0)
    # The simplex reads the scratch through a read-only view, the one layout that it compiles for.
    clouds = plain(points), plain(weights), starts
    _run_pairs(
        *clouds, np.ascontiguousarray(pairs), p, rounding, scratch, plain(scratch), distances
    )
    return distances


@jit()
def _run_pairs(
    points: Floats,
    weights: Floats,
    starts: Indices,
    pairs: Indices,
    p: float,
    rounding: float,
    scratch: Floats,
    costs: Floats,
    distances: Floats,
) -> None:
    # Numba would compile the callees anew for literal arguments.
    bold, first_row = bool(np.bool_(True)), int(np.int64(0))
    for k in range(len(pairs)):
        lo, n = starts[pairs[k, 0]], starts[pairs[k, 0] + 1] - starts[pairs[k, 0]]
        to, m = starts[pairs[k, 1]], starts[pairs[k, 1] + 1] - starts[pairs[k, 1]]
        x, y = points[lo : lo + n], points[to : to + m]
        a, b = weights[lo : lo + n], weights[to : to + m]
        unit = _write_costs(x, y, p, scratch)
        if unit < 0:
            continue
        state, cost = allocate(n, m), costs[: n * m].reshape(n, m)
        begin(state, a, b, np.zeros(m), bold, rounding)
        while advance(state, cost, first_row, not bold)[0] < OPTIMAL:
            pass
        entries, masses = np.zeros((2, n + m - 1), np.int64), np.zeros(n + m - 1)
        if finish(state, a, b, entries, masses, np.zeros(n + m)) != OPTIMAL:
            continue
        value = dearest = longest = 0.0
        for entry in range(len(masses)):
            if masses[entry] > 0:
                i, j = entries[0, entry], entries[1, entry]
                value += masses[entry] * cost[i, j]
                dearest, longest = max(dearest, cost[i, j]), max(longest, _square(x, y, i, j))
        if dearest > _LEAST_COST or longest == 0:
            distances[k] = unit * value ** (1 / p)


@helper
def _square(x: Floats, y: Floats, i: int, j: int) -> float:
    total = 0.0
    for axis in range(x.shape[1]):
        total += (x[i, axis] - y[j, axis]) ** 2
    return total


@helper
def _write_costs(x: Floats, y: Floats, p: float, costs: Floats) -> float:
    """Write (|x - y| / unit)**p, which is at most 1. Return the unit, or -1 after an underflow."""
    n, m, largest = len(x), len(y), _LEAST_SQUARE
    for i in range(n):
        for j in range(m):
            costs[i * m + j] = square = _square(x, y, i, j)
            largest = max(largest, square)
            for axis in range(x.shape[1] if square < _LEAST_SQUARE else 0):
                if x[i, axis] != y[j, axis]:
                    return -1.0
    scale = 1 / largest
    for place in range(n * m):
        share = costs[place] * scale
        costs[place] = math.sqrt(share) if p == 1 else share if p == 2 else share ** (p / 2)
    return math.sqrt(largest)
