"""The default eps of transport and of barycenters, and the statistics that ``relative=`` names."""

import math

import numpy as np

from .._backend import Array, Host, library, ulp, vecmat
from .._core.entries import at_even_quantiles, whole_rows
from .._core.problem import Problem
from .._core.statistics import deviation, largest_cost, mean_cost
from .._costs.scale import cost_scale
from .._errors import warn

# The default eps, as a share of the costs' spread. Users are promised this value.
DEFAULT_EPS = 0.05
# If the costs are rounded by more than this share of the default eps, the plan is partly noise.
LARGEST_ROUNDING = 0.1
# A debiased barycenter's default eps lets the kernel's blur move this share of a measure's mass.
# The barycenter is then determined to within three times that share.
LARGEST_BLUR = 0.002
# Cells that are sampled for the cost between neighbours. A rough figure is enough.
CELLS = 12
# The units in which eps can be relative.
STATISTICS = {"mean": mean_cost, "std": deviation, "max": largest_cost}


def statistic(problem: Problem, *, name: object) -> Array:
    """The statistic of the costs that ``relative=name`` takes for the unit of eps."""
    return STATISTICS[str(name)](problem.cost, problem.source.shares, problem.target.shares)


def default_eps(problem: Problem) -> tuple[Array, Array]:
    """The default eps; and the size of the costs where their rounding hides the plan, or else 0."""
    xp, rounding = library(problem.a).xp, ulp(problem.a)
    moved = 1 / math.prod(side.capacity for side in problem.bounds) if problem.partial else 1.0
    spread = cost_scale(problem.cost, problem.source.shares, problem.target.shares, moved)
    eps = xp.where(spread.value > 0, DEFAULT_EPS * spread.value, 1.0)
    # Squared distances between clouds that are far apart look like a row's constant plus a
    # column's, once rounding has swamped the rest. Their size is then above their spread by a
    # factor of about 1 / sqrt(rounding).
    allowed = xp.where(
        spread.additive, math.sqrt(rounding) * spread.value / 8, LARGEST_ROUNDING * eps
    )
    hidden = (rounding * spread.size > allowed) & (spread.value > 0)
    eps = xp.where(hidden, xp.maximum(eps, rounding * spread.size / LARGEST_ROUNDING), eps)
    return eps, xp.where(hidden, spread.size, 0.0)


def warn_if_rounded_away(size: Host) -> None:
    if np.any(size > 0):
        warn(
            f"The costs are about {size.max():.2g}, and {size.dtype} rounds away much of the "
            "differences between them that decide the plan. Centre each cloud, or subtract the "
            "constants of the rows and columns, which changes no balanced plan; or use float64.",
            UserWarning,
        )


def barycenter_eps(support: Problem, measures: Array, weights: Array, *, debias: bool) -> Array:
    """The default eps for ``measures`` (..., k, n), on a ``support`` whose cells all have weight.

    Debiasing needs an eps that hardly blurs the measures, but none below the cost to a neighbour.
    """
    lib, cost = library(measures), support.cost
    xp, mean = lib.xp, vecmat(weights, measures)
    # Measures that all lie on one cell have no spread, so there that of the whole support counts.
    one_cell = xp.count_nonzero(mean, axis=-1, keepdims=True) == 1
    shares = xp.where(one_cell, support.a, mean)
    eps = default_eps(support.on(cost, shares, shares))[0]
    if not debias:
        return eps
    cell = xp.minimum(cost_to_a_neighbour(support, mean), eps)
    zero = xp.zeros_like(mean)
    rows = cost.row_scales(zero, cell)
    kernel = cost.kernel(xp.where(rows < math.inf, rows, 0.0), zero, cell)
    blurred = kernel.times(measures.mT).mT / lib.at_least(kernel.rows(zero + 1), 1.0)[..., None, :]
    moved = lib.dot(weights, lib.total(xp.abs(blurred - measures))[..., 0])
    # The mass that a blur moves grows at most in proportion to its eps.
    return lib.clip(cell * LARGEST_BLUR / moved, cell, eps)


def cost_to_a_neighbour(support: Problem, weights: Array) -> Array:
    """The mean, over a sample of cells, of how far the second cheapest cost is above the least."""
    lib = library(weights)
    xp, rows = lib.xp, at_even_quantiles(weights, CELLS)
    costs = whole_rows(support.cost, rows)
    costs = costs - lib.least(costs)
    return lib.total(lib.least(xp.where(costs > 0, costs, math.inf))[..., 0]) / rows.shape[-1]
