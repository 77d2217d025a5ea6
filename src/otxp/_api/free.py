"""`free_barycenter`."""

from collections.abc import Sequence

from .._arrays import Array, ArrayLike, public
from .._free.run import run_free
from .._input.entropic import admit_iters, stopping
from .._input.free import admit_free
from .._sinkhorn.options import Focus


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
    problem = admit_free(clouds, a, weights, init, size, eps)
    options = stopping(problem.stack.y, tol, max_iter, warn, False, Focus.MASS)
    return run_free(problem, options, admit_iters(iters))
