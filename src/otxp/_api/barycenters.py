"""Barycenters: of histograms on a fixed support, of clouds of free points, and of Gaussians."""

from collections.abc import Sequence
from typing import cast

from .._backend import Array, ArrayLike, Result
from .._barycenters.exact import run_exact
from .._barycenters.free_support import run_free
from .._barycenters.gaussian import run_gaussian
from .._barycenters.run import run_barycenter
from .._costs.grid import layout_of
from .._sinkhorn.problem import Focus
from .._validate.arrays import unflatten_cells
from .._validate.barycenters import check_exact_measures, check_free, check_measures, is_exact
from .._validate.gaussians import check_mixture
from .._validate.options import MAX_ITER, check_iters, stopping
from .costs import CostLike
from .public import public


@public
def barycenter(
    cost: CostLike,
    measures: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    eps: ArrayLike | None = None,
    rho: ArrayLike | None = None,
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

    With ``rho`` the divergence is that of the same ``rho``. With ``debias=False`` too, the
    barycenter q and the plans to it minimise the mean over the measures a of

        <P, C> + eps sum P (log P - 1) + rho KL(P 1 | a) + rho KL(P.T 1 | q)

    (Chizat et al., 2018). With ``eps=0`` it minimises the mean value of `emd`.

    Parameters
    ----------
    cost : array of shape (..., n, n), PointCloud or Grid
        The cost within the support. Debiasing needs a symmetric one.
    measures : array of shape (..., k, n), or (..., k, *grid)
        Each is normalised to mass 1, unless there is a ``rho``.
    weights : array of shape (..., k), optional
        The measures' shares; normalised, and equal by default.
    eps : float or array of the batch's shape, optional
        By default that of `sinkhorn`, for the costs under the measures' mean.
        When debiasing it is less if that would blur the measures' detail, down to the cost between
        neighbouring cells.

        The plain number 0 solves a linear program on the host, with HiGHS, and ignores ``debias``
        and the options for stopping. That takes at most 1024 cells, and 2**20 for the cells times
        the measures' positive entries; under `jax.jit` all entries count. Of several minimisers,
        it returns any one. Entries below 1e-10 of a measure's mass count as 0.
    rho : float or array of the batch's shape, optional
        The price of creating and destroying mass, as in `sinkhorn`, but one value for both sides.
        The measures keep their masses, and mass that is much further apart than this is not moved.
    debias : bool
    tol, max_iter, warn, progress
        As in `sinkhorn`. The error is the weighted mean L1 distance of the plans' marginals from
        the barycenter, plus that of its plan to itself when debiasing. With ``rho`` it is the
        distance from their targets, over the barycenter's mass.
    iters : int, optional
        Run exactly this many plain iterations instead, and differentiate through them.

    Returns
    -------
    array of the shape of one measure, after the batch axes

    Notes
    -----
    On torch and JAX the result has first derivatives for the measures, the weights, the cost,
    ``eps`` and ``rho``. They come from a linear solve at the solution, which keeps no iterations,
    takes ``tol``, ``max_iter`` and ``warn``, and warns if it is inexact. Higher orders need
    ``iters``. With ``rho`` and ``debias=False``, the derivative for an entry of 0 would be
    infinite, and is given as 0. With ``eps=0`` there are no derivatives.

    Examples
    --------
    >>> import numpy as np, otxp
    >>> ends = np.eye(5)[[0, 4]]
    >>> otxp.barycenter(otxp.Grid(np.arange(5.0)), ends, eps=0.1).round(2)
    array([0., 0., 1., 0., 0.])
    >>> otxp.barycenter(otxp.Grid(np.arange(5.0)), ends, weights=[1, 3], eps=0)
    array([0., 0., 0., 1., 0.])
    >>> otxp.barycenter(otxp.Grid(np.arange(5.0)), 8 * ends, eps=0.1, rho=0.1).round(2)
    array([2.83, 0.  , 0.  , 0.  , 2.83])
    """
    if is_exact(eps):
        exact = check_exact_measures(cost, measures, weights, rho, iters)
        return unflatten_cells(run_exact(exact), layout_of(exact.cost))
    problem = check_measures(cost, measures, weights, eps, debias, rho)
    options = stopping(problem.weights, tol, max_iter, warn, progress, Focus.MASS)
    result = run_barycenter(problem, options, check_iters(iters))
    return unflatten_cells(result, layout_of(problem.stack.cost))


@public
def free_barycenter(
    clouds: Sequence[ArrayLike] | ArrayLike,
    *,
    a: Sequence[ArrayLike | None] | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    init: ArrayLike | None = None,
    size: int | None = None,
    eps: ArrayLike = 0,
    tol: float | None = None,
    max_iter: int = 1000,
    iters: int | None = None,
    warn: bool = True,
) -> Array:
    """Points of equal weight that are closest, on weighted average, to the given clouds.

    They minimise the mean cost of transport to the clouds, for squared Euclidean distances (Cuturi
    and Doucet, 2014). Except on a line that is not convex: the result is a set of points that a
    further step would not move, and another ``init`` may give a slightly better one.

    Parameters
    ----------
    clouds : list of k arrays of shapes (n_k, d), or one array (..., k, n, d)
        If they come from `pad`, pass its weights as ``a`` too, or the padding counts as points.
    a : list of arrays of shapes (n_k,), or one array (..., k, n), optional
        The weights within each cloud, uniform by default. Each cloud's are normalised to mass 1.
    weights : array of shape (..., k), optional
        The clouds' shares; normalised, and equal by default.
    init : array of shape (..., size, d), optional
        The points to start from. By default, points of the cloud with the largest share.
    size : int, optional
        The number of points: by default that of ``init``, or else the largest n_k, or n.
    eps : float or array of the batch's shape
        With 0 the plans are exact, and found on the host. A positive one, in squared units of
        length, minimises the mean `Solution.value` of `sinkhorn` on the device of the input. That
        takes about eps / 2 off the variance in each direction.
    tol : float, optional
        Stop once a step moves the points by at most this share of the clouds' radius about their
        own means, both as a root mean square. By default 1e-6 in float64 and 1e-4 in float32.
    max_iter : int
        The most steps. Each solves one problem for each cloud.
    iters : int, optional
        Take exactly this many plain steps instead, and do not warn if the points still move.
    warn : bool
        Whether to warn if ``tol`` is not reached.

    Returns
    -------
    array of shape (..., size, d)

    Notes
    -----
    With ``eps=0`` the result has derivatives for the clouds and ``weights``. With a positive eps
    it needs ``iters``, and then has them for ``a`` and ``eps`` too. Any other raises an error.

    Examples
    --------
    >>> import otxp
    >>> otxp.free_barycenter([[[0, 0], [0, 2]], [[4, 1]]], weights=[3, 1])
    array([[1.  , 0.25],
           [1.  , 1.75]])
    """
    problem = check_free(clouds, a, weights, init, size, eps)
    options = stopping(problem.stack.y, tol, max_iter, warn, False, Focus.MASS)
    return run_free(problem, options, check_iters(iters))


@public
def gaussian_barycenter(
    means: ArrayLike, covariances: ArrayLike, *, weights: ArrayLike | None = None
) -> tuple[Result, Result]:
    """The Gaussian whose mean squared 2-Wasserstein distance from the given ones is least.

    Its mean is the weighted mean. Its covariance S is the weighted mean of (S^1/2 C S^1/2)^1/2 over
    the covariances C (Agueh and Carlier, 2011). An iteration finds it, to about 1e-8 of each
    deviation in float64 and 1e-6 in float32, and warns if it cannot.

    Parameters
    ----------
    means : array of shape (..., k, d)
    covariances : array of shape (..., k, d, d)
        Symmetric and positive semidefinite, to rounding. They may be singular. If all are, there
        may be several barycenters, and the result is one of them.
    weights : array of shape (..., k), optional
        The Gaussians' shares; normalised, and equal by default. One of weight 0 may be padding.

    Returns
    -------
    mean : array of shape (..., d)
    covariance : array of shape (..., d, d)

    Notes
    -----
    Both have first derivatives for all three arguments. Those of the covariance need one Gaussian
    of positive weight and full rank. For a singular one, they hold for changes that keep its rank.

    Examples
    --------
    >>> import otxp
    >>> covariances = [[[1, 0], [0, 0]], [[9, 0], [0, 16]]]
    >>> mean, covariance = otxp.gaussian_barycenter([[0, 0], [2, 4]], covariances)
    >>> mean, covariance.round(6)
    (array([1., 2.]), array([[4., 0.],
           [0., 4.]]))
    """
    return cast(tuple[Result, Result], run_gaussian(check_mixture(means, covariances, weights)))
