"""`sinkhorn_divergence`."""

from .._arrays import Array, ArrayLike, public
from .._entropic.stopping import Focus
from .._input.entropic import MAX_ITER, admit_entropic, admit_iters, stopping, within_each_side
from .._input.form import Form
from .._losses.divergence import divergence
from .cloud import PointCloud
from .grid import Grid


@public
def sinkhorn_divergence(
    cost: PointCloud | Grid,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike | None = None,
    rho: ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
) -> Array:
    """OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, where OT is `Solution.value` at one shared eps.

    Unlike the entropic cost itself, it is 0 between equal measures and positive otherwise, so it
    can serve as a loss (Feydy and others, 2019). With ``rho`` it also has the term
    eps (mass of a - mass of b)^2 / 2 (Sejourne and others, 2019).

    Parameters
    ----------
    cost : PointCloud or Grid
    a, b, eps, rho, tol, max_iter, iters, warn, progress
        As in `sinkhorn`, except that ``rho`` is the same for both sides. The default eps is that
        of the problem between a and b. It changes with them, so give one when you train.

    Returns
    -------
    array of the batch's shape

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn_divergence(cloud, eps=1.0)), 6)
    4.0
    """
    if not isinstance(cost, Form):
        raise TypeError(
            f"cost is a {type(cost).__name__}, but must be a PointCloud or a Grid: the divergence "
            "also needs the costs within each measure."
        )
    if isinstance(rho, tuple):
        raise TypeError("rho is a tuple, but the divergence is symmetric and takes one value.")
    across = admit_entropic(cost, a, b, eps, rho)
    stop = stopping(across.a, tol, max_iter, warn, progress, Focus.VALUE)
    within = within_each_side(cost, across)
    return divergence(across, within, stop, admit_iters(iters), standard=cost._is_standard)
