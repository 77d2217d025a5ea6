"""`gromov_wasserstein`."""

from typing import Literal

from .._backend import Array, ArrayLike, library
from .._gromov.coupling import GromovCoupling
from .._gromov.problem import Gromov, Start
from .._gromov.run import report_useless_plan, run_entropic, run_exact
from .._sinkhorn.problem import Focus
from .._validate.gromov import (
    Spaces,
    check_gromov,
    start_at_plan,
    start_at_solution,
    with_potentials,
)
from .._validate.members import Side, Support
from .._validate.options import stopping
from .._validate.points import Points
from .costs import PointCloud
from .public import public
from .solution import Solution

MAX_STEPS = 1000


@public
def gromov_wasserstein(
    cx: ArrayLike | PointCloud,
    cy: ArrayLike | PointCloud,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike | None = None,
    cost: ArrayLike | PointCloud | None = None,
    alpha: ArrayLike = 0.5,
    rho: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    relative: Literal["mean", "median", "std", "max"] | None = None,
    init: Solution | ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_STEPS,
    warn: bool = True,
    progress: bool = False,
) -> Solution:
    """Match two spaces that share no coordinates, by the costs within each.

    Looks for the plan P with marginals a and b that minimises the energy
    sum (cx[i, k] - cy[j, l])^2 P[i, j] P[k, l], plus eps KL(P | a x b) (Memoli, 2011; Peyre, Cuturi
    and Solomon, 2016). Each step is a transport problem on the energy's gradient. The problem is
    not convex: the result is a stationary plan, and another ``init`` may lead to a better one.

    Parameters
    ----------
    cx, cy : array, shapes (..., n, n) and (..., m, m), or PointCloud(x)
        The costs within each space. They must be finite, and need not be symmetric. One huge number
        may stand for "no path". Two clouds with squared Euclidean costs take memory in proportion
        to n + m.
    a, b : array, shapes (..., n) and (..., m), optional
        Weights of equal mass; uniform with mass 1 by default. Zeros are allowed.
    eps : float or array of the batch's shape, optional
        Regularisation, as in POT. By default it is 0.05 of the unit of ``relative="std"``, taken
        without outliers and sentinels. At 0, which must not be traced, the steps are exact and the
        solution has the members of one of `emd`.
    cost : array of shape (..., n, m) or PointCloud, optional
        A cost between the spaces, for the fused problem (1 - alpha) <P, cost> + alpha energy.
    alpha : float or array of the batch's shape
        From 0 to 1. Without ``cost`` it has no effect.
    rho : float, array of the batch's shape, or a tuple of two, optional
        Replace the marginal constraints by rho KL(P 1 | a) + rho KL(P.T 1 | b), as in `sinkhorn`.
    relative : {"mean", "median", "std", "max"}, optional
        Take eps and rho as multiples of this statistic of cx, times that of cy and the mass. With
        ``cost`` the unit is alpha times that, plus 1 - alpha times the statistic of ``cost``.
    init : Solution or array of shape (..., n, m), optional
        The plan to start from. Its marginals are free. The default is the product of the weights;
        at ``eps=0`` it is an isometry if one is found, and else the result of some entropic steps.
    tol : float, optional
        The `Solution.error` to reach: by default 1e-6 in float64 and 1e-4 in float32. It bounds the
        error of the marginals, and the share of the mass that another step would move; at
        ``eps=0``, the share of the objective that another step could gain.
    max_iter : int
        The most steps.
    warn : bool
        Whether to warn if ``tol`` is not reached, or if ``rho`` or the default eps leave a plan
        that matches next to nothing, or if the default eps takes away much of the mass.
    progress : bool
        Whether to show the error's way to ``tol`` in a tqdm bar.

    Returns
    -------
    Solution
        `Solution.value_quadratic` is the energy. `Solution.value` is the whole objective, and has a
        first derivative for all the arrays above but ``init``. Other derivatives raise.

    Examples
    --------
    >>> import otxp
    >>> x = [[0, 0], [1, 0], [3, 0], [3, 4]]
    >>> y = [[0, 4, 3], [0, 0, 0], [0, 0, 3], [0, 0, 1]]  # The same shape, turned and shuffled.
    >>> otxp.gromov_wasserstein(otxp.PointCloud(x), otxp.PointCloud(y), eps=0).assignment()
    array([1, 3, 2, 0])
    """
    spaces = Spaces.of(cx, cy, cost)
    task, regularisation, rounding = check_gromov(spaces, a, b, eps, alpha, rho, relative)
    problem = task.problem
    options = stopping(problem.alpha, tol, max_iter, warn, progress, Focus.MASS)
    start = None if init is None else _start(problem, regularisation, init)
    if regularisation is None:
        coupling, status = run_exact(task, start, options, rounding)
    else:
        coupling, status = run_entropic(task, regularisation, start, options)
        if warn:
            default_eps = eps is None and relative is None
            report_useless_plan(task, coupling.step, status, default_eps=default_eps)
    support = None
    if isinstance(cx, Points) and isinstance(cy, Points):
        sides = Side.of(cx.x, problem.source.weights), Side.of(cy.x, problem.target.weights)
        support = Support(*sides, None)
    return Solution._of(coupling, status, support)


def _start(problem: Gromov, eps: Array | None, init: object) -> Start:
    """The start that ``init`` stands for. No derivative flows through it."""
    problem = library(problem.alpha).constant(problem)
    if not isinstance(init, Solution):
        return start_at_plan(problem, init, exact=eps is None)
    earlier = library(init.error).constant(init)
    if problem.streamed:
        start = start_at_solution(problem, earlier)
    else:
        start = start_at_plan(problem, earlier.plan, exact=eps is None)
    if eps is not None and isinstance(earlier._coupling, GromovCoupling):
        return with_potentials(start, problem, eps, earlier)
    return start
