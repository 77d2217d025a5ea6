"""``ot.partial``: transport of only a part of the mass."""

from typing import Literal

import otxp

from .._backend import ArrayLike, library, ulp
from .._validate.options import require_choice
from ._conventions import (
    DEFAULT_THRESHOLD,
    Log,
    Logged,
    Weights,
    constant,
    cost_relative_to,
    exact_log,
    last_error,
    linear_cost,
    number,
    public,
    require_only_tuning,
    solve_entropic,
    weighted_matrix,
)

__all__ = ["entropic_partial_wasserstein", "partial_wasserstein", "partial_wasserstein2"]

# POT's default threshold for the entropic problem cannot be reached. It counts as sinkhorn's.
UNREACHABLE = 1e-100


@public
def partial_wasserstein(
    a: Weights, b: Weights, M: ArrayLike, m: ArrayLike | None = None, nb_dummies: int = 1,
    log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute an exact plan that moves only the mass m, with `otxp.emd`.

    By default m is as much as the weights allow. The plan is not differentiable. The log is that of
    ``emd``, and has the cost as ``partial_w_dist`` too.
    """
    solution = _solve(a, b, M, m, kwargs)
    plan = constant(solution.plan, solution.error)
    return (plan, _log(solution)) if log else plan


@public
def partial_wasserstein2(
    a: Weights, b: Weights, M: ArrayLike, m: ArrayLike | None = None, nb_dummies: int = 1,
    log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the cost of the plan of `partial_wasserstein`. The log has that plan as ``T``."""
    solution = _solve(a, b, M, m, kwargs)
    if not log:
        return solution.value
    return solution.value, _log(solution) | {"T": constant(solution.plan, solution.error)}


def _solve(a: Weights, b: Weights, M: ArrayLike, m: ArrayLike | None, kwargs: Log) -> otxp.Solution:
    require_only_tuning(kwargs)
    return otxp.emd(*weighted_matrix(M, a, b), mass=_mass(m))


def _mass(m: ArrayLike | None) -> ArrayLike | Literal["max"]:
    return "max" if m is None else number("m", m)


def _log(solution: otxp.Solution) -> Log:
    value = solution.value
    return exact_log(solution, value) | {"partial_w_dist": value}


@public
def entropic_partial_wasserstein(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, m: ArrayLike | None = None,
    method: str = "sinkhorn", numItermax: int = 1000, stopThr: float = UNREACHABLE,
    verbose: bool = False, log: bool = False,
) -> Logged:  # fmt: skip
    """Compute an entropic plan that moves only the mass m, with `otxp.sinkhorn`.

    As in POT, the penalty is the plan's own entropy rather than KL(P | a x b). The log has ``err``,
    and <P, M> as ``partial_w_dist``.
    """
    require_choice("method", method.lower(), ("sinkhorn", "sinkhorn_log"))
    (cost, rows, columns), reg = weighted_matrix(M, a, b), number("reg", reg)
    threshold = DEFAULT_THRESHOLD if stopThr == UNREACHABLE else stopThr
    moved = cost_relative_to(None, cost, rows, columns, reg)
    # Moving all of two equal masses is the balanced problem, which is solved several times as fast.
    lib = library(cost)
    equal = lib.xp.abs(lib.total(rows) / lib.total(columns) - 1) <= 4 * ulp(cost)
    mass = None if m is None and lib.known(equal) else _mass(m)
    solution = solve_entropic(moved, rows, columns, threshold, numItermax, eps=reg, mass=mass)
    plan = solution.plan
    if not log:
        return plan
    return plan, {"err": last_error(solution.error), "partial_w_dist": linear_cost(plan, cost)}
