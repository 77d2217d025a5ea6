"""The eps of a call that gives none, or none in the units of the cost."""

import math
from typing import cast

from .._arrays import Array, library
from .._core.problem import Problem
from .start import typical_points

# As a share of the standard deviation of the costs.
DEFAULT_EPS = 0.05
# The share of a measure that the kernel's blur may move. Debiasing cannot bring back much more.
LARGEST_BLUR = 0.02
# The methods of a cost that give the units in which eps can be relative.
STATISTICS = {"mean": "mean", "std": "deviation", "max": "largest"}


def statistic(problem: Problem, *, name: object) -> Array:
    method = getattr(problem.cost, STATISTICS[str(name)])
    return cast(Array, method(problem.source.shares, problem.target.shares))


def default_eps(problem: Problem) -> Array:
    deviation = problem.cost.deviation(problem.source.shares, problem.target.shares)
    return library(deviation).xp.where(deviation > 0, DEFAULT_EPS * deviation, 1.0)


def barycenter_eps(support: Problem, measures: Array, weights: Array, *, debias: bool) -> Array:
    """For measures (..., k, n) and their weights, on a ``support`` whose cells all have weight."""
    lib, cost = library(measures), support.cost
    xp, mean = lib.xp, lib.vecmat(weights, measures)
    deviation = cost.deviation(mean, mean)
    eps = xp.where(deviation > 0, DEFAULT_EPS * deviation, default_eps(support))
    if not debias:
        return eps
    cell = xp.minimum(_cost_to_a_neighbour(support, mean), eps)
    zero = xp.zeros_like(mean)
    rows = cost.row_scales(zero, cell)
    kernel = cost.kernel(xp.where(rows < math.inf, rows, 0.0), zero, cell)
    blurred = kernel.times(measures.mT).mT / lib.at_least(kernel.rows(zero + 1), 1.0)[..., None, :]
    moved = lib.dot(weights, lib.total(xp.abs(blurred - measures))[..., 0])
    # What a blur moves grows no faster than its eps.
    return lib.clip(cell * LARGEST_BLUR / moved, cell, eps)


def _cost_to_a_neighbour(support: Problem, weights: Array) -> Array:
    """The mean, over a sample of cells, of how far the second cheapest cost is above the least."""
    lib, rows = library(weights), typical_points(weights)
    xp = lib.xp
    columns = xp.broadcast_to(lib.arange(weights.shape[-1], rows, rows.dtype), weights.shape)
    costs = support.cost.submatrix(rows, columns)
    costs = costs - lib.least(costs)
    return lib.total(lib.least(xp.where(costs > 0, costs, math.inf))[..., 0]) / rows.shape[-1]
