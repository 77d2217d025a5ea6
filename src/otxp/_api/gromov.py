"""Gromov-Wasserstein: between two spaces, between all pairs of many, and their barycenter."""

from collections.abc import Sequence
from typing import Literal

from .._backend import Array, ArrayLike, library, recast
from .._gromov.collections import Method, barycenter, pairwise
from .._gromov.coupling import GromovCoupling
from .._gromov.problem import Gromov, Start
from .._gromov.run import report_useless_plan, run_entropic, run_exact
from .._sinkhorn.problem import Focus
from .._validate.gromov import (
    Spaces,
    check_barycenter,
    check_eps,
    check_gromov_in_best_float,
    check_pairwise,
    start_at_plan,
    start_at_solution,
    with_potentials,
)
from .._validate.members import Side, Support
from .._validate.options import count, stopping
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
    mass: ArrayLike | Literal["max"] | None = None,
    relative: Literal["mean", "median", "std", "max"] | None = None,
    init: Solution | ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_STEPS,
    warn: bool = True,
    progress: bool = False,
) -> Solution:
    """Solve Gromov-Wasserstein transport: match two spaces by the costs within each.

    Use it for graphs, shapes or data sets that share no coordinates. It also solves fused
    Gromov-Wasserstein (``cost``), and the unbalanced (``rho``) and partial (``mass``) problems.

    It looks for the plan P with marginals a and b that minimises the energy sum (cx[i, k] - cy[j,
    l])^2 P[i, j] P[k, l], plus eps KL(P | a x b) (Memoli, 2011; Peyre, Cuturi and Solomon, 2016).
    Each step solves a transport problem whose cost is the energy's gradient. The problem is not
    convex: the result is a stationary plan, and another ``init`` may lead to a better one.

    Parameters
    ----------
    cx, cy : array, shapes (..., n, n) and (..., m, m), or PointCloud(x)
        The costs within each space. They must be finite, and need not be symmetric. One huge number
        may stand for "no path". Two clouds with squared Euclidean costs take memory in proportion
        to n + m.
    a, b : array, shapes (..., n) and (..., m), optional
        The weights of the points. Their totals must agree, unless you pass ``rho`` or ``mass``. By
        default they are uniform and sum to 1. Zeros are allowed.
    eps : float or array of the batch's shape, optional
        The entropic regularisation, on the same scale as POT's ``epsilon``. The default is like
        0.05 with ``relative="std"``, but ignores outliers and huge costs that stand for "no path".
        With ``eps=0`` each step is solved exactly, and the solution has `Solution.sparse_plan` and
        `Solution.assignment`. Under `jax.jit`, that 0 must be a constant.
    cost : array of shape (..., n, m) or PointCloud, optional
        Fused Gromov-Wasserstein: a cost between the two spaces, such as the distances between the
        features of their nodes. The energy is replaced by (1 - alpha) <P, cost> + alpha energy.
    alpha : float or array of the batch's shape
        The weight of the energy in the fused problem, from 0 to 1. Without ``cost`` it has no
        effect.
    rho : float, array of the batch's shape, or a tuple of two, optional
        Unbalanced transport: replace the marginal constraints by rho KL(P 1 | a) + rho KL(P.T 1 |
        b), as in `sinkhorn`.
    mass : float, array of the batch's shape, or "max", optional
        Partial transport: match only this much mass, with marginals of at most a and b, whose
        totals may then differ (Chapel, Alaya and Gasso, 2020). It must be positive. "max" is the
        smaller total: to find a part in a whole, give the points of both the same weight.
    relative : {"mean", "median", "std", "max"}, optional
        Read ``eps`` and ``rho`` as multiples of a unit: this statistic of cx, times that of cy,
        times the total mass. With ``cost``, the unit is alpha times that product, plus 1 - alpha
        times the statistic of ``cost``.
    init : Solution or array of shape (..., n, m), optional
        The plan to start from. Its marginals need not be a and b. The default is the product of the
        weights. With ``eps=0``, the default is a matching that preserves all costs (an isometry) if
        one is found, and otherwise the result of some entropic steps.
    tol : float, optional
        The `Solution.error` to reach: by default 1e-6 in float64 and 1e-4 in float32. It bounds the
        error of the marginals, and the share of the mass that another step would move. With
        ``eps=0`` it bounds the Frank-Wolfe gap, relative to the objective.
    max_iter : int
        The largest number of steps.
    warn : bool
        Whether to warn if ``tol`` is not reached, if ``rho`` or the default eps gives a plan that
        matches almost nothing, or if the default eps removes much of the mass.
    progress : bool
        Whether to show a progress bar. It needs tqdm.

    Returns
    -------
    Solution
        `Solution.value_quadratic` is the energy, and `Solution.value` is the whole objective.
        ``value`` has a first derivative with respect to all the arrays above except ``init``.
        Asking for any other derivative raises an error.

    See Also
    --------
    sinkhorn, emd : For points in the same space, or any cost between the two sides.
    pairwise_gromov_wasserstein : The values between all pairs of many spaces.

    Examples
    --------
    >>> import otxp
    >>> x = [[0, 0], [1, 0], [3, 0], [3, 4]]
    >>> y = [[0, 4, 3], [0, 0, 0], [0, 0, 3], [0, 0, 1]]  # The same shape, turned and shuffled.
    >>> otxp.gromov_wasserstein(otxp.PointCloud(x), otxp.PointCloud(y), eps=0).assignment()
    array([1, 3, 2, 0])
    """
    spaces = Spaces.of(cx, cy, cost)
    (task, regularisation, rounding), like = check_gromov_in_best_float(
        spaces, a, b, eps, alpha, rho, mass, relative, warn=warn
    )
    problem = task.problem
    options = stopping(like, tol, max_iter, warn, progress, Focus.MASS)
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
    return Solution._of(coupling, recast(status, problem.alpha.dtype, like.dtype), support)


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


@public
def pairwise_gromov_wasserstein(
    spaces: Sequence[ArrayLike | PointCloud] | ArrayLike,
    others: Sequence[ArrayLike | PointCloud] | ArrayLike | None = None,
    *,
    a: Sequence[ArrayLike | None] | ArrayLike | None = None,
    b: Sequence[ArrayLike | None] | ArrayLike | None = None,
    eps: float = 0,
    tol: float | None = None,
    max_iter: int = MAX_STEPS,
    warn: bool = True,
    progress: bool = False,
) -> Array:
    """Compute the matrix of Gromov-Wasserstein values between many spaces, such as graphs.

    Entry (s, t) is the value of `gromov_wasserstein` from ``spaces[s]`` to ``others[t]``. With
    ``eps=0`` that is the energy sum (cx[i, k] - cy[j, l])^2 P[i, j] P[k, l] of a stationary plan.
    Half of its square root is an upper bound on the distance of Memoli (2011). The pairs are solved
    on the CPU, on all cores.

    Parameters
    ----------
    spaces, others : list of arrays of shapes (n_k, n_k), or one array (k, n, n)
        The costs within each space. A `PointCloud` in a list stands for its matrix. Without
        ``others``, the values are among ``spaces``, and each pair is solved once.
    a, b : list of arrays of shapes (n_k,), or one array (k, n), optional
        The weights within ``spaces`` and within ``others``, uniform by default. Each space's are
        normalised to mass 1. Zeros mark padding.
    eps : float
        The entropic regularisation. With 0, each step is solved exactly. With a positive eps the
        values include eps KL(P | a x b), so the value from a space to itself is not 0.
    tol, max_iter, warn
        As in `gromov_wasserstein`, for each pair.
    progress : bool
        Show a bar that counts the pairs. It needs tqdm.

    Returns
    -------
    array of shape (len(spaces), len(others))
        It has first derivatives with respect to the costs and the weights. Computing them solves
        each pair again.

    Examples
    --------
    >>> import otxp
    >>> point, short, long = [[0]], [[0, 1], [1, 0]], [[0, 3], [3, 0]]
    >>> otxp.pairwise_gromov_wasserstein([point, short, long])
    array([[0. , 0.5, 4.5],
           [0.5, 0. , 2. ],
           [4.5, 2. , 0. ]])
    """
    sides, rounding = check_pairwise(spaces, others, a, b)
    options = stopping(sides[0].a, tol, max_iter, warn, progress, Focus.MASS)
    return pairwise(sides, Method(check_eps(eps, sides[0].a), options, rounding))


@public
def gromov_barycenter(
    spaces: Sequence[ArrayLike | PointCloud] | ArrayLike,
    *,
    size: int,
    a: Sequence[ArrayLike | None] | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    eps: float = 0,
    init: ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_STEPS,
    warn: bool = True,
) -> Array:
    """Compute the Gromov-Wasserstein barycenter: an average of graphs or other spaces.

    The result is the matrix of costs within a space of ``size`` points of equal weight. That space
    minimises the weighted mean `Solution.value` of `gromov_wasserstein` to the given ones. Each
    step solves for the plans P_k on the CPU, and then sets the costs to size^2 sum_k weights_k P_k
    C_k P_k.T (Peyre, Cuturi and Solomon, 2016). The problem is not convex: a further step would not
    change the result, but another ``init`` may give a better one.

    Parameters
    ----------
    spaces : list of k arrays of shapes (n_k, n_k), or one array (..., k, n, n)
        The costs C_k within each space, such as the lengths of a graph's shortest paths. A
        `PointCloud` in a list stands for its matrix.
    size : int
        The number of points of the barycenter.
    a : list of arrays of shapes (n_k,), or one array (..., k, n), optional
        The weights within each space, uniform by default. Each space's are normalised to mass 1.
        Zeros mark padding.
    weights : array of shape (..., k), optional
        How much each space counts in the average. They are normalised, and equal by default.
    eps : float
        With 0 the plans are exact. A positive one blurs them, and with them the result.
    init : array of shape (..., size, size), optional
        The costs to start from. By default, those between points of the space with the largest
        weight.
    tol : float, optional
        Stop once the plans' errors are at most ``tol``, and a step changes the costs (in root mean
        square) by at most ``tol`` times their standard deviation. By default 1e-6 in float64 and
        1e-4 in float32.
    max_iter : int
        The largest number of steps. It also limits each Gromov-Wasserstein solve within a step.
    warn : bool
        Whether to warn if ``tol`` is not reached.

    Returns
    -------
    array of shape (..., size, size)
        The order of its points has no meaning. Its diagonal is positive where a point stands for
        several.

    Notes
    -----
    With ``eps=0`` the result is differentiable with respect to the costs and ``weights``, provided
    that each plan is a vertex of the set of plans, as it is for Euclidean distances. Asking for any
    other derivative raises an error.

    Examples
    --------
    >>> import otxp
    >>> otxp.gromov_barycenter([[[0, 1], [1, 0]], [[0, 5], [5, 0]]], size=2, weights=[3, 1])
    array([[0., 2.],
           [2., 0.]])
    """
    number = count("size", size)
    problem, rounding = check_barycenter(spaces, number, a, weights, init)
    options = stopping(problem.weights, tol, max_iter, warn, False, Focus.MASS)
    return barycenter(problem, number, Method(check_eps(eps, problem.weights), options, rounding))
