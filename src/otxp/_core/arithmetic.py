"""Arithmetic that stays finite at zero weights, and a soft minimum that is accurate at any eps.

Zero weights are ordinary input, so sums of exactly 0 occur everywhere. The functions here replace a
dangerous argument before they use it. Masking the result afterwards would give the right value, but
its derivative would still be NaN.
"""

import math

from .._backend import Array, library, namespace, ulp


def smallest_factor(like: Array) -> float:
    """A tiny number whose square is still a normal float of the dtype of ``like``."""
    return 1e-18 if like.dtype == namespace(like).float32 else 1e-153


def safe_divide(x: Array | float, divisor: Array) -> Array:
    """x / divisor, where a divisor of 0, such as the sum over an empty row, counts as 1."""
    return x / namespace(divisor).where(divisor == 0, 1.0, divisor)


def safe_sqrt(x: Array) -> Array:
    """The square root, with the derivative 0 at 0."""
    xp = namespace(x)
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


def log_of_positive(x: Array) -> Array:
    """log x, but 0 where x is 0."""
    xp = namespace(x)
    return xp.log(xp.where(x == 0, 1.0, x))


def log_of_masses(x: Array) -> Array:
    """log x, which is -inf at 0 and has the derivative 0 there."""
    return namespace(x).where(x == 0, -math.inf, log_of_positive(x))


def root_mean_square(weights: Array, x: Array) -> Array:
    """sqrt(<weights, x^2>) over the last axis, without overflow and ignoring zero weights."""
    lib = library(x)
    x = lib.xp.where(weights > 0, lib.xp.abs(x), 0.0)
    largest = lib.largest(x)
    x = x / lib.xp.where(largest > 0, largest, 1.0)
    return largest * lib.xp.sqrt(lib.dot(weights, x * x))


# The largest exponent at a weight of zero. Its exp is far enough from overflow, even in float32,
# for a derivative to multiply it by other factors.
LARGEST_AT_ZERO = 50.0


def capped_exponent(exponent: Array, weights: Array) -> Array:
    """The exponent, capped so that its exp is finite: a weight of 0 times inf would be NaN."""
    lib = library(exponent)
    largest = math.log(lib.xp.finfo(exponent.dtype).max) - 1
    return lib.xp.where(
        weights > 0, lib.at_most(exponent, largest), lib.at_most(exponent, LARGEST_AT_ZERO)
    )


def soft_minimum(values: Array, shares: Array, temperature: Array) -> Array:
    """-T log <shares, exp(-values / T)> over the last axis, which is kept. The shares sum to 1.

    The usual log-sum-exp is off by a rounding of the temperature T, which swamps the values once T
    is far above them. So this starts from an upper bound that is near the answer, and corrects it
    through expm1 and log1p.
    """
    lib = library(values)
    xp, (fixed, weights, fixed_temperature) = lib.xp, lib.constant((values, shares, temperature))
    mean = lib.dot(weights, xp.where(weights > 0, fixed, 0.0))
    # Both are upper bounds: the mean by Jensen's inequality, and the other because it keeps only
    # the largest term of the sum.
    above = xp.minimum(
        mean, -lib.largest(fixed_temperature * xp.log(weights) - xp.where(weights > 0, fixed, 0.0))
    )
    terms = terms_less_one(values, above, shares, temperature)
    return corrected_bound(above, lib.dot(shares, terms), temperature)


def terms_less_one(values: Array, above: Array, shares: Array, temperature: Array) -> Array:
    """exp((above - values) / T) - 1, where ``above`` is an upper bound on the soft minimum."""
    xp = library(values).xp
    start = xp.where(above == math.inf, 0.0, above)
    return xp.expm1(capped_exponent((start - values) / temperature, shares))


def corrected_bound(above: Array, mean_term: Array, temperature: Array) -> Array:
    """The soft minimum, from its upper bound and the weighted mean of `terms_less_one`."""
    lib = library(above)
    return above - temperature * lib.xp.log1p(lib.at_least(mean_term, ulp(above) - 1))
