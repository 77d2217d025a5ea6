"""Ground costs between two blocks of points, x (..., n, d) and y (..., m, d).

The metrics come first. The rest of the file computes squared distances, and then their derivatives.

Differences of coordinates are always accurate, but take a pass for each coordinate. The expansion
|x|^2 - 2 <x, y> + |y|^2 is one matrix product, but it has the rounding of |x|^2, however near y is.
So in high dimension the expansion is taken about a ``centre`` (..., 1, d) amid the data, and the
pairs for which it still cancels are computed again from their differences.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

from .._backend import Array, library, may_differentiate, rows_at, tree_map, ulp, vecmat
from .._compiled import replaceable, run_compiled, run_detached
from .._core.arithmetic import safe_sqrt
from .._core.entries import at_even_quantiles

# Up to this dimension, differences by coordinate are about as fast as the expansion.
LOW_DIMENSION = 4
# A matrix product copies the columns' points once for each tile. To spread that cost, a tile gets
# this many rows for each coordinate, up to the second number.
ROWS_PER_COORDINATE, PRODUCT_ROWS = 4, 256
# The share of its digits that the expansion may lose before a pair is computed again: 6 bits in
# float32, and 13 in float64. A smaller share would send many ordinary pairs the slow way.
LOSS = 0.25
# The same for its derivative, in which lengths cancel and not their squares.
DERIVATIVE_LOSS = 0.375
# The points that are sampled to find a centre, or the typical distance to a neighbour. Rough
# estimates are enough for both.
SAMPLE = 16
# A sampled point is left out of the centre if its squared distance is this many times the typical.
OUTLYING = 64.0

Points = tuple[Array, Array, Array]  # x, y and the centre.

Metric = Callable[[Array, Array, Array], Array]


def sqeuclidean(x: Array, y: Array, centre: Array) -> Array:
    return library(x).with_derivative(
        _squares_derivative, _squares(x, y, centre), (x, y, centre), _formula
    )


def euclidean(x: Array, y: Array, centre: Array) -> Array:
    lib = library(x)
    if x.shape[-1] == 1:
        return cityblock(x, y, centre)
    if x.shape[-1] <= LOW_DIMENSION and may_differentiate((x, y)):
        squares = by_coordinate(x, y, lib.square)
    else:
        squares = _squares_for_a_root(x, y, centre)
    # The solver works on NumPy views, and torch rounds some square roots differently. So the root
    # is taken on views here too, and the plan is made of the costs that the solver saw.
    return lib.with_derivative(_root_rule, run_detached(_root, squares), squares, safe_sqrt)


def _root(squares: Array) -> Array:
    return library(squares).xp.sqrt(squares)


def _root_rule(distances: Array, squares: Array) -> Callable[[Array], Array]:
    """The distance has no derivative between equal points, where 0 is a subgradient."""
    xp, equal = library(distances).xp, distances == 0
    slope = xp.where(equal, 0.0, 0.5 / xp.where(equal, 1.0, distances))
    return lambda near: slope * near


def cityblock(x: Array, y: Array, centre: Array) -> Array:
    return by_coordinate(x, y, magnitude if may_differentiate((x, y)) else library(x).xp.abs)


def magnitude(x: Array) -> Array:
    """abs, with the derivative 0 at 0 in every library."""
    lib = library(x)
    return lib.xp.where(x == 0, 0.0, lib.xp.abs(x))


@dataclasses.dataclass(frozen=True)
class Power:
    """The metric |x - y|**p in float64, for exact solves. Its derivative is never taken."""

    p: float

    def __call__(self, x: Array, y: Array, centre: Array) -> Array:
        return sqeuclidean(x, y, centre) ** (self.p / 2)


def power_of(metric: Metric | None) -> float | None:
    """The p for which the metric is |x - y|**p, if there is one."""
    if isinstance(metric, Power):
        return metric.p
    return 2.0 if metric is sqeuclidean else 1.0 if metric is euclidean else None


# These costs are 1 - cos(angle), which is the squared distance between points that were scaled to
# length sqrt(1/2). For the correlation, validation has first taken each point `less_its_mean`.
ANGULAR = ("cosine", "correlation")
SQUARED = ("sqeuclidean", *ANGULAR)
METRICS = {
    "sqeuclidean": sqeuclidean,
    "euclidean": euclidean,
    "cityblock": cityblock,
    "cosine": sqeuclidean,
    "correlation": sqeuclidean,
}


def less_its_mean(x: Array) -> Array:
    """Each point less the mean of its coordinates. If they are all equal, that is exactly 0."""
    x = x - library(x).constant(x[..., :1])
    return x - library(x).xp.mean(x, axis=-1, keepdims=True)


def centre_of(y: Array, b: Array, *, prefer_origin: bool = False) -> Array:
    """A point amid those of y that have weight in b. A few outliers do not draw it away.

    With ``prefer_origin`` it is 0 if that is no farther from it than a typical point is. The
    expansion then loses about one bit, and needs no centred copy of the points.
    """
    lib = library(y)
    y, b = lib.constant((y, b))
    # The costs come from differences, so the plain mean will do.
    if y.shape[-1] <= LOW_DIMENSION:
        return vecmat(b / lib.total(b), y)[..., None, :]
    return run_detached(_centre_of_a_sample, y, b, prefer_origin=prefer_origin)


def _centre_of_a_sample(y: Array, b: Array, *, prefer_origin: bool) -> Array:
    """The mean of the points at even quantiles of ``b``, without those far from the rest."""
    lib = library(y)
    xp, y = lib.xp, rows_at(y, at_even_quantiles(b, SAMPLE))
    from_mean = squared_distance(y, xp.mean(y, axis=-2, keepdims=True))
    squares = squared_distance(y, rows_at(y, xp.argmin(from_mean, axis=-1, keepdims=True)))
    typical = _geometric_mean(squares)
    kept = xp.astype(squares <= OUTLYING * typical, y.dtype)
    centre = vecmat(kept / lib.total(kept), y)
    if prefer_origin:  # Two points are twice as far apart, in squares, as each is from the centre.
        is_near = (2 * lib.dot(centre, centre) <= typical) & (lib.total(squares) > 0)
        centre = xp.where(is_near, 0.0, centre)
    return centre[..., None, :]


def _squares_for_a_root(x: Array, y: Array, centre: Array) -> Array:
    """`sqeuclidean` with a more careful derivative, since a root magnifies the errors near 0."""
    return library(x).with_derivative(
        _careful_derivative, _squares(x, y, centre), (x, y, centre), _formula
    )


def _squares(x: Array, y: Array, centre: Array) -> Array:
    """The squared distances, without a derivative."""
    if x.shape[-1] <= LOW_DIMENSION:
        return squared_differences(*library(x).constant((x, y)))
    return run_detached(_by_product, x, y, centre)


def pairs(x: Array, y: Array) -> int:
    """The number of costs between x and y, over the whole batch."""
    return math.prod(x.shape[:-1]) * int(y.shape[-2])


def outweigh_costs(x: Array, y: Array) -> bool:
    """Whether the points have more coordinates than pairs, so that a pass over them counts."""
    (n, d), m = x.shape[-2:], y.shape[-2]
    return library(x).branches and (n + m) * d > n * m


@replaceable("streamed.matrix", pairs)
def squared_differences(x: Array, y: Array) -> Array:
    """The squared distances, from differences of the coordinates."""
    lib = library(x)

    def tile(x: Array, y: Array) -> tuple[Array, None]:
        return by_coordinate(x, y, lib.square), None

    return lib.map_rows(tile, x, y, y.shape[-2])[0]


def by_coordinate(x: Array, y: Array, term: Callable[[Array], Array]) -> Array:
    """The matrix of sum_k term(x_ik - y_jk), without an array of n x m x d entries."""
    total = term(x[..., :, None, 0] - y[..., None, :, 0])
    for k in range(1, x.shape[-1]):
        total = total + term(x[..., :, None, k] - y[..., None, :, k])
    return total


def squared_distance(x: Array, y: Array) -> Array:
    """|x - y|^2 for points (..., d) that broadcast against each other."""
    return _squared_lengths(x - y)


def factors(x: Array, y: Array, centre: Array) -> tuple[Array, Array]:
    """Two matrices of d + 2 columns whose product is the expansion."""
    lib = library(x)
    xp = lib.xp
    x, y = x - centre, y - centre
    xx, yy = lib.dot(x, x), lib.dot(y, y)
    left = xp.concat([x, xx, xp.ones_like(xx)], axis=-1)
    return left, xp.concat([-2 * y, xp.ones_like(yy), yy], axis=-1)


def with_factors(x: Array, y: Array, centre: Array) -> tuple[Array, Array]:
    """Each point followed by its row of `factors`, so that no tile has to compute those."""
    lib = library(x)
    left, right = factors(*lib.constant((x, y, centre)))
    return lib.xp.concat([x, left], axis=-1), lib.xp.concat([y, right], axis=-1)


def from_factors(x: Array, y: Array, centre: Array, *, by_columns: bool = False) -> Array:
    """`sqeuclidean` for points that come `with_factors`. It may lie in memory ``by_columns``."""
    d = centre.shape[-1]
    # On NumPy views, as in the solver, so that a solve and its results round the product alike.
    squares = run_detached(by_factors, x, y, by_columns=by_columns)
    return library(x).with_derivative(
        _squares_derivative, squares, (x[..., :d], y[..., :d], centre), _formula
    )


def by_factors(x: Array, y: Array, *, by_columns: bool = False) -> Array:
    """The values of `from_factors`, without a derivative."""
    # It is compiled at any size, or tiles of different sizes could round an entry differently.
    found = run_compiled("streamed.matrix_from_factors", x, y, entries=1, least=1, host=False)
    if found is not None:
        return cast(Array, found)
    lib, d = library(x), x.shape[-1] // 2 - 1
    left, right = x[..., d:], y[..., d:]
    expansion = lib.matmul(right, left.mT).mT if by_columns else lib.matmul(left, right.mT)
    return _without_cancellation(expansion, x[..., -2:-1], x[..., :d], y[..., :d])


def _by_product(x: Array, y: Array, centre: Array) -> Array:
    """The expansion for points that are used once. About the origin, it copies none of them.

    Copying them into `factors` pays only if the matrix is larger than they are: by far, unless a
    compiler fuses the copies.
    """
    lib, (n, d), m = library(x), x.shape[-2:], y.shape[-2]
    is_large = min(n, m) > max(PRODUCT_ROWS, ROWS_PER_COORDINATE * d)
    if is_large or (lib.traces and not outweigh_costs(x, y)):
        left, right = factors(x, y, centre)
        return _without_cancellation(lib.matmul(left, right.mT), left[..., -2:-1], x, y)

    def products(x: Array, y: Array, _: object = None) -> tuple[Array, Array, Array]:
        return lib.matmul(x, y.mT), lib.dot(x, x), lib.dot(y, y)

    def centred(x: Array, y: Array, centre: Array) -> tuple[Array, Array, Array]:
        return products(x - centre, y - centre)

    # The branch also keeps XLA from fusing the sums into the product, which is 3 times slower.
    if lib.traces:
        squares, pp, qq = lib.either(centre == 0, products, centred, x, y, centre)
    else:
        chosen = products if lib.known_without_wait(centre == 0) else centred
        squares, pp, qq = chosen(x, y, centre)
    squares *= -2
    squares += pp
    squares += qq.mT
    return _without_cancellation(squares, pp, x, y)


def product_width(y: Array, dimension: int) -> int:
    """The ``width`` for which `Library.stream_rows` gives tiles that suit a product with y."""
    rows = min(ROWS_PER_COORDINATE * dimension, PRODUCT_ROWS)
    return min(y.shape[-2], library(y).streamed_tile(y) // rows)


def product_error(like: Array) -> float:
    """The largest relative error of a squared distance that is kept from the expansion."""
    return float(8 * ulp(like) ** (1 - LOSS))


def _without_cancellation(squares: Array, from_centre: Array, x: Array, y: Array) -> Array:
    """The expansion's ``squares``, with those that have lost too many digits computed again.

    ``from_centre`` holds the squared distances of x from the centre.
    """
    # Only a y that is about as far from the centre as x can cancel, so x's distance serves for
    # both.
    lib, least = library(x), ulp(x) ** LOSS * from_centre
    if _must_widen(x):
        return lib.at_least(_in_float64(x, y, lib.xp.zeros_like(y[..., :1, :]), lib.matmul), 0.0)
    return lib.recompute_below(squares, least, squared_distance, x, y)


def _must_widen(like: Array) -> bool:
    """Whether the expansion is taken in float64, because no value may choose a branch.

    That is so with ``check=False``, where the pairs that cancel cannot be searched for.
    """
    lib = library(like)
    return not lib.branches and like.dtype != lib.floats(like)[1]


def _in_float64(
    x: Array, y: Array, centre: Array, matmul: Callable[[Array, Array], Array]
) -> Array:
    xp = library(x).xp
    left, right = factors(*(xp.astype(p, xp.float64) for p in (x, y, centre)))
    return xp.astype(matmul(left, right.mT), x.dtype)


def expansion_differentiates(sample: Array, x: Array, y: Array, centre: Array) -> Array:
    """Whether the expansion's derivative is accurate enough, given the costs of `some_rows` of x.

    Its rounding is in proportion to the distance from the centre. That must be small beside the
    distance between neighbours, over which mass moves.
    """
    lib = library(x)
    xp = lib.xp
    sample, x, y, centre = lib.constant((sample, x, y, centre))
    nearest = xp.min(xp.where(sample > 0, sample, math.inf), axis=-1)
    spacing = _geometric_mean(nearest)
    radius = xp.maximum(*(lib.largest(_squared_lengths(p - centre)) for p in (x, y)))
    return radius * float(ulp(x) ** (2 * DERIVATIVE_LOSS)) <= spacing


def some_rows(x: Array) -> Array:
    """About `SAMPLE` rows, evenly spaced."""
    return x[..., :: 1 + x.shape[-2] // SAMPLE, :]


def _squares_derivative(squares: Array, points: Points) -> Callable[[Points], Array]:
    """Differentiate the expansion where that is accurate: it is far cheaper than d differences."""
    if 0 in squares.shape:  # The last tile of a stream may be empty.
        return lambda near: _expanded(*near)
    if _must_widen(squares):
        return lambda near: _in_float64(*near, library(squares).unread_matmul)
    fine = expansion_differentiates(some_rows(squares), *points)
    return lambda near: library(squares).either(fine, _expanded, _from_differences, *near)


def _careful_derivative(squares: Array, points: Points) -> Callable[[Points], Array]:
    """`_squares_derivative` judged by the nearest pair of all, and in a wider float if possible."""
    lib, dtype = library(squares), squares.dtype
    xp, wide = lib.xp, lib.bulk_float(squares)

    def widened(points: Points) -> Points:
        return tree_map(lambda p: xp.astype(p, wide, copy=False), points)

    if 0 not in squares.shape:
        apart = xp.where(squares > 0, lib.constant(squares), math.inf)
        squares = xp.min(apart, axis=(-2, -1), keepdims=True)
    rule = _squares_derivative(squares, widened(points))
    return lambda near: xp.astype(rule(widened(near)), dtype, copy=False)


def _expanded(x: Array, y: Array, centre: Array) -> Array:
    left, right = factors(x, y, centre)
    return library(x).unread_matmul(left, right.mT)


def _formula(points: Points) -> Array:
    """The squared distances in plain operations, for derivatives that follow no rule."""
    lib = library(points[0])
    return (
        _in_float64(*points, lib.matmul) if _must_widen(points[0]) else _from_differences(*points)
    )


def _from_differences(x: Array, y: Array, centre: Array) -> Array:
    return library(x).between_all(squared_distance, x, y)


def _squared_lengths(vectors: Array) -> Array:
    return library(vectors).dot(vectors, vectors)[..., 0]


def _geometric_mean(x: Array) -> Array:
    """The geometric mean of the positive entries, which a few huge ones hardly move."""
    lib = library(x)
    xp = lib.xp
    count = lib.at_least(lib.total(xp.astype(x > 0, x.dtype)), 1.0)
    return xp.exp(lib.total(xp.log(xp.where(x > 0, x, 1.0))) / count)
