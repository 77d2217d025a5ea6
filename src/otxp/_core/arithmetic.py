"""Arithmetic that stays finite at zero weights and accurate at any eps."""

import math

from .._backend import Array, library, namespace, ulp


def smallest_factor(like: Array) -> float:
    """A number whose square is safely normal."""
    return 1e-18 if like.dtype == namespace(like).float32 else 1e-153


def safe_divide(x: Array | float, divisor: Array) -> Array:
    """x / divisor, where a divisor of 0, the sum over an empty row, is taken for 1."""
    return x / namespace(divisor).where(divisor == 0, 1.0, divisor)


def safe_sqrt(x: Array) -> Array:
    """The square root, whose derivative at 0 is taken for 0."""
    xp = namespace(x)
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


def log_of_positive(x: Array) -> Array:
    """log x, or 0 for the sum over an empty row."""
    xp = namespace(x)
    return xp.log(xp.where(x == 0, 1.0, x))


def log_of_masses(x: Array) -> Array:
    """log x, whose derivative at 0 is taken for 0."""
    return namespace(x).where(x == 0, -math.inf, log_of_positive(x))


# The largest exponent at a weight of zero. Its exp must leave room for a derivative's products.
LARGEST_AT_ZERO = 50.0


def capped_exponent(exponent: Array, weights: Array) -> Array:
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
    return xp.expm1(capped_exponent((start - values) / temperature, shares))


def from_above(above: Array, mean_excess: Array, temperature: Array) -> Array:
    lib = library(above)
    return above - temperature * lib.xp.log1p(lib.at_least(mean_excess, ulp(above) - 1))


def root_mean_square(weights: Array, x: Array) -> Array:
    """Along the last axis, without squaring anything large or looking at zero weights."""
    lib = library(x)
    x = lib.xp.where(weights > 0, lib.xp.abs(x), 0.0)
    largest = lib.largest(x)
    x = x / lib.xp.where(largest > 0, largest, 1.0)
    return largest * lib.xp.sqrt(lib.dot(weights, x * x))
