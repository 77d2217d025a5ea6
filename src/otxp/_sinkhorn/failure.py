"""Tell the caller why a solve has not converged, or is of no use."""

import math

import numpy as np

from .._arrays import Array, Host, library, ulp
from .._core.extremes import row_maxima
from .._core.problem import Problem
from .._errors import (
    NO_PARTIAL_PLAN,
    NO_PLAN,
    InfeasibleError,
    first_at,
    share_of,
    warn,
    warn_unconverged,
)
from .options import Options

# A relaxed plan is as good as empty if the costs leave less than this share of its mass.
LEAST_MASS = 1e-4
# A barycenter that lacks this much entropy covers a quarter fewer cells than its measures.
SPIKY = 0.3
# A histogram may still move by this much in L1. Debiasing at another eps would change it as much.
UNSETTLED = 0.01


def proves_infeasible(problem: Problem, g: Array) -> Array:
    """Whether a lower bound exceeds what any plan on allowed pairs could cost."""
    lib, a, b = library(problem.a), problem.a, problem.b
    xp = lib.xp
    f, g = problem.feasible_duals(g)
    if problem.relaxed:
        stranded = [lib.largest(x) == xp.inf for x in (f, g)]
        return (stranded[0] & (problem.source.slack == 0)) | (
            stranded[1] & (problem.target.slack == 0)
        )
    maxima = row_maxima(problem.cost, b)
    if problem.partial:
        lower, size = _earnings(problem, f, g)
        limit = problem.moved * lib.largest(xp.where(a == 0, -xp.inf, maxima))
        return (lower == xp.inf) | (lower > limit + math.sqrt(ulp(a)) * size)
    limit = lib.dot(a, xp.where((a == 0) | (maxima == -xp.inf), 0.0, maxima))
    lower, size = lib.dot(a, f) + lib.dot(b, g), lib.dot(a, xp.abs(f)) + lib.dot(b, xp.abs(g))
    return (lower == xp.inf) | (lower > limit + math.sqrt(ulp(a)) * size)


def _earnings(problem: Problem, f: Array, g: Array) -> tuple[Array, Array]:
    """The dual value of a partial problem at feasible duals, and the size of its terms."""
    lib, lower, size = library(f), 0 * problem.moved, 0 * problem.moved
    for side, x in zip(problem.bounds, (f, g), strict=True):
        masses = problem.moved * side.target_marginal(x)
        x = lib.xp.where(masses == 0, 0.0, x)
        lower, size = lower + lib.dot(masses, x), size + lib.dot(masses, lib.xp.abs(x))
    return lower, size


def is_stranded(stack: Problem) -> Array:
    """For the measures of a barycenter: whether some mass has no allowed pair at all."""
    xp = library(stack.a).xp
    stranded = (stack.cost.minima(xp.zeros_like(stack.b)) == math.inf) & (stack.a > 0)
    return xp.any(stranded, axis=(-2, -1))[..., None]


def raise_if_infeasible(infeasible: Host, *, partial: bool = False) -> None:
    if infeasible.any():
        place = first_at(infeasible[..., 0])[1]
        raise InfeasibleError(
            (NO_PARTIAL_PLAN if partial else NO_PLAN)
            + (f" This is problem {place} of the batch." if place else "")
        )


def warn_if_no_mass_moves(log_loss: Host) -> None:
    if (empty := log_loss > -math.log(LEAST_MASS)).any():
        share = share_of(empty)
        warn(
            f"rho is so far below the costs that next to no mass moves{share}: less than "
            f"{LEAST_MASS:g} of it. rho is in the units of the cost. Raise it, or give eps and rho "
            "as shares of the costs with sinkhorn's relative=.",
            UserWarning,
        )


def warn_if_unsettled(options: Options, error: Host) -> None:
    if np.any(error > math.sqrt(options.tol)):
        warn_unconverged(
            "The potentials of some very light points have not settled: those points exchange "
            "mass with each other, and the error is too coarse to see it. Lower tol, raise eps, "
            "or give them a weight of 0."
        )


def warn_if_too_blurred(options: Options, moved: Host, lost_entropy: Host) -> None:
    if np.any(lost_entropy > SPIKY):
        found = "The minimiser is far spikier than the measures."
    elif np.any(moved > max(UNSETTLED, math.sqrt(options.tol))):
        found = f"The error is within tol, but more steps move the histogram by {moved.max():.2g}."
    else:
        return
    warn_unconverged(
        f"eps is too large to debias this barycenter: it blurs the measures' detail. {found} "
        "Lower eps towards the cost between neighbouring cells, or pass debias=False."
    )


def warn_if_unconverged(options: Options, error: Host, converged: Host, n_iter: Host) -> None:
    if converged.all():
        return
    share = share_of(~converged)
    worst = np.max(error)
    if not worst > options.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif options.tol < 10 * np.finfo(error.dtype).eps:
        advice = f"That is near the rounding of {error.dtype}: raise tol."
    elif np.all(n_iter[~converged] < options.max_iter):
        advice = (
            f"More iterations would not help: {error.dtype} cannot resolve mass that crosses costs "
            "so far above eps, or a plan so much heavier than its weights. Use float64, raise eps, "
            "or normalise the weights."
        )
    else:
        advice = f"Raise eps, tol, or max_iter (now {options.max_iter})."
    warn_unconverged(
        f"Sinkhorn stopped at error {worst:.2g} with tol={options.tol:g}{share}. {advice}"
    )
