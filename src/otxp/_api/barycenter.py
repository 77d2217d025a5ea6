"""`barycenter`."""

from .._arrays import Array, ArrayLike, public
from .._costs.grid import layout_of
from .._input.checks import unflatten_cells
from .._input.entropic import MAX_ITER, admit_iters, stopping
from .._input.measures import admit_measures
from .._sinkhorn.options import Focus
from .._sinkhorn.run import run_barycenter
from .types import CostLike


@public
def barycenter(
    cost: CostLike,
    measures: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    eps: ArrayLike | None = None,
    debias: bool = True,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
) -> Array:
    """The histogram that is closest, on weighted average, to the given ones.

    By default it minimises the mean `sinkhorn_divergence`, which does not blur (Janati, Cuturi and
    Gramfort, 2020). With ``debias=False`` it minimises the mean `Solution.value_entropy`.

    Parameters
    ----------
    cost : array of shape (..., n, n), PointCloud or Grid
        The cost within the support. Debiasing needs a symmetric one.
    measures : array of shape (..., k, n), or (..., k, *grid)
        Each is normalised to mass 1.
    weights : array of shape (..., k), optional
        The measures' shares; normalised, and equal by default.
    eps : float or array of the batch's shape, optional
        By default that of `sinkhorn`, for the costs under the measures' mean.
        When debiasing it is less if that would blur the measures' detail, down to the cost between
        neighbouring cells.
    debias : bool
    tol, max_iter, warn, progress
        As in `sinkhorn`. The error is the weighted mean L1 distance of the plans' marginals from
        the barycenter, plus that of its plan to itself when debiasing.
    iters : int, optional
        Run exactly this many plain iterations instead, and differentiate through them.

    Returns
    -------
    array of the shape of one measure, after the batch axes

    Notes
    -----
    On torch and JAX the result has first derivatives for the measures, the weights, the cost and
    ``eps``. They come from a linear solve at the solution, which keeps no iterations, takes
    ``tol``, ``max_iter`` and ``warn``, and warns if it is inexact. Higher orders need ``iters``.

    Examples
    --------
    >>> import numpy as np, otxp
    >>> ends = np.eye(5)[[0, 4]]
    >>> otxp.barycenter(otxp.Grid(np.arange(5.0)), ends, eps=0.1).round(2)
    array([0., 0., 1., 0., 0.])
    """
    problem = admit_measures(cost, measures, weights, eps, debias)
    options = stopping(problem.weights, tol, max_iter, warn, progress, Focus.MASS)
    result = run_barycenter(problem, options, admit_iters(iters))
    return unflatten_cells(result, layout_of(problem.stack.cost))
