"""Ground costs between two blocks of points, (..., n, d) and (..., m, d).

``centre`` (..., 1, d) is a point amid the data. Sums of squares are expanded about it, so that
little cancels.
"""

import math
from collections.abc import Callable

from .._arrays import Array, library, ulp
from .._kernels import replaceable

Metric = Callable[[Array, Array, Array], Array]

# Up to this dimension, differences by coordinate cost no more than a few passes and cancel nothing.
LOW_DIMENSION = 4


def sqeuclidean(x: Array, y: Array, centre: Array) -> Array:
    if x.shape[-1] > LOW_DIMENSION:
        return _expanded(x, y, centre)
    lib = library(x)
    squares = squared_differences(*lib.constant((x, y)))
    # The derivative of one product is far cheaper than that of d differences.
    return lib.with_derivative(as_expanded, squares, (x, y, centre))


def euclidean(x: Array, y: Array, centre: Array) -> Array:
    lib = library(x)
    xp = lib.xp
    if x.shape[-1] == 1:
        return cityblock(x, y, centre)
    if x.shape[-1] <= LOW_DIMENSION:
        squares, noise = _by_coordinate(x, y, xp.square), 0.0
    else:
        # The root magnifies what the expansion cancels, so spend the widest float on it.
        wide = lib.floats(x)[1]
        p, q, centre = (xp.astype(points, wide) for points in (x, y, centre))
        squares = _expanded(p, q, centre)
        noise = 8 * ulp(p) * lib.total(lib.constant(p - centre) ** 2)
    same = squares <= noise
    return xp.astype(xp.where(same, 0.0, xp.sqrt(xp.where(same, 1.0, squares))), x.dtype)


def cityblock(x: Array, y: Array, centre: Array) -> Array:
    return _by_coordinate(x, y, magnitude)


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


def pairs(x: Array, y: Array) -> int:
    return math.prod(x.shape[:-1]) * int(y.shape[-2])


@replaceable(pairs)
def squared_differences(x: Array, y: Array) -> Array:
    lib = library(x)
    return lib.map_rows(
        lambda x, y: (_by_coordinate(x, y, lib.xp.square), None), x, y, y.shape[-2]
    )[0]


def _by_coordinate(x: Array, y: Array, term: Callable[[Array], Array]) -> Array:
    total = term(x[..., :, None, 0] - y[..., None, :, 0])
    for k in range(1, x.shape[-1]):
        total = total + term(x[..., :, None, k] - y[..., None, :, k])
    return total


def factors(x: Array, y: Array, centre: Array) -> tuple[Array, Array]:
    """Two matrices of d + 2 columns whose product is |x|^2 - 2 <x, y> + |y|^2."""
    lib = library(x)
    xp = lib.xp
    x, y = x - centre, y - centre
    xx, yy = lib.dot(x, x), lib.dot(y, y)
    left = xp.concat([x, xx, xp.ones_like(xx)], axis=-1)
    return left, xp.concat([-2 * y, xp.ones_like(yy), yy], axis=-1)


def product(left: Array, right: Array, centre: Array) -> Array:
    return library(left).matmul(left, right.mT)


def _expanded(x: Array, y: Array, centre: Array) -> Array:
    return product(*factors(x, y, centre), centre)


def as_expanded(*_: Array) -> Callable[[tuple[Array, Array, Array]], Array]:
    return lambda inputs: _expanded(*inputs)
