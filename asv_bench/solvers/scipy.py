"""SciPy."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from ..arrays import bind_pairing, to_float64


def assignment(p, library, threshold):
    def potential():  # SciPy returns none, and any optimal one proves its value.
        from . import pot

        return to_float64(pot.exact(p, library, threshold)())["g"]

    return lambda: {"value": p.cost[linear_sum_assignment(p.cost)].mean(), "g": potential}


def line(p, library, threshold):
    return lambda: {"value": wasserstein_distance(p.x, p.y, p.a, p.b)}


def assign(p, library, threshold):
    def solve():
        found = [linear_sum_assignment(c[:, :k]) for c, k in zip(p.cost, p.sizes, strict=True)]

        def columns():  # Bringing the pairs into our form is not timed.
            table = np.full(p.cost.shape[:2], -1)
            for row, (i, j) in zip(table, found, strict=True):
                row[i] = j
            return table

        return {"columns": columns}

    return solve


def sized(p, library, threshold):
    if p.call == "line":
        return lambda: {"value": wasserstein_distance(p.x[:, 0], p.y[:, 0])}
    return lambda: {"value": linear_sum_assignment(cdist(p.x, p.y, "sqeuclidean"))[1]}


def square(p, library, threshold):
    return lambda: {"columns": linear_sum_assignment(p.cost)[1]}


def minibatch(p, library, threshold):
    return bind_pairing(p, lambda cost: linear_sum_assignment(cost)[1])
