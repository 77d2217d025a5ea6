"""The exact barycenter on a fixed support, as one linear program for HiGHS.

The unknowns are the barycenter and a plan for each measure. A plan's rows sum to its measure, and
its columns to the barycenter (Anderes, Borgwardt and Miller, 2016).
"""

from typing import NamedTuple

import numpy as np

from .._backend import Array, library
from .._core.cost import Cost
from .._errors import InfeasibleError, without_derivative
from .._exact.vertex import Floats, Indices

# The most unknowns of one problem. HiGHS takes about 20 seconds and a gigabyte for so many.
MOST_PAIRS = 2**20
# The tightest tolerance that HiGHS accepts. Entries of a measure that are lighter count as 0.
LEAST_MASS = 1e-10
# HiGHS sees costs of up to COST_RANGE units, whose rounding is well below its tolerance for them.
COST_RANGE, COST_TOLERANCE = 2.0**20, 1e-8

NO_BARYCENTER = (
    "No barycenter can be reached from all the measures: the forbidden pairs (infinite costs) keep "
    "their masses apart. Allow more pairs, or pass rho= with a positive eps."
)


class Exact(NamedTuple):
    """A checked problem with equal batch axes. While tracing, a bad one has NaN for measures."""

    cost: Cost
    measures: Array  # (..., k, n), each of mass 1.
    weights: Array  # (..., k)


def run_exact(problem: Exact) -> Array:
    """The histogram. It jumps with the cost and the weights, and so refuses a derivative."""
    lib = library(problem.measures)
    cost, measures, weights = lib.constant(problem)
    matrix = cost.map_rows(lambda block: block)
    found = lib.on_host(_on_host, lambda: measures[..., 0, :], matrix, measures, weights)
    return without_derivative("an exact barycenter", found, problem, "Pass a positive eps.")


def _on_host(costs: Floats, measures: Floats, weights: Floats, *, traced: bool) -> Floats:
    found = np.full(costs.shape[:-1], np.nan)
    rounding = max(LEAST_MASS, 2 * float(np.finfo(measures.dtype).eps))
    for index in np.ndindex(costs.shape[:-2]):
        cost, a, w = (np.asarray(x[index], np.float64) for x in (costs, measures, weights))
        try:
            if not np.isnan(a).any():
                found[index] = _solve(cost, a[w > 0], w[w > 0], rounding)
        except InfeasibleError:
            if not traced:
                raise
    return found


def _solve(cost: Floats, measures: Floats, weights: Floats, rounding: float) -> Floats:
    """One barycenter, for positive weights. A mass of up to ``rounding`` may be misplaced.

    Costs far above the typical one are capped, which can only lower the optimum. So plans that use
    no capped pair are optimal. Otherwise the unit is raised until they do not.
    """
    measures = np.where(measures > LEAST_MASS, measures, 0.0)
    owners, cells = np.nonzero(measures)
    masses = (measures / measures.sum(axis=1, keepdims=True))[owners, cells]
    costs = cost[cells]
    rows, columns = np.nonzero(np.isfinite(costs))
    # A constant for each row changes no plan, but would hide the scale. Halves cannot overflow.
    excess = costs[rows, columns] / 2 - costs.min(axis=1)[rows] / 2
    cheapest = np.sort(excess[excess > 0])[: 2 * len(cells)]
    unit = float(cheapest[len(cheapest) // 2]) if len(cheapest) else 1.0
    excess *= (weights / weights.max())[owners[rows]]
    best, least = np.full(len(cost), np.nan), np.inf
    while True:
        costs = np.minimum(excess / unit, COST_RANGE)
        plans, barycenter = _run_highs(costs, rows, columns, owners, masses, len(cost), rounding)
        plans[(costs == COST_RANGE) & (plans <= rounding)] = 0.0
        # A larger unit blurs the small costs, so an earlier answer stays unless it is beaten.
        if (value := plans @ excess) < least * (1 - rounding):
            best, least = np.maximum(barycenter, 0.0), value
        if not plans[costs == COST_RANGE].any():
            return np.asarray(best / best.sum())
        unit = float(excess[costs == COST_RANGE].min()) / COST_RANGE**0.5


def _run_highs(
    costs: Floats, rows: Indices, columns: Indices, owners: Indices, masses: Floats, n: int,
    rounding: float,
) -> tuple[Floats, Floats]:  # fmt: skip
    """The masses of the pairs, and the barycenter. ``owners`` has the measure of each row."""
    from scipy.optimize import linprog
    from scipy.sparse import csc_array

    pairs, sums = np.arange(len(costs)), np.arange((owners[-1] + 1) * n)
    constraints = np.concatenate([len(sums) + rows, owners[rows] * n + columns, sums])
    variables = np.concatenate([pairs, pairs, len(pairs) + sums % n])
    signs = np.where(variables < len(pairs), 1.0, -1.0)
    shape = len(sums) + len(masses), len(pairs) + n
    result = linprog(
        np.pad(costs, (0, n)),
        A_eq=csc_array((signs, (constraints, variables)), shape=shape),
        b_eq=np.pad(masses, (len(sums), 0)),
        method="highs-ipm",  # It ends at a vertex too. The simplex is slow where mass moves far.
        options={
            "presolve": False,  # It gains nothing here, and can mistake tiny masses for no plan.
            "primal_feasibility_tolerance": rounding,
            "dual_feasibility_tolerance": COST_TOLERANCE,
        },
    )
    if result.status == 2:
        raise InfeasibleError(NO_BARYCENTER)
    if not result.success:
        raise RuntimeError(f"HiGHS failed: {result.message} Pass a positive eps.")
    return result.x[: len(pairs)], result.x[len(pairs) :]
