"""The default eps, and the statistics that ``relative=`` names."""

import math

from .._backend import Array, library, ulp
from .._core.median import median_cost
from .._core.problem import Problem
from .._core.statistics import deviation, largest_cost, mean_cost
from .._costs.scale import cost_scale

# The default eps, as a share of the costs' spread. Users are promised this value.
DEFAULT_EPS = 0.05
# The default eps is so large that the costs are rounded by at most this share of it.
LARGEST_ROUNDING = 0.1
# The units in which eps can be relative.
STATISTICS = {"mean": mean_cost, "median": median_cost, "std": deviation, "max": largest_cost}


def statistic(problem: Problem, *, name: object) -> Array:
    """The statistic of the costs that ``relative=name`` takes for the unit of eps."""
    return STATISTICS[str(name)](problem.cost, problem.source.shares, problem.target.shares)


def default_eps(problem: Problem) -> Array:
    """The default eps. If rounding hides the costs' spread, it follows that rounding instead."""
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
    return xp.where(hidden, rounding * spread.size / LARGEST_ROUNDING, eps)
