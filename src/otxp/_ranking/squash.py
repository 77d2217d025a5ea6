"""Bring each row of values to (0, 1), so that one eps suits every scale."""

from collections.abc import Callable

from .._backend import Array, library

# Beyond this many deviations the logistic function is 0 or 1 in any dtype.
SATURATED = 100.0


def extent(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry of each row, as constants."""
    lib = library(x)
    return lib.least(lib.constant(x)), lib.largest(lib.constant(x))


def sigmoid(x: Array, weights: Array, size: Array) -> Array:
    """The logistic function of the standardised values, for weights that sum to ``size``."""
    return _logistic(_standardised(x, weights / size))


def robust(x: Array, weights: Array, size: Array) -> Array:
    """About the median, in units of the interquartile range. Where that is 0, as `sigmoid`."""
    lib, (pivot, median, spread, usable) = library(x), _halved_quartiles(x, weights, size)
    xp = lib.xp
    unit = xp.where(usable, spread, 1.0)
    scale = lib.constant(unit)  # Taken out first, or the derivative would square it.
    scores = lib.clip((x / 2 - pivot) - median, -SATURATED * scale, SATURATED * scale) / scale
    return _logistic(xp.where(usable, scores / (unit / scale), _standardised(x, weights / size)))


def deviation(x: Array, weights: Array, size: Array) -> Array:
    """The unit of `sigmoid`, (..., 1)."""
    _, radius, relative = _moments(x, weights / size)
    return radius * relative


def interquartile_range(x: Array, weights: Array, size: Array) -> Array:
    """The unit of `robust`, (..., 1)."""
    *_, spread, usable = _halved_quartiles(x, weights, size)
    return library(x).xp.where(usable, 2 * spread, deviation(x, weights, size))


def _halved_quartiles(x: Array, weights: Array, size: Array) -> tuple[Array, Array, Array, Array]:
    """Of x / 2: a pivot, the median from there, the quartiles' distance, and whether it is any."""
    lib = library(x)
    xp, order = lib.xp, lib.xp.argsort(lib.constant(x), axis=-1)
    ordered, masses = (xp.take_along_axis(part, order, axis=-1) for part in (x, weights))
    upto = xp.cumulative_sum(masses, axis=-1)
    # From a value in the middle, so that ties cancel exactly. Halves cannot overflow.
    middle = xp.count_nonzero(upto < size / 2, axis=-1, keepdims=True)
    pivot = lib.constant(xp.take_along_axis(ordered, middle, axis=-1)) / 2
    ordered = ordered / 2 - pivot

    def quantile(q: float) -> Array:
        """The mean of the unit of weight from q (size - 1) on, as in `soft_quantile`."""
        ends, starts = (mass - q * (size - 1) for mass in (upto, upto - masses))
        return lib.dot(_in_unit_interval(ends) - _in_unit_interval(starts), ordered)

    spread = quantile(0.75) - quantile(0.25)
    usable = spread > SATURATED * float(xp.finfo(x.dtype).smallest_normal)
    return pivot, quantile(0.5), spread, usable


def _in_unit_interval(x: Array) -> Array:
    """Clipped, with a derivative on [0, 1), so that at a kink it is that of one side."""
    return library(x).xp.where(x >= 1, 1.0, library(x).at_least(x, 0.0))


SQUASHES: dict[str, Callable[[Array, Array, Array], Array]] = {"sigmoid": sigmoid, "robust": robust}
SPREADS = {"sigmoid": deviation, "robust": interquartile_range}


def _standardised(x: Array, shares: Array) -> Array:
    x, _, unit = _moments(x, shares)
    return x / unit


def _moments(x: Array, shares: Array) -> tuple[Array, Array, Array]:
    """``x`` less its mean over a constant radius, the radius, and the deviation over it or 1."""
    lib = library(x)
    xp = lib.xp
    # First brought to [-1, 1] by constants, so that neither an offset nor a scale costs digits.
    low, high = extent(x)
    radius = high / 2 - low / 2
    x = (x - (low + radius)) / xp.where(radius > 0, radius, 1.0)
    x = x - lib.dot(shares, x)
    variance = lib.dot(shares, x * x)
    return x, radius, xp.sqrt(xp.where(variance > 0, variance, 1.0))


def _logistic(x: Array) -> Array:
    return (1 + library(x).xp.tanh(x / 2)) / 2
