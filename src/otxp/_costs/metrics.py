"""Ground costs between two blocks of points, (..., n, d) and (..., m, d).

``centre`` (..., 1, d) is a point amid the data, about which sums of squares are expanded.
"""

import math
from collections.abc import Callable

from .._backend import Array, library, tree_map, ulp
from .._compiled import replaceable, run_detached
from .._core.arithmetic import safe_sqrt
from .._core.entries import at_even_quantiles

# Squared distances between two blocks of points, (..., n, d) and (..., m, d).
#
# Differences are always right, but take a pass for each coordinate. The expansion
# |x|^2 - 2 <x, y> + |y|^2 is one matrix product, but its rounding is that of |x|^2, however near y
# is. So it is taken about a ``centre`` (..., 1, d) amid the data, and the pairs for which it still
# cancels are computed again from their differences.

# Up to this dimension, differences by coordinate cost no more than a few passes.
LOW_DIMENSION = 4
# A product copies the columns' points for each tile, so a tile gets this many rows for each
# coordinate, up to the second number.
ROWS_PER_COORDINATE, PRODUCT_ROWS = 4, 256
# The share of its digits that the expansion may lose: 6 bits in float32, and 13 in float64.
LOSS = 0.25
# A derivative cancels in lengths, not in their squares, and may lose this share of its digits.
DERIVATIVE_LOSS = 0.375
# Points that are sampled for a centre, or for the typical distance to a neighbour. Rough figures
# are enough.
SAMPLE = 16
# A point that is this many typical squared distances from the rest is left out of their centre.
OUTLYING = 64.0

Points = tuple[Array, Array, Array]  # x, y and the centre.


def sqeuclidean(x: Array, y: Array, centre: Array) -> Array:
    return library(x).with_derivative(_rule, _values(x, y, centre), (x, y, centre), _formula)


def squares_for_a_root(x: Array, y: Array, centre: Array) -> Array:
    """`sqeuclidean` with a more careful derivative, since a root magnifies what cancels."""
    return library(x).with_derivative(
        _squares_rule, _values(x, y, centre), (x, y, centre), _formula
    )


def _values(x: Array, y: Array, centre: Array) -> Array:
    if x.shape[-1] <= LOW_DIMENSION:
        return squared_differences(*library(x).constant((x, y)))
    return run_detached(_by_product, x, y, centre)


def centre_of(y: Array, b: Array) -> Array:
    """A point amid those that have weight in ``b``, which a few far ones do not draw away."""
    lib = library(y)
    y, b = lib.constant((y, b))
    if y.shape[-1] <= LOW_DIMENSION:  # No value depends on the centre.
        return lib.vecmat(b / lib.total(b), y)[..., None, :]
    return run_detached(_centre_of_a_sample, y, b)


def _centre_of_a_sample(y: Array, b: Array) -> Array:
    """The mean of the points at even quantiles of ``b``, without those far from the rest."""
    lib = library(y)
    xp, chosen = lib.xp, at_even_quantiles(b, SAMPLE)
    y = xp.take_along_axis(y, chosen[..., None], axis=-2)
    from_mean = squared_distance(y, xp.mean(y, axis=-2, keepdims=True))
    nearest = xp.argmin(from_mean, axis=-1, keepdims=True)[..., None]
    squares = squared_distance(y, xp.take_along_axis(y, nearest, axis=-2))
    kept = xp.astype(squares <= OUTLYING * _typical(squares), y.dtype)
    return lib.vecmat(kept / lib.total(kept), y)[..., None, :]


def pairs(x: Array, y: Array) -> int:
    return math.prod(x.shape[:-1]) * int(y.shape[-2])


@replaceable("streamed.matrix", pairs)
def squared_differences(x: Array, y: Array) -> Array:
    lib = library(x)

    def tile(x: Array, y: Array) -> tuple[Array, None]:
        return by_coordinate(x, y, lib.square), None

    return lib.map_rows(tile, x, y, y.shape[-2])[0]


def by_coordinate(x: Array, y: Array, term: Callable[[Array], Array]) -> Array:
    total = term(x[..., :, None, 0] - y[..., None, :, 0])
    for k in range(1, x.shape[-1]):
        total = total + term(x[..., :, None, k] - y[..., None, :, k])
    return total


def squared_distance(x: Array, y: Array) -> Array:
    """Between the points (..., d) that stand at the same place, after broadcasting."""
    return _lengths(x - y)


def factors(x: Array, y: Array, centre: Array) -> tuple[Array, Array]:
    """Two matrices of d + 2 columns whose product is the expansion."""
    lib = library(x)
    xp = lib.xp
    x, y = x - centre, y - centre
    xx, yy = lib.dot(x, x), lib.dot(y, y)
    left = xp.concat([x, xx, xp.ones_like(xx)], axis=-1)
    return left, xp.concat([-2 * y, xp.ones_like(yy), yy], axis=-1)


def with_factors(x: Array, y: Array, centre: Array) -> tuple[Array, Array]:
    """Each point followed by its row of `factors`, so that many tiles need not work that out."""
    lib = library(x)
    left, right = factors(*lib.constant((x, y, centre)))
    return lib.xp.concat([x, left], axis=-1), lib.xp.concat([y, right], axis=-1)


def from_factors(x: Array, y: Array, centre: Array) -> Array:
    """`sqeuclidean` for points that come `with_factors`."""
    d = centre.shape[-1]
    # A solve runs detached too, so its products and those of its results are rounded by one
    # library.
    squares = run_detached(by_factors, x, y)
    return library(x).with_derivative(_rule, squares, (x[..., :d], y[..., :d], centre), _formula)


# Compiled at any size, so that every pass has the same entries.
@replaceable("streamed.matrix_from_factors", lambda x, y: 1, least=1, host=False)
def by_factors(x: Array, y: Array) -> Array:
    d = x.shape[-1] // 2 - 1
    expansion = library(x).matmul(x[..., d:], y[..., d:].mT)
    return _mended(expansion, x[..., -2:-1], x[..., :d], y[..., :d])


def _by_product(x: Array, y: Array, centre: Array) -> Array:
    """The expansion for points that are used once, and so not worth copying into `factors`."""
    lib = library(x)
    p, q = x - centre, y - centre
    pp, qq = lib.dot(p, p), lib.dot(q, q)
    squares = lib.matmul(p, q.mT)
    squares *= -2
    squares += pp
    squares += qq.mT
    return _mended(squares, pp, x, y)


def product_width(y: Array, dimension: int) -> int:
    """The ``width`` to tell `Library.stream_rows` for products with the points y."""
    rows = min(ROWS_PER_COORDINATE * dimension, PRODUCT_ROWS)
    return min(y.shape[-2], library(y).streamed_tile(y) // rows)


def product_error(like: Array) -> float:
    """The share by which a square that `_mended` lets pass may be off."""
    return float(8 * ulp(like) ** (1 - LOSS))


def _mended(squares: Array, from_centre: Array, x: Array, y: Array) -> Array:
    # Only a y that is about as far from the centre as x can cancel, so x's distance measures both.
    lib, least = library(x), ulp(x) ** LOSS * from_centre
    if _widens(x):
        return lib.at_least(_in_float64(x, y, lib.xp.zeros_like(y[..., :1, :]), lib.matmul), 0.0)
    return lib.recompute_below(squares, least, squared_distance, x, y)


def _widens(like: Array) -> bool:
    """Where nobody may look for the pairs that cancel, all are given digits to spare."""
    lib = library(like)
    return not lib.branches and like.dtype != lib.floats(like)[1]


def _in_float64(
    x: Array, y: Array, centre: Array, matmul: Callable[[Array, Array], Array]
) -> Array:
    xp = library(x).xp
    left, right = factors(*(xp.astype(p, xp.float64) for p in (x, y, centre)))
    return xp.astype(matmul(left, right.mT), x.dtype)


def expansion_differentiates(sample: Array, x: Array, y: Array, centre: Array) -> Array:
    """Whether the expansion's derivative is good enough, given the squares of `some_rows`.

    Its rounding is that of the distance to the centre, which must be small beside the distances
    between neighbours, over which mass moves.
    """
    lib = library(x)
    xp = lib.xp
    sample, x, y, centre = lib.constant((sample, x, y, centre))
    nearest = xp.min(xp.where(sample > 0, sample, math.inf), axis=-1)
    spacing = _typical(nearest)
    radius = xp.maximum(*(lib.largest(_lengths(p - centre)) for p in (x, y)))
    return radius * float(ulp(x) ** (2 * DERIVATIVE_LOSS)) <= spacing


def some_rows(x: Array) -> Array:
    return x[..., :: 1 + x.shape[-2] // SAMPLE, :]


def _rule(squares: Array, points: Points) -> Callable[[Points], Array]:
    """The derivative of one product is far cheaper than that of d differences."""
    if 0 in squares.shape:  # The last tile of a stream may be empty.
        return lambda near: _expanded(*near)
    if _widens(squares):
        return lambda near: _in_float64(*near, library(squares).unread_matmul)
    fine = expansion_differentiates(some_rows(squares), *points)
    return lambda near: library(squares).either(fine, _expanded, _from_differences, *near)


def _squares_rule(squares: Array, points: Points) -> Callable[[Points], Array]:
    """Here the nearest pair of all must suit the expansion. A wider float helps it to."""
    lib, dtype = library(squares), squares.dtype
    xp, wide = lib.xp, lib.bulk_float(squares)

    def widened(points: Points) -> Points:
        return tree_map(lambda p: xp.astype(p, wide, copy=False), points)

    if 0 not in squares.shape:
        apart = xp.where(squares > 0, lib.constant(squares), math.inf)
        squares = xp.min(apart, axis=(-2, -1), keepdims=True)
    rule = _rule(squares, widened(points))
    return lambda near: xp.astype(rule(widened(near)), dtype, copy=False)


def _expanded(x: Array, y: Array, centre: Array) -> Array:
    left, right = factors(x, y, centre)
    return library(x).unread_matmul(left, right.mT)


def _formula(points: Points) -> Array:
    lib = library(points[0])
    return _in_float64(*points, lib.matmul) if _widens(points[0]) else _from_differences(*points)


def _from_differences(x: Array, y: Array, centre: Array) -> Array:
    return library(x).between_all(squared_distance, x, y)


def _lengths(vectors: Array) -> Array:
    """Squared, along the last axis."""
    return library(vectors).dot(vectors, vectors)[..., 0]


def _typical(x: Array) -> Array:
    """The geometric mean of the positive entries, which a few huge ones hardly move."""
    lib = library(x)
    xp = lib.xp
    count = lib.at_least(lib.total(xp.astype(x > 0, x.dtype)), 1.0)
    return xp.exp(lib.total(xp.log(xp.where(x > 0, x, 1.0))) / count)


Metric = Callable[[Array, Array, Array], Array]


def euclidean(x: Array, y: Array, centre: Array) -> Array:
    lib = library(x)
    if x.shape[-1] == 1:
        return cityblock(x, y, centre)
    if x.shape[-1] <= LOW_DIMENSION:
        squares = by_coordinate(x, y, lib.square)
    else:
        squares = squares_for_a_root(x, y, centre)
    # A solve is run_detached too, and torch rounds some roots otherwise than NumPy.
    return lib.with_derivative(_root_rule, run_detached(_root, squares), squares, safe_sqrt)


def _root(squares: Array) -> Array:
    return library(squares).xp.sqrt(squares)


def _root_rule(root: Array, squares: Array) -> Callable[[Array], Array]:
    xp, same = (
        library(root).xp,
        root == 0,
    )  # There it has no derivative, and 0 is a subgradient.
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
