"""Transport on a line. For any convex cost, the optimal plan keeps the points in order."""

from .._arrays import Array, library, ulp
from .._costs.metrics import magnitude

# An entry within the rounding is still real if it holds this share of the weight at either end.
REAL_SHARE = 2.0**-10


def monotone_plan(upto_a: Array, upto_b: Array) -> tuple[Array, Array, Array]:
    """The (rows, columns, masses) of the order-keeping plan, each of length n + m - 1.

    ``upto_a`` (..., n) and ``upto_b`` (..., m) are the running sums of the weights of sorted
    points, and end at the same mass. Every level in either starts a new entry.
    """
    lib = library(upto_a)
    xp, n = lib.xp, upto_a.shape[-1]
    levels = xp.concat([upto_a[..., :-1], upto_b[..., :-1]], axis=-1)
    order = xp.argsort(lib.constant(levels), axis=-1, stable=True)
    mass = upto_a[..., -1:]
    levels = lib.at_most(xp.take_along_axis(levels, order, axis=-1), mass)
    edges = xp.concat([xp.zeros_like(mass), levels, mass], axis=-1)
    rows = xp.cumulative_sum(xp.astype(order < n - 1, order.dtype), axis=-1, include_initial=True)
    columns = lib.arange(rows.shape[-1], rows, rows.dtype) - rows
    return rows, columns, edges[..., 1:] - edges[..., :-1]


def line_distance(x: Array, y: Array, a: Array, b: Array, *, p: float, rounding: float) -> Array:
    """W_p, (..., 1), between finite points (..., n) and (..., m) with equal batch axes.

    Weights have mass 1, to the share ``rounding``, and broadcast to their points. None is uniform.
    """
    lib = library(x)
    xp, n, m = lib.xp, x.shape[-1], y.shape[-1]
    if a is None and b is None and n == m:
        moves = xp.sort(x, axis=-1, stable=False) - xp.sort(y, axis=-1, stable=False)
        return power_mean(magnitude(moves), lib.full((1,), 1 / n, x), p)

    (x, a, upto_a), (y, b, upto_b) = _in_order(x, a), _in_order(y, b)
    batch = upto_a.shape[:-1] if b is None else upto_b.shape[:-1]
    upto_a, upto_b = xp.broadcast_to(upto_a, (*batch, n)), xp.broadcast_to(upto_b, (*batch, m))
    rows, columns, masses = monotone_plan(upto_a, upto_b)
    masses = xp.astype(masses, x.dtype, copy=False)
    lengths = magnitude(_take(x, rows) - _take(y, columns))

    # Levels that agree but for rounding leave a crumb between them. If that crosses a wide gap, a
    # large p would see nothing else. It keeps its derivative, which the duals are made of.
    fixed = lib.constant(masses)
    lighter = xp.minimum(_weight_at(a, rows, n, x), _weight_at(b, columns, m, x))
    slight = fixed <= rounding + (n + m) * 2.0**-52
    crumb = (slight & (fixed <= REAL_SHARE * lighter)) | (lighter == 0)
    # Among many levels, some are that close by chance. Those move no further than the rest.
    longest = lib.largest(xp.where(slight | crumb, 0.0, lib.constant(lengths)))
    return power_mean(lengths, masses - xp.where(crumb & (lengths > longest), fixed, 0.0), p)


def power_mean(lengths: Array, masses: Array, p: float) -> Array:
    """(sum of masses x lengths**p)**(1 / p) over the last axis, which is kept."""
    lib = library(lengths)
    xp = lib.xp
    if p == 1:
        return root(lib.total(masses * lengths), p)
    unit = lib.largest(xp.where(masses > 0, lib.constant(lengths), 0.0))
    unit = xp.where(unit > 0, unit, 1.0)
    # Only an entry without mass can be longer than the unit. Its cost must stay finite.
    ratios = lib.at_most(lengths / unit, max(ulp(lengths) ** (-1 / p), 1 + 4 * ulp(lengths)))
    return unit * root(lib.total(masses * ratios**p), p)


def root(total: Array, p: float) -> Array:
    """total**(1 / p), with the derivative 0 at 0."""
    xp = library(total).xp
    return xp.where(total == 0, 0.0, xp.where(total == 0, 1.0, total) ** (1 / p))


def _in_order(x: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The sorted points, their weights, and the running sums of those in the widest float."""
    lib = library(x)
    xp, n, wide = lib.xp, x.shape[-1], lib.floats(x)[1]
    if weights is None:
        upto = xp.reshape((lib.arange(n, x, wide) + 1) / n, (1,) * (x.ndim - 1) + (n,))
        return xp.sort(x, axis=-1, stable=False), None, upto
    order = xp.argsort(lib.constant(x), axis=-1, stable=False)
    weights = _take(xp.broadcast_to(weights, x.shape), order)
    upto = xp.cumulative_sum(xp.astype(weights, wide, copy=False), axis=-1)
    return _take(x, order), weights, upto / upto[..., -1:]


def _weight_at(weights: Array, index: Array, size: int, like: Array) -> Array:
    lib = library(like)
    return (
        lib.full((1,), 1 / size, like) if weights is None else _take(lib.constant(weights), index)
    )


def _take(x: Array, index: Array) -> Array:
    xp = library(x).xp
    return xp.take_along_axis(x, xp.broadcast_to(index, (*x.shape[:-1], index.shape[-1])), axis=-1)
