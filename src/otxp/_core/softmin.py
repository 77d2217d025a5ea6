"""The soft minimum of a vector or of a cost's rows, losing no digits at any temperature."""

import functools
import math

from .._arrays import Array, library, namespace, ulp
from .cost import Cost

# The largest exponent at a weight of zero. Its exp must leave room for a derivative's products.
LARGEST_AT_ZERO = 50.0


def bounded(exponent: Array, weights: Array) -> Array:
    """The exponent, cut off where its exp would overflow and turn a weight of 0 into NaN."""
    lib = library(exponent)
    largest = math.log(lib.xp.finfo(exponent.dtype).max) - 1
    return lib.xp.where(
        weights > 0, lib.at_most(exponent, largest), lib.at_most(exponent, LARGEST_AT_ZERO)
    )


def soft_minimum(values: Array, shares: Array, temperature: Array) -> Array:
    """-T log <shares, exp(-values / T)> over the last axis, which is kept. Shares sum to 1.

    The usual log-sum-exp is off by a rounding of T, which swamps the values once T is far above
    them. So this starts from a bound near the answer, and adds the rest through expm1 and log1p.
    """
    lib = library(values)
    xp, (fixed, weights, heat) = lib.xp, lib.constant((values, shares, temperature))
    mean = lib.dot(weights, xp.where(weights > 0, fixed, 0.0))
    # Both are above the answer: the mean by Jensen's inequality, the other as its largest term.
    above = xp.minimum(
        mean, -lib.largest(heat * xp.log(weights) - xp.where(weights > 0, fixed, 0.0))
    )
    terms = excesses(values, above, shares, temperature)
    return from_above(above, lib.dot(shares, terms), temperature)


def excesses(values: Array, above: Array, shares: Array, temperature: Array) -> Array:
    """The terms of a soft minimum, less 1, about a number that is at most a little above it."""
    xp = library(values).xp
    start = xp.where(above == math.inf, 0.0, above)
    return xp.expm1(bounded((start - values) / temperature, shares))


def from_above(above: Array, mean_excess: Array, temperature: Array) -> Array:
    lib = library(above)
    return above - temperature * lib.xp.log1p(lib.at_least(mean_excess, ulp(above) - 1))


@functools.singledispatch
def soft_minima(cost: Cost, g: Array, b: Array, eps: Array) -> Array:
    """-eps log sum_j b_j exp((g_j - C_ij) / eps) for b of mass 1, exact at any eps."""
    return in_three_passes((cost, cost, cost), g, b, eps)


def in_three_passes(copies: tuple[Cost, Cost, Cost], g: Array, b: Array, eps: Array) -> Array:
    """`soft_minimum` of each row. Each pass reads its own copy of the cost."""
    xp, shared = namespace(g), (g[..., None, :], b[..., None, :])
    means = copies[0].map_rows(_means, shared=shared)[..., 0]
    above = xp.minimum(means, copies[1].minima(g + eps * xp.log(b)))
    sums = copies[2].map_rows(_mean_excesses, (above[..., None],), (*shared, eps[..., None]))
    return from_above(above, sums[..., 0], eps)


def _means(block: Array, g: Array, b: Array) -> Array:
    return library(b).matmul(namespace(b).where(b > 0, block - g, 0.0), b.mT)


def _mean_excesses(block: Array, above: Array, g: Array, b: Array, eps: Array) -> Array:
    return library(b).matmul(excesses(block - g, above, b, eps), b.mT)
