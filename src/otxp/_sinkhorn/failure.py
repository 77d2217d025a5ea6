"""How a solve can fail, and what the user is told.

There are three parts: the warnings; the proof, after a failed solve, that forbidden pairs leave no
plan; and the same question for a sparse cost, which a maximum flow answers before the solve.
"""

import functools
import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._core.problem import Problem
from .._core.statistics import row_maxima
from .._costs.sparse import Listed
from .._errors import (
    NO_PARTIAL_PLAN,
    NO_PLAN,
    InfeasibleError,
    first_at,
    share_of,
    warn,
    warn_unconverged,
)
from .problem import Options

# A relaxed plan is as good as empty if the costs leave less than this share of its mass.
LEAST_MASS = 1e-4
# The maximum flow is computed in integers, so that it surely ends. The heaviest point gets this
# many units, with which sums fit in int64.
UNITS = 2**30 - 1


def warn_if_no_mass_moves(log_loss: Host) -> None:
    if (empty := log_loss > -math.log(LEAST_MASS)).any():
        share = share_of(empty)
        warn(
            f"rho is so far below the costs that almost no mass moves{share}: less than "
            f"{LEAST_MASS:g} of it. rho is in the units of the cost. Raise it, or give eps and "
            "rho relative to the costs with sinkhorn's relative=.",
            UserWarning,
        )


def warn_if_unsettled(options: Options, error: Host) -> None:
    if np.any(error > math.sqrt(options.tol)):
        warn_unconverged(
            "The potentials of some points with very small weights have not converged. Those "
            "points exchange mass with each other, but too little to show in the error. Lower "
            "tol, raise eps, or give them a weight of 0."
        )


def warn_if_unconverged(options: Options, error: Host, converged: Host, n_iter: Host) -> None:
    if converged.all():
        return
    share = share_of(~converged)
    worst = np.max(error)
    if not worst > options.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif options.tol < 10 * np.finfo(error.dtype).eps:
        advice = f"That is near the rounding error of {error.dtype}, so raise tol."
    elif np.all(n_iter[~converged] < options.max_iter):
        advice = (
            f"More iterations would not help: {error.dtype} is too coarse for mass that moves at "
            "costs so far above eps, or for a plan with so much more mass than its weights. Use "
            "float64, raise eps, or normalise the weights."
        )
    else:
        advice = f"Raise eps, tol, or max_iter (now {options.max_iter})."
    warn_unconverged(
        f"Sinkhorn stopped at error {worst:.2g} with tol={options.tol:g}{share}. {advice}"
    )


# Whether forbidden pairs were the cause of a failed solve.


def proves_infeasible(problem: Problem, g: Array) -> Array:
    """Whether the lower bound from the duals near ``g`` exceeds the cost of any allowed plan.

    Without a plan the dual objective is unbounded, so a failed solve usually ends at such a g.
    """
    lib, a, b = library(problem.a), problem.a, problem.b
    xp = lib.xp
    f, g = problem.feasible_duals(g)
    if problem.relaxed or problem.penalised:
        stranded = [lib.largest(x) == xp.inf for x in (f, g)]
        return (stranded[0] & (problem.source.slack == 0)) | (
            stranded[1] & (problem.target.slack == 0)
        )
    maxima = row_maxima(problem.cost, b)
    if problem.partial:
        lower, size = _partial_dual(problem, f, g)
        limit = problem.moved * lib.largest(xp.where(a == 0, -xp.inf, maxima))
        return (lower == xp.inf) | (lower > limit + math.sqrt(ulp(a)) * size)
    limit = lib.dot(a, xp.where((a == 0) | (maxima == -xp.inf), 0.0, maxima))
    lower, size = lib.dot(a, f) + lib.dot(b, g), lib.dot(a, xp.abs(f)) + lib.dot(b, xp.abs(g))
    return (lower == xp.inf) | (lower > limit + math.sqrt(ulp(a)) * size)


def _partial_dual(problem: Problem, f: Array, g: Array) -> tuple[Array, Array]:
    """The dual value of a partial problem at feasible duals, and the size of its terms."""
    lib, lower, size = library(f), 0 * problem.moved, 0 * problem.moved
    for side, x in zip(problem.bounds, (f, g), strict=True):
        masses = problem.moved * side.target_marginal(x)
        x = lib.xp.where(masses == 0, 0.0, x)
        lower, size = lower + lib.dot(masses, x), size + lib.dot(masses, lib.xp.abs(x))
    return lower, size


def raise_if_infeasible(infeasible: Host, *, partial: bool = False) -> None:
    if infeasible.any():
        place = first_at(infeasible[..., 0])[1]
        raise InfeasibleError(
            (NO_PARTIAL_PLAN if partial else NO_PLAN)
            + (f" This is problem {place} of the batch." if place else "")
        )


# Whether the pairs of a sparse cost leave a plan. Most lists of nearest neighbours leave none, and
# Sinkhorn would take all of max_iter to show it.


def require_plan(problem: Problem, tol: float) -> None:
    """Raise if so much mass is cut off that no error within ``tol`` can be reached."""
    cost = problem.cost
    if not isinstance(cost, Listed) or problem.relaxed or problem.penalised:
        return
    shares: list[Array] = [problem.source.shares, problem.target.shares]
    if problem.partial:  # The most that each point takes of a plan of mass 1.
        shares = [side.shares * side.capacity for side in problem.bounds]
    pairs = cost.rows.index, cost.columns.index, cost.values < math.inf
    check = functools.partial(_require_flows, tol, problem.partial)
    library(problem.a).report(check, *pairs, *shares, staged=False)


def _require_flows(tol: float, partial: bool, *arrays: Host) -> None:
    """Check each problem of the batch, unless it has the pairs and weights of the one before."""
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    arrays = tuple(np.broadcast_to(x, (*batch, x.shape[-1])) for x in arrays)
    infeasible, last = np.zeros((*batch, 1), bool), None
    for index in np.ndindex(batch):
        problem = [x[index] for x in arrays]
        if last is None or not all(map(np.array_equal, problem, last)):
            fails = _cannot_move_the_mass if partial else _cannot_match_the_weights
            infeasible[index] = fails(tol, *problem)
            raise_if_infeasible(infeasible, partial=partial)
        last = problem


def _cannot_move_the_mass(
    tol: float, rows: Host, columns: Host, allowed: Host, a: Host, b: Host
) -> bool:
    """Whether points that take at most a and b surely cannot move a mass of 1 - ``tol``."""
    a, b = np.minimum(a, 1), np.minimum(b, 1)
    if not (unit := float(np.append(a, b).max()) / UNITS) > 0:
        return False
    most_a, most_b = _units(a, unit)[1], _units(b, unit)[1]
    return not _can_move((1 - tol) / unit, rows[allowed], columns[allowed], most_a, most_b)


def _units(weights: Host, unit: float) -> tuple[Host, Host]:
    """The weights in whole units, rounded down and up, so that no rounding can rule a plan out."""
    margin, units = 4 * float(np.finfo(weights.dtype).eps), weights.astype(np.float64) / unit
    return np.floor(units * (1 - margin)), np.ceil(units * (1 + margin))


def _cannot_match_the_weights(
    tol: float, rows: Host, columns: Host, allowed: Host, a: Host, b: Host
) -> bool:
    """Whether so much mass surely has nowhere to go that the error stays above ``tol``."""
    rows, columns, unit = rows[allowed], columns[allowed], float(np.append(a, b).max()) / UNITS
    if not unit > 0:
        return False
    (least_a, most_a), (least_b, most_b) = _units(a, unit), _units(b, unit)
    share = tol / 2  # Mass that cannot move counts twice in the error: in a row and in a column.
    # Points that outweigh all their partners are the usual cause, and need no flow.
    for own, other, supply, capacity in (
        (rows, columns, least_a, most_b),
        (columns, rows, least_b, most_a),
    ):
        surplus = supply - np.bincount(own, capacity[other], len(supply))
        if surplus[surplus > 0].sum() * unit > share:
            return True
    return not _can_move(least_a.sum() - share / unit, rows, columns, least_a, most_b)


def _can_move(amount: float, rows: Host, columns: Host, supply: Host, capacity: Host) -> bool:
    from .._compiled.flow import can_move  # It imports numba, which other costs may not need.

    return can_move(amount, rows, columns, supply, capacity)
