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
    """Solve entropic optimal transport (balanced, unbalanced or partial) by Sinkhorn's algorithm.

    It finds the plan P with row sums a and column sums b that minimises <P, C> + eps KL(P | a x b)
    (Cuturi, 2013). Here <P, C> is the sum of P * C, and a x b is the matrix of a_i b_j. The work is
    done on the device of the input. Annealing (eps-scaling) and acceleration are automatic.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud, Grid, Sparse or scipy.sparse matrix
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch. The rows of
        a torch ``DTensor`` may be sharded over processes, which then all make the same call.
    a, b : array, shapes (..., n) and (..., m), optional
        The weights of the sources and the targets. Their totals must agree, unless you pass ``rho``
        or ``mass``. By default they are uniform and sum to 1. Zeros are allowed.
    eps : float or array of the batch's shape, optional
        The entropic regularisation, in the units of the cost. A smaller one gives a sharper plan,
        and takes longer. The default is 0.05 times the spread of the costs. The spread is about
        their standard deviation, but ignores outliers, huge costs that stand for "forbidden", and
        constants added to a row or column. Derivatives treat that default as a constant.
    tol : float, optional
        The `Solution.error` to reach: by default 1e-6 in float64 and 1e-4 in float32.
    max_iter : int
        The largest number of iterations. Each is two passes (sums over all pairs) over the cost.
    iters : int, optional
        Run exactly this many textbook iterations, and ignore ``tol``. They start from f = 0 or
        ``init``, and each updates g and then f. Derivatives then flow through the iterations.
    rho : float, array of the batch's shape, or a tuple of two, optional
        Unbalanced transport: replace the marginal constraints by the penalty rho KL(P 1 | a) + rho
        KL(P.T 1 | b), so that the totals may differ. A tuple gives each side its own value, and inf
        keeps that side's constraint. Little mass moves between points whose cost is more than a few
        times rho. `Solution.mass` is the total that moved.
    mass : float, array of the batch's shape, or "max", optional
        Partial transport: move only this much mass, with no point sending or receiving more than
        its weight. The totals of a and b may then differ, and "max" is the smaller one. It must be
        positive, and cannot be combined with ``rho``.
    init : Solution or (f, g), optional
        An earlier solution, or its potentials (dual variables), to start from in place of
        annealing. Derivatives treat them as constants.
    warn : bool
        Whether to warn if the solve or a derivative does not reach ``tol``, if ``rho`` lets almost
        no mass move, or if rounding hides the differences between the costs.
    progress : bool
        Whether to show a progress bar. It needs tqdm.
    check : bool
        If False, only shapes are checked: bad values give NaN, and nothing warns. If ``iters`` is
        given too, no array's values are read, so the call never waits for a GPU or causes a graph
        break in ``torch.compile``.
    relative : {"mean", "median", "std", "max"}, optional
        Read ``eps`` (by default 0.05) and ``rho`` as multiples of this statistic of the finite
        costs, weighted by a x b. Derivatives treat the statistic as a constant, and `Solution.eps`
        is still in the units of the cost. The median is exact, except for a `Grid` or a streamed
        cost of more than 2**26 pairs. There it is estimated from 242,786 pairs, which are spread
        evenly by weight.

    Returns
    -------
    Solution
        It has the ``plan``, the transport cost ``value_linear`` and the objective ``value``.

    Raises
    ------
    InfeasibleError
        If the solver can prove that every plan would need a forbidden pair.

    See Also
    --------
    emd : The exact plan, without regularisation.
    sinkhorn_divergence : A loss that is 0 between equal distributions.
    gromov_wasserstein : For two spaces with no cost between them.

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
