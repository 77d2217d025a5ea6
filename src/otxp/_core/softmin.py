"""The soft minimum of a vector, in a form that loses no digits at any temperature."""

import math

from .._arrays import Array, library, ulp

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
