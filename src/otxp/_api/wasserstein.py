"""`wasserstein_distance` and `sliced_wasserstein_distance`."""

import numpy as np

from .._arrays import Array, ArrayLike, library, public
from .._input.checks import count
from .._input.clouds import admit_clouds, admit_order
from .._losses.wasserstein import exact, sliced


@public
def wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 1,
) -> Array:
    """The exact p-Wasserstein distance: the least (sum_ij P_ij |x_i - y_j|**p)**(1 / p).

    On a line this takes a sort, on the device of the input. In more dimensions the plan comes from
    the network simplex on the host, as in `emd`.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Points, with the Euclidean distance. A one-dimensional array holds points on a line; a
        batch of lines is (..., n, 1).
    a, b : array, shapes (..., n) and (..., m), optional
        Weights, uniform by default. Each is normalised to mass 1.
    p : float
        The order, at least 1. A large one does not overflow.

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
    """
    order = admit_order(p)
    clouds, rounding = admit_clouds(x, y, a, b)
    return exact(clouds, p=order, rounding=rounding)


@public
def sliced_wasserstein_distance(
    x: ArrayLike,
    y: ArrayLike,
    *,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    p: float = 2,
    directions: int = 128,
    seed: int = 0,
) -> Array:
    """(The mean of W_p**p between the points' projections on random lines)**(1 / p).

    It needs only sorts, on the device of the input, and never exceeds `wasserstein_distance`.

    Parameters
    ----------
    x, y, a, b, p
        As in `wasserstein_distance`.
    directions : int
        The number of lines. The sampling error falls with its square root.
    seed : int
        The directions are the normalised rows of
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
    p, directions, seed = admit_order(p), count("directions", directions), count("seed", seed, 0)
    clouds, rounding = admit_clouds(x, y, a, b)
    lib, like = library(clouds.x), clouds.x
    drawn = np.random.default_rng(seed).standard_normal((directions, like.shape[-1]))
    lines = lib.from_numpy(drawn / np.linalg.norm(drawn, axis=1, keepdims=True), like, like.dtype)
    return lib.compiled(sliced, clouds, lines, p=p, rounding=rounding)
