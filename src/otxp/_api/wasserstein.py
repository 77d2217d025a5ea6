"""`wasserstein_distance` and `sliced_wasserstein_distance`."""

from .._arrays import Array, ArrayLike, library, public
from .._input.clouds import admit_circle, admit_clouds, admit_order, admit_slices
from .._losses.wasserstein import exact, on_a_circle, sliced


@public
def wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 1,
    period: float | None = None,
) -> Array:
    """The exact p-Wasserstein distance: the least (sum_ij P_ij |x_i - y_j|**p)**(1 / p).

    On a line or a circle this takes sorts, on the device of the input. In more dimensions the plan
    comes from the network simplex on the host, as in `emd`.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Points, with the Euclidean distance. A one-dimensional array holds points on a line; a
        batch of lines is (..., n, 1).
    a, b : array, shapes (..., n) and (..., m), optional
        Weights, uniform by default. Each is normalised to mass 1.
    p : float
        The order, at least 1. A large one does not overflow.
    period : float, optional
        The points lie on a circle of this length, such as 2 pi for angles or 24 for hours, and
        mass goes the shorter way round. They have one coordinate, of any value.

    Returns
    -------
    array of shape (...)
        It has a derivative for points and weights, which is 0 where the distance is.

    Examples
    --------
    >>> import otxp
    >>> float(otxp.wasserstein_distance([3, 0], [0], a=[1, 3]))
    0.75
    >>> float(otxp.wasserstein_distance([[0, 0], [1, 0]], [[4, 4], [3, 4]], p=2))
    5.0
    >>> float(otxp.wasserstein_distance([23], [1], period=24))
    2.0
    """
    order = admit_order(p)
    if period is None:
        clouds, rounding = admit_clouds(x, y, a, b)
        return exact(clouds, p=order, rounding=rounding)
    clouds, length, rounding = admit_circle(x, y, a, b, period)
    return library(clouds.x).compiled(
        on_a_circle, clouds, period=length, p=order, rounding=rounding
    )


@public
def sliced_wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 2,
    directions: int | ArrayLike = 128,
    seed: int = 0,
) -> Array:
    """(The mean of W_p**p between the points' projections on random lines)**(1 / p).

    It needs only sorts, on the device of the input, and never exceeds `wasserstein_distance`.

    Parameters
    ----------
    x, y, a, b, p
        As in `wasserstein_distance`.
    directions : int, or array of shape (..., k, d)
        The number of lines; the sampling error falls with its square root. Or your own directions,
        one in each row. They are normalised, and the result has a derivative for them too.
    seed : int
        Random directions are the normalised rows of
        ``numpy.random.default_rng(seed).standard_normal((directions, d))``, for every problem of
        a batch and on every library. In training, pass a new seed at each step.

    Returns
    -------
    array of shape (...)

    Examples
    --------
    A shift by v in d dimensions gives about |v| / sqrt(d):

    >>> import otxp
    >>> round(float(otxp.sliced_wasserstein_distance([[0, 0]], [[1, 1]], directions=4096)), 1)
    1.0
    """
    order = admit_order(p)
    clouds, lines, rounding = admit_slices(x, y, a, b, directions, seed)
    return library(lines).compiled(sliced, clouds, lines, p=order, rounding=rounding)
