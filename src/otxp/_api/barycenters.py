"""Barycenters: of histograms on a fixed support, of clouds of free points, and of Gaussians."""

from collections.abc import Sequence
from typing import cast

from .._backend import Array, ArrayLike, Result, recast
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
from .._validate.precision import wider_points
from .._validate.problem import form_of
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
    """Compute the Wasserstein barycenter of histograms or images that share the same bins.

    The barycenter is the histogram whose weighted mean transport cost to the given ones is least.
    By default it minimises the mean `sinkhorn_divergence`, which does not blur (Janati, Cuturi and
    Gramfort, 2020). With ``debias=False`` it minimises the mean `Solution.value_entropy`.

    With ``rho`` the barycenter is unbalanced, and minimises the mean divergence with that ``rho``.
    With ``debias=False`` too, the barycenter q and the plans to it minimise the mean over the
    measures a of

        <P, C> + eps sum P (log P - 1) + rho KL(P 1 | a) + rho KL(P.T 1 | q)

    (Chizat et al., 2018). With ``eps=0`` it minimises the mean value of `emd`.

    Parameters
    ----------
    cost : array of shape (..., n, n), PointCloud or Grid
        The costs between the bins. Use a `Grid` for images. Debiasing needs a symmetric one.
    measures : array of shape (..., k, n), or (..., k, *grid)
        The k histograms or images. Each is normalised to sum to 1, unless you pass ``rho``.
    weights : array of shape (..., k), optional
        How much each measure counts in the average. They are normalised, and equal by default.
    eps : float or array of the batch's shape, optional
        The entropic regularisation. The default is that of `sinkhorn`, with the mean of the
        measures as weights. When debiasing, the default is lowered if it would blur the measures'
        detail, but not below the cost between neighbouring cells.

        The plain number 0 gives the exact barycenter, and ignores ``debias`` and the options for
        stopping. It solves a linear program on the CPU, with HiGHS. There may be at most 1024
        cells, and the number of cells times the number of positive entries in ``measures`` may be
        at most 2**20. Under `jax.jit` all entries count as positive. If there are several
        minimisers, any one is returned. Entries below 1e-10 of a measure's mass count as 0.
    rho : float or array of the batch's shape, optional
        Unbalanced transport: the price of creating and destroying mass, as in `sinkhorn`, but one
        value for both sides. The measures are not normalised, and mass does not move at a cost far
        above ``rho``.
    debias : bool
        Whether to remove the blur that ``eps`` causes. POT's ``barycenter`` does not.
    tol, max_iter, warn, progress
        As in `sinkhorn`. The error is the weighted mean L1 distance of the plans' marginals from
        the barycenter, plus that of the barycenter's plan to itself when debiasing. With ``rho`` it
        is the marginals' distance from their targets, divided by the barycenter's mass.
    iters : int, optional
        Run exactly this many plain iterations instead, and differentiate through them.

    Returns
    -------
    array of shape (..., n), or (..., *grid)

    See Also
    --------
    free_barycenter : For sets of points, which share no bins.
    gaussian_barycenter : For means and covariances.
    gromov_barycenter : For graphs, and other spaces that share no coordinates.

    Notes
    -----
    On torch and JAX the result has first derivatives with respect to the measures, the weights, the
    cost, ``eps`` and ``rho``. They come from a linear solve at the solution (implicit
    differentiation), so no iterations are stored. That solve obeys ``tol``, ``max_iter`` and
    ``warn``, and warns if it is inexact. Higher derivatives need ``iters``.

    With ``rho`` and ``debias=False``, the derivative with respect to an entry of 0 would be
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
    like, stack = problem.weights, problem.stack
    options = stopping(like, tol, max_iter, warn, progress, Focus.MASS)
    if wider := wider_points(form_of(cost), stack, stack.eps, warn=False):
        problem = check_measures(wider, measures, weights, eps, debias, rho)
    result = run_barycenter(problem, options, check_iters(iters))
    result = recast(result, result.dtype, like.dtype)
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
    """Compute the free-support Wasserstein barycenter: an average of sets of points.

    The result is a set of points of equal weight. They minimise the weighted mean cost of transport
    to the clouds, for squared Euclidean distances (Cuturi and Doucet, 2014). Except on a line, the
    problem is not convex: the result is a set of points that a further step would not move, and
    another ``init`` may give a slightly better one.

    Parameters
    ----------
    clouds : list of k arrays of shapes (n_k, d), or one array (..., k, n, d)
        If they come from `pad`, pass its weights as ``a`` too, or the padding counts as points.
    a : list of arrays of shapes (n_k,), or one array (..., k, n), optional
        The weights within each cloud, uniform by default. Each cloud's are normalised to mass 1.
    weights : array of shape (..., k), optional
        How much each cloud counts in the average. They are normalised, and equal by default.
    init : array of shape (..., size, d), optional
        The points to start from. By default, points of the cloud with the largest weight.
    size : int, optional
        The number of points of the barycenter. The default is that of ``init``, or else that of the
        largest cloud, padding included.
    eps : float or array of the batch's shape
        With 0 the plans are exact, and found on the CPU. A positive eps, in squared units of
        length, minimises the mean `Solution.value` of `sinkhorn` on the device of the input. That
        lowers the barycenter's variance by about eps / 2 in each direction.
    tol : float, optional
        Stop once a step moves the points by at most ``tol`` times the clouds' radius about their
        own means. Both the move and the radius are root mean squares. By default 1e-6 in float64
        and 1e-4 in float32.
    max_iter : int
        The largest number of steps. Each solves one transport problem for each cloud.
    iters : int, optional
        Take exactly this many plain steps instead, and do not warn if the points still move.
    warn : bool
        Whether to warn if ``tol`` is not reached.

    Returns
    -------
    array of shape (..., size, d)

    See Also
    --------
    barycenter : For histograms or images on the same bins.

    Notes
    -----
    With ``eps=0`` the result is differentiable with respect to the clouds and ``weights``. With a
    positive eps, derivatives need ``iters``, and also exist with respect to ``a`` and ``eps``.
    Asking for any other derivative raises an error.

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
    """Compute the Wasserstein (Bures-Wasserstein) barycenter of Gaussians.

    It is the Gaussian whose weighted mean squared 2-Wasserstein distance from the given ones is
    least. Its mean is the weighted mean of the means. Its covariance S is the weighted mean of
    (S^1/2 C S^1/2)^1/2 over the covariances C (Agueh and Carlier, 2011). An iteration finds it, to
    about 1e-8 of each standard deviation in float64 and 1e-6 in float32, and warns if it cannot.

    Parameters
    ----------
    means : array of shape (..., k, d)
    covariances : array of shape (..., k, d, d)
        Symmetric and positive semidefinite, to rounding. They may be singular. If all are, there
        may be several barycenters, and the result is one of them.
    weights : array of shape (..., k), optional
        How much each Gaussian counts in the average. They are normalised, and equal by default. A
        Gaussian of weight 0 may be padding.

    Returns
    -------
    mean : array of shape (..., d)
    covariance : array of shape (..., d, d)

    Notes
    -----
    Both results have first derivatives with respect to all three arguments. Those of the covariance
    need at least one Gaussian of positive weight and full rank. With respect to a singular
    covariance, the derivative is valid for changes that keep its rank.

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
