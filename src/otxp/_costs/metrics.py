"""Ground costs between two blocks of points, (..., n, d) and (..., m, d).

``centre`` (..., 1, d) is a point amid the data, about which sums of squares are expanded.
"""

from collections.abc import Callable

from .._arrays import Array, library
from .._core.kernel import root
from .._kernels import opaque
from .squares import LOW_DIMENSION, by_coordinate, sqeuclidean, squares_for_a_root

Metric = Callable[[Array, Array, Array], Array]


def euclidean(x: Array, y: Array, centre: Array) -> Array:
    lib = library(x)
    if x.shape[-1] == 1:
        return cityblock(x, y, centre)
    if x.shape[-1] <= LOW_DIMENSION:
        squares = by_coordinate(x, y, lib.square)
    else:
        squares = squares_for_a_root(x, y, centre)
    # A solve is opaque too, and torch rounds some roots otherwise than NumPy.
    return lib.with_derivative(_root_rule, opaque(_root, squares), squares, root)


def _root(squares: Array) -> Array:
    return library(squares).xp.sqrt(squares)


def _root_rule(root: Array, squares: Array) -> Callable[[Array], Array]:
    xp, same = library(root).xp, root == 0  # There it has no derivative, and 0 is a subgradient.
    slope = xp.where(same, 0.0, 0.5 / xp.where(same, 1.0, root))
    return lambda near: slope * near


def cityblock(x: Array, y: Array, centre: Array) -> Array:
    return by_coordinate(x, y, magnitude)


# The cosine cost is the squared distance between points that were scaled to length sqrt(1/2).
METRICS = {
    "sqeuclidean": sqeuclidean,
    "euclidean": euclidean,
    "cityblock": cityblock,
    "cosine": sqeuclidean,
}


def magnitude(x: Array) -> Array:
    """abs, with the derivative 0 at 0 in every library."""
    lib = library(x)
    return lib.xp.where(x == 0, 0.0, lib.xp.abs(x))
