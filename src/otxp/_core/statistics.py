"""Summaries of a whole cost, for each of which a class may register a cheaper version.

The extremes come first. Exact solvers, certificates and proofs of infeasibility need them. The
mean, maximum and standard deviation follow, which are units of a relative eps, as is `median`.
"""

import functools
import math

from .._backend import Array, library, namespace
from .arithmetic import root_mean_square, smallest_factor
from .cost import Cost


@functools.singledispatch
def may_forbid(cost: Cost) -> bool:
    """Whether an entry can be +inf."""
    return True


@functools.singledispatch
def entry_error(cost: Cost) -> float:
    """The relative error of a computed entry, where that is more than a few ulps, and else 0."""
    return 0.0


@functools.singledispatch
def best_columns(cost: Cost, g: Array) -> Array:
    """The column at which each row attains its `Cost.minima`, or -1 if all are forbidden."""
    return cost.map_rows(_best_columns, shared=(g[..., None, :],))[..., 0]


def _best_columns(block: Array, g: Array) -> Array:
    xp, reduced = namespace(block), block - g
    allowed = xp.min(reduced, axis=-1, keepdims=True) < math.inf
    return xp.where(allowed, xp.argmin(reduced, axis=-1, keepdims=True), -1)


@functools.singledispatch
def row_maxima(cost: Cost, b: Array) -> Array:
    """Each row's largest finite cost among the columns with weight, or -inf."""
    return cost.map_rows(_row_maxima, shared=(b[..., None, :],))[..., 0]


def _row_maxima(block: Array, b: Array) -> Array:
    lib = library(block)
    return lib.largest(lib.xp.where(lib.xp.isfinite(block) & (b > 0), block, -lib.xp.inf))


@functools.singledispatch
def row_bounds(cost: Cost, b: Array) -> Array:
    """Two numbers for each row, (..., n, 2), about its costs to the columns that have weight.

    The first is an upper bound on the magnitude of the finite costs. The second is 1 if any cost is
    +inf, and else 0.
    """
    return cost.map_rows(_row_bounds, shared=(b[..., None, :],))


def _row_bounds(block: Array, b: Array) -> Array:
    lib = library(block)
    xp = lib.xp
    block = xp.where(b > 0, xp.abs(block), 0.0)
    forbidden = block == xp.inf
    parts = xp.where(forbidden, 0.0, block), xp.astype(forbidden, block.dtype)
    return xp.concat([lib.largest(part) for part in parts], axis=-1)


@functools.singledispatch
def bilinear(cost: Cost, a: Array, b: Array) -> Array:
    """a @ C @ b. A forbidden pair makes it infinite only if both of its points have weight."""
    per_row = cost.map_rows(_bilinear, (a[..., None],), (b[..., None, :],))
    return namespace(a).sum(per_row, axis=-2)


def _bilinear(block: Array, a: Array, b: Array) -> Array:
    lib = library(block)
    return a * lib.xp.where(a == 0, 0.0, lib.dot(lib.xp.where(b == 0, 0.0, block), b))


@functools.singledispatch
def mean_cost(cost: Cost, a: Array, b: Array) -> Array:
    """The mean of the finite costs under a x b, for a and b of mass 1."""
    lib, plain = library(a), bilinear(cost, a, b)
    return lib.when(~lib.xp.all(plain < math.inf), lambda _: _mean_of_finite(cost, a, b), plain)


def _mean_of_finite(cost: Cost, a: Array, b: Array) -> Array:
    lib, moments = library(a), cost.map_rows(_moments, shared=(b[..., None, :],))
    mass = a * moments[..., 0]
    return lib.dot(mass, lib.xp.where(mass > 0, moments[..., 1], 0.0)) / lib.total(mass)


@functools.singledispatch
def largest_cost(cost: Cost, a: Array, b: Array) -> Array:
    """The largest finite cost between points that have weight."""
    return library(a).largest(namespace(a).where(a > 0, row_maxima(cost, b), -math.inf))


@functools.singledispatch
def deviation(cost: Cost, a: Array, b: Array) -> Array:
    """The standard deviation of the finite costs under a x b, for a and b of mass 1."""
    lib = library(a)
    mean = lib.dot(a, cost.map_rows(_row_means, shared=(b[..., None],))[..., 0])
    sums = cost.map_rows(_offset_sums, shared=(b[..., None], mean[..., None]))
    offset, square = lib.dot(a, sums[..., 0]), lib.dot(a, sums[..., 1])
    # These two passes are five times as fast as the robust formula. But they fail on infinite or
    # huge costs, and on a deviation that is as small as the rounding of the mean.
    plain = (square < math.inf) & (square > 2 * offset**2 + smallest_factor(a))
    found = lib.xp.sqrt(square - offset**2)
    return lib.when(~lib.xp.all(plain), lambda _: _robust_deviation(cost, a, b), found)


def _robust_deviation(cost: Cost, a: Array, b: Array) -> Array:
    """`deviation` by the law of total variance, from the moments of each row."""
    lib = library(a)
    xp = lib.xp
    moments = cost.map_rows(_moments, shared=(b[..., None, :],))
    mass, mean, within = a * moments[..., 0], moments[..., 1], moments[..., 2]
    mass = mass / lib.total(mass)
    # The means are taken as offsets from that of the heaviest row. So the deviation of a constant
    # cost is exactly 0.
    mean = mean - xp.take_along_axis(mean, xp.argmax(mass, axis=-1, keepdims=True), axis=-1)
    mean = xp.where(mass > 0, mean, 0.0)
    return root_mean_square(mass, xp.hypot(mean - lib.dot(mass, mean), within))


def _row_means(block: Array, b: Array) -> Array:
    return library(block).matmul(block, b)


def _offset_sums(block: Array, b: Array, mean: Array) -> Array:
    """Each row's means of C - mean and of its square, as (..., n, 2)."""
    offsets = block - mean
    return namespace(b).concat([_row_means(x, b) for x in (offsets, offsets * offsets)], axis=-1)


def _moments(block: Array, b: Array) -> Array:
    """For each row, (..., n, 3): the weight of its finite costs, their mean and their deviation."""
    lib = library(block)
    xp = lib.xp
    weights = xp.where(xp.isfinite(block), b, 0.0)
    mass = lib.total(weights)
    weights = weights / xp.where(mass > 0, mass, 1.0)
    pivot = xp.take_along_axis(block, xp.argmax(weights, axis=-1, keepdims=True), axis=-1)
    offsets = xp.where(weights > 0, block - pivot, 0.0)
    mean = lib.dot(weights, offsets)
    return xp.concat([mass, pivot + mean, root_mean_square(weights, offsets - mean)], axis=-1)
