"""The Wasserstein distances of many pairs of small clouds, without Python's overhead for each.

One compiled call writes all the cost matrices, one run of the driver solves them as a batch of
different shapes, and one more call sums each plan's cost.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._compiled.numba_ import offset, pointers, scalar_helper, scalar_jit
from ..vertex import Floats, Indices
from .driver import blank_batch, run
from .pricing import lanes_for, plain
from .state import OPTIMAL, Batch

# A sum of squares below this has lost digits to underflow.
_LEAST_SQUARE = 1e-280
# If the most expensive pair of a plan costs less than this share of the most expensive of all
# pairs, a large p has made the plan's other costs underflow.
_LEAST_COST = 1e-100


class _Pairs(NamedTuple):
    points: Floats  # The coordinates of all clouds, as a vector.
    weights: Floats
    dimension: int
    starts: Indices  # The first point of each pair's two clouds.
    p: float
    costs: Floats  # The matrices (|x - y| / unit)**p, end to end.
    units: Floats  # Each pair's largest distance.


def small_distances(
    points: Floats, weights: Floats, starts: Indices, pairs: Indices, p: float, rounding: float
) -> Floats:
    """W_p for each row of ``pairs``, or -1 for the few that need more care than a single run.

    Cloud k has the points and the positive weights, of mass 1, from starts[k] to starts[k + 1].
    """
    n, m = (starts[pairs + 1] - starts[pairs]).T
    lanes = np.array([*map(lanes_for, n.tolist(), m.tolist())])
    batch = blank_batch(np.stack([n, m, lanes], axis=1).ravel(), np.empty(n.sum() + m.sum()))
    clouds = plain(points).reshape(-1), plain(weights), points.shape[1], starts[pairs].ravel()
    given = _Pairs(*clouds, float(p), np.empty(n @ m), np.empty(len(pairs)))
    _write_problems(given, batch)
    run(batch, given.costs, (int((n + m).max()) + 1, int((n * lanes).max())), rounding)
    distances = np.full(len(pairs), -1.0)
    _write_distances(given, batch, distances)
    return distances


@scalar_jit
def _write_problems(given_pairs: _Pairs, given_batch: Batch) -> None:
    """Write each pair's weights, costs and unit. After an underflow its first weight is NaN."""
    pairs, batch = pointers(given_pairs), pointers(given_batch)
    costs, weights, p, d = pairs.costs, batch.weights, pairs.p, pairs.dimension
    for k in range(len(given_batch.outcomes)):
        n, m = batch.shapes[3 * k], batch.shapes[3 * k + 1]
        first_x, first_y, largest = pairs.starts[2 * k], pairs.starts[2 * k + 1], _LEAST_SQUARE
        for node in range(n + m):
            weights[node] = pairs.weights[first_x + node if node < n else first_y + node - n]
        for i in range(n):
            x = offset(pairs.points, (first_x + i) * d)
            for j in range(m):
                y = offset(pairs.points, (first_y + j) * d)
                costs[i * m + j] = square = _squared_distance(x, y, d)
                largest = max(largest, square)
                for axis in range(d if square < _LEAST_SQUARE else 0):
                    if x[axis] != y[axis]:
                        weights[0] = np.nan
        scale, pairs.units[k] = 1 / largest, math.sqrt(largest)
        for place in range(n * m):
            share = costs[place] * scale
            costs[place] = math.sqrt(share) if p == 1 else share if p == 2 else share ** (p / 2)
        costs, weights = offset(costs, n * m), offset(weights, n + m)


@scalar_jit
def _write_distances(given_pairs: _Pairs, given_batch: Batch, distances: Floats) -> None:
    """Write the distance of each pair that was solved, unless its costs have underflowed."""
    pairs, batch = pointers(given_pairs), pointers(given_batch)
    costs, d, first = pairs.costs, pairs.dimension, 0
    for k in range(len(distances)):
        n, m = batch.shapes[3 * k], batch.shapes[3 * k + 1]
        value = largest_cost = longest = 0.0
        for entry in range(first, first + n + m - 1):
            if batch.masses[entry] > 0:
                i, j = batch.rows[entry], batch.columns[entry]
                x = offset(pairs.points, (pairs.starts[2 * k] + i) * d)
                y = offset(pairs.points, (pairs.starts[2 * k + 1] + j) * d)
                value += batch.masses[entry] * costs[i * m + j]
                largest_cost = max(largest_cost, costs[i * m + j])
                longest = max(longest, _squared_distance(x, y, d))
        if batch.outcomes[k] == OPTIMAL and (largest_cost > _LEAST_COST or longest == 0):
            distances[k] = pairs.units[k] * value ** (1 / pairs.p)
        costs, first = offset(costs, n * m), first + n + m - 1


@scalar_helper
def _squared_distance(x: Floats, y: Floats, dimension: int) -> float:
    total = 0.0
    for axis in range(dimension):
        total += (x[axis] - y[axis]) * (x[axis] - y[axis])
    return total
