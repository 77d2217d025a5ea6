"""`gromov_wasserstein`."""

import math
from typing import Literal

from .._backend import Array, ArrayLike, library
from .._compiled import run_detached
from .._core.arithmetic import safe_divide
from .._exact.vertex import rounding_of
from .._gromov.coupling import GromovCoupling
from .._gromov.descent import Start, from_samples
from .._gromov.problem import Gromov, Terms
from .._gromov.run import report_useless_plan, run_entropic, run_exact
from .._sinkhorn.problem import Focus
from .._validate.gromov import Spaces, beside, check_gromov, check_plan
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
    relative: Literal["mean", "std", "max"] | None = None,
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
    relative : {"mean", "std", "max"}, optional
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
    problem, regularisation, units, sentinels, ulps = check_gromov(
        spaces, a, b, eps, alpha, rho, relative
    )
    options = stopping(units.typical, tol, max_iter, warn, progress, Focus.MASS)
    fixed = library(problem.alpha).constant(problem)
    start = None if init is None else _start(fixed, regularisation, init)
    if regularisation is None:
        solved = run_exact(problem, units, sentinels, start, options, rounding_of(ulps))
    else:
        start = start or run_detached(from_samples, fixed, regularisation)
        solved = run_entropic(problem, regularisation, units, sentinels, start, options)
        if warn:
            default = eps is None and relative is None
            report_useless_plan(fixed, solved[0].step, solved[1], units, default_eps=default)
    support = None
    if isinstance(cx, Points) and isinstance(cy, Points):
        sides = Side.of(cx.x, problem.source.weights), Side.of(cy.x, problem.target.weights)
        support = Support(*sides, None)
    return Solution._of(*solved, support)


def _start(problem: Gromov, eps: Array | None, init: object) -> Start:
    whole = eps is None and not problem.concave
    if isinstance(init, Solution):
        init = library(init.error).constant(init)
    lib, n, m = library(problem.alpha), *problem.shape
    if not isinstance(init, Solution) or not problem.streamed:
        plan = check_plan(problem, init.plan if isinstance(init, Solution) else init)
        start = Start.at(
            run_detached(Gromov.moments_of_matrix, problem, plan), plan if whole else None
        )
    else:
        # As in a plan, the mass at zero weights is dropped. A basis ends in a column of ones.
        a, b = (
            lib.xp.astype(x.weights > 0, problem.alpha.dtype)
            for x in (problem.source, problem.target)
        )
        basis = problem.bases[1] * b[..., None]
        # These check its shape.
        beside(problem, "init's marginal_a", init.marginal_a, (n,))
        beside(problem, "init's marginal_b", init.marginal_b, (m,))
        sums = a[..., None] * beside(problem, "init", init.apply(basis), (n, basis.shape[-1]))
        columns = beside(problem, "init", init.apply_transpose(a[..., None]), (m, 1))
        rows, columns = sums[..., -1], b * columns[..., 0]
        factor = (
            safe_divide(problem.mass, lib.total(rows)) if problem.balanced else 1 + 0 * problem.mass
        )
        core = problem.cx.lowered(sums) * factor[..., None]
        start = Start.at(Terms(core, factor * rows, factor * columns))
    if eps is None or not (
        isinstance(init, Solution) and isinstance(init._coupling, GromovCoupling)
    ):
        return start
    xp = lib.xp
    f, g, value, earlier, converged = (
        beside(problem, f"init's {name}", getattr(init, name), shape)
        for name, shape in (("f", (n,)), ("g", (m,)), ("value", ()), ("eps", ()), ("converged", ()))
    )
    same = (earlier[..., None] == lib.constant(eps)) & (converged[..., None] > 0)
    f, g = (xp.where(xp.isfinite(x), x, 0.0) for x in (f, g))
    return start._replace(potentials=(f, g), settled=xp.where(same, value[..., None], math.nan))
