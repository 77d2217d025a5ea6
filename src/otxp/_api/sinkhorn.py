"""`sinkhorn`."""

from typing import Any, Literal, cast

from .._backend import ArrayLike
from .._costs.sharded import gathered
from .._sinkhorn.problem import Focus
from .._sinkhorn.run import run
from .._validate.costs import ShardedMatrix
from .._validate.entropic import check_entropic, check_init
from .._validate.members import Support
from .._validate.options import MAX_ITER, check_iters, stopping
from .._validate.points import for_sinkhorn
from .._validate.problem import form_of
from .costs import CostLike
from .public import public
from .solution import Solution


@public
def sinkhorn(
    cost: CostLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    rho: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    mass: ArrayLike | Literal["max"] | None = None,
    init: Solution | tuple[ArrayLike, ArrayLike] | None = None,
    warn: bool = True,
    progress: bool = False,
    check: bool = True,
    relative: Literal["mean", "median", "std", "max"] | None = None,
) -> Solution:
    """Solve entropic optimal transport, on the device of the input.

    Finds the plan P with marginals a and b that minimises <P, C> + eps KL(P | a x b)
    (Cuturi, 2013). Annealing and acceleration are automatic.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud, Grid, Sparse or scipy.sparse matrix
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch. The rows of
        a torch ``DTensor`` may be sharded over processes, which then all make the same call.
    a, b : array, shapes (..., n) and (..., m), optional
        Weights of equal mass; uniform with mass 1 by default. Zeros are allowed.
    eps : float or array of the batch's shape, optional
        Regularisation, in the units of the cost. By default 0.05 times the spread of the costs:
        about their standard deviation, but without outliers, sentinels and constants of rows or
        columns. Derivatives treat it as a constant.
    tol : float, optional
        The `Solution.error` to reach: by default 1e-6 in float64 and 1e-4 in float32.
    max_iter : int
        The most pairs of passes over the cost.
    iters : int, optional
        Run exactly this many textbook iterations (g, then f) from f = 0 or ``init`` instead, and
        ignore ``tol``. Derivatives then flow through the steps.
    rho : float, array of the batch's shape, or a tuple of two, optional
        Replace the marginal constraints by rho KL(P 1 | a) + rho KL(P.T 1 | b), so that the
        masses may differ. A tuple gives each side its own, and inf holds that side exactly.
        Little mass moves at a cost of over a few times rho; `Solution.mass` tells how much did.
    mass : float, array of the batch's shape, or "max", optional
        Partial transport: move only this much, with P 1 <= a and P.T 1 <= b. The totals of a and b
        may then differ, and "max" is the smaller one. It must be positive, and excludes ``rho``.
    init : Solution or (f, g), optional
        Potentials to start from, in place of annealing. Derivatives treat them as constants.
    warn : bool
        Whether to warn if ``tol`` is not reached, here or in a derivative, if ``rho`` lets next to
        no mass move, or if rounding hides the differences between the costs.
    progress : bool
        Whether to show the error's way to ``tol`` in a tqdm bar.
    check : bool
        If False, only shapes are checked: bad values give NaN, and nothing warns. With ``iters``
        no value is read at all, so the call never waits for a device or breaks a compiled graph.
    relative : {"mean", "median", "std", "max"}, optional
        Take eps, by default 0.05, and rho as multiples of this statistic of the finite costs under
        a x b. Derivatives treat it as a constant, and `Solution.eps` is in the units of the cost.
        The median is exact, except for a `Grid` or a streamed cost of over 2**26 pairs. There it is
        that of 242,786 pairs, which are spread evenly by weight.

    Returns
    -------
    Solution

    Raises
    ------
    InfeasibleError
        If the forbidden pairs are shown to leave no plan.

    Examples
    --------
    >>> import otxp
    >>> solution = otxp.sinkhorn([[0.0, 1.0], [1.0, 0.0]], eps=1.0)
    >>> solution.plan.round(4)
    array([[0.3655, 0.1345],
           [0.1345, 0.3655]])
    """
    shards = ShardedMatrix.of(cost)
    form = for_sinkhorn(shards or form_of(cost), iters)
    if shards:
        a, b, eps, rho, mass = cast(Any, map(shards.processes.gathered, (a, b, eps, rho, mass)))
    problem, like = check_entropic(
        form, a, b, eps, rho, mass=mass, relative=relative, warn=warn, staged=iters is None
    )
    options = stopping(like, tol, max_iter, warn, progress, Focus.VALUE)
    potentials = gathered(problem.cost, init._start() if isinstance(init, Solution) else init)
    start = None if potentials is None else check_init(potentials, problem)
    even = a is None, b is None
    coupling, status = run(problem, options, check_iters(iters), start, even=even, like=like)
    return Solution._of(coupling, status, Support.of(form, coupling.problem))
