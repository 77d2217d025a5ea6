"""The rows of values that are ranked, and the squashes that bring each row to (0, 1).

After a squash, one eps suits data of every scale.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from .._backend import Array, kept_within, library
from .._compiled import run_compiled

Squash: TypeAlias = Literal["sigmoid", "robust"] | None

# With fewer values than this in the whole batch, the portable code takes a few milliseconds at
# most, so nobody should wait seconds for numba to compile a faster version.
FEWEST_VALUES_TO_COMPILE = 2**10
# Beyond this many deviations the logistic function is 0 or 1 in any dtype.
SATURATED = 100.0


class Sample(NamedTuple):
    """Rows of values along the last axis. Padding has weight 0 and repeats a value of its row."""

    x: Array
    # The values by which x is ordered. They are x itself, unless a cast to the working dtype would
    # have made values tie. Then an offset was subtracted before the cast.
    keys: Array
    z: Array  # The squashed keys, from which the cost is computed.
    weights: Array  # They sum to the size, so that a mask of 0 and 1 stays as it is.
    size: Array  # The number of positive weights, (..., 1). It may be (1,) if all rows are full.
    # Of the shape of size. It is False for a row that is all padding, which is solved as a full
    # row of zeros.
    has_weight: Array

    @classmethod
    def of(
        cls, x: Array, keys: Array | None, weights: Array | None, *, squash: Squash, copy: bool
    ) -> "Sample":
        """From checked rows. With ``copy``, a backward pass ignores later writes to ``x``."""
        lib, n = library(x), x.shape[-1]
        xp = lib.xp
        if weights is None:
            weights, size, heaviest = xp.ones_like(x), lib.full((1,), n, x), None
            has_weight = size > 0
        else:
            has_weight = xp.any(weights != 0, axis=-1, keepdims=True)
            weights = xp.where(has_weight, weights, 1.0)
            size = count_true(weights > 0, x)
            weights = weights / lib.constant(lib.largest(weights))  # Now the sum cannot overflow.
            weights = weights * (size / lib.total(weights))
            heaviest = xp.argmax(lib.constant(weights), axis=-1, keepdims=True)

        def with_padding_replaced(x: Array) -> Array:
            if heaviest is None:
                return lib.snapshot(x) if copy else x
            x = xp.where(has_weight, x, 0.0)
            return xp.where(weights > 0, x, lib.constant(lib.take(x, heaviest)))

        x = with_padding_replaced(x)
        keys = x if keys is None else with_padding_replaced(keys)
        z = SQUASHES[squash](keys, weights, size) if squash else keys
        return cls(x, keys, z, weights, size, has_weight)

    @property
    def is_padding(self) -> Array:
        return (self.weights == 0) | ~self.has_weight

    def averaged(self, average: Callable[[Array], Array]) -> Array:
        """``average(x)`` for a linear ``average``, without overflow or cancellation.

        It is applied to the values' offsets from a pivot, scaled to [-8, 8]. The pivot is the point
        of the row's range that is nearest to 0, so no offset is larger than its value.
        """
        lib, (low, high) = library(self.x), extent(self.x)
        pivot = lib.clip(0 * low, low, high)
        # XLA divides by multiplying with the inverse. The 8 keeps that from being subnormal.
        unit = lib.at_least(lib.xp.maximum(high - pivot, pivot - low) / 8, 1.0)
        return pivot + unit * kept_within(average((self.x - pivot) / unit), -8.0, 8.0)


def run_if_many(name: str, *arrays: Array, values: Array, **options: Any) -> Any:
    """The result of the compiled function ``name``, or None if the portable code must find it."""
    entries = math.prod(values.shape)
    return run_compiled(name, *arrays, entries=entries, least=FEWEST_VALUES_TO_COMPILE, **options)


def count_true(flags: Array, like: Array) -> Array:
    """How many flags of each row are true, as (..., 1) in the dtype of ``like``."""
    xp = library(flags).xp
    return xp.astype(xp.count_nonzero(flags, axis=-1, keepdims=True), like.dtype)


def extent(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry of each row, as constants."""
    lib = library(x)
    return lib.least(lib.constant(x)), lib.largest(lib.constant(x))


def centred(x: Array) -> Array:
    """``x`` shifted to the middle of [0, 1]. That changes no converged plan, and saves digits."""
    low, high = extent(x)
    return (x - (low / 2 + high / 2)) + 0.5


def move_axis(x: Array, source: int, destination: int) -> Array:
    """`moveaxis`, without the operation and its derivative if the axis stays where it is."""
    stays = (source - destination) % x.ndim == 0
    return x if stays else library(x).xp.moveaxis(x, source, destination)


def sigmoid(x: Array, weights: Array, size: Array) -> Array:
    """The logistic function of the standardised values, for weights that sum to ``size``."""
    return _logistic(_standardised(x, weights / size))


def robust(x: Array, weights: Array, size: Array) -> Array:
    """`sigmoid` about the median and in units of the interquartile range, unless that is 0."""
    lib, (pivot, median, spread, is_positive) = library(x), _halved_quartiles(x, weights, size)
    xp = lib.xp
    unit = xp.where(is_positive, spread, 1.0)
    # The derivative of a quotient squares the divisor, which could underflow. So divide by a
    # constant of the same size first, and then by a number that is 1.
    scale = lib.constant(unit)
    scores = lib.clip((x / 2 - pivot) - median, -SATURATED * scale, SATURATED * scale) / scale
    scores = xp.where(is_positive, scores / (unit / scale), _standardised(x, weights / size))
    return _logistic(scores)


def deviation(x: Array, weights: Array, size: Array) -> Array:
    """The unit of `sigmoid`, (..., 1)."""
    _, radius, relative = _moments(x, weights / size)
    return radius * relative


def interquartile_range(x: Array, weights: Array, size: Array) -> Array:
    """The unit of `robust`, (..., 1)."""
    *_, spread, is_positive = _halved_quartiles(x, weights, size)
    return library(x).xp.where(is_positive, 2 * spread, deviation(x, weights, size))


SQUASHES: dict[str, Callable[[Array, Array, Array], Array]] = {"sigmoid": sigmoid, "robust": robust}
UNITS = {"sigmoid": deviation, "robust": interquartile_range}


def _halved_quartiles(x: Array, weights: Array, size: Array) -> tuple[Array, Array, Array, Array]:
    """A pivot, the median's offset from it, the interquartile range, and whether that is positive.

    All are those of x / 2, whose differences cannot overflow. The pivot is one of the middle
    values, so that values which tie with it cancel exactly.
    """
    lib = library(x)
    xp, order = lib.xp, lib.xp.argsort(lib.constant(x), axis=-1)
    ordered, masses = lib.take(x, order), lib.take(weights, order)
    upto = xp.cumulative_sum(masses, axis=-1)
    middle = xp.count_nonzero(upto < size / 2, axis=-1, keepdims=True)
    pivot = lib.constant(lib.take(ordered, middle)) / 2
    ordered = ordered / 2 - pivot

    def quantile(q: float) -> Array:
        """The mean over one unit of weight, which starts at q (size - 1) as in `soft_quantile`."""
        ends, starts = (mass - q * (size - 1) for mass in (upto, upto - masses))
        return lib.dot(_in_unit_interval(ends) - _in_unit_interval(starts), ordered)

    spread = quantile(0.75) - quantile(0.25)
    is_positive = spread > SATURATED * float(xp.finfo(x.dtype).smallest_normal)
    return pivot, quantile(0.5), spread, is_positive


def _in_unit_interval(x: Array) -> Array:
    """x clipped to [0, 1]. At both kinks, its derivative is that from the right."""
    return library(x).xp.where(x >= 1, 1.0, library(x).at_least(x, 0.0))


def _standardised(x: Array, shares: Array) -> Array:
    offsets, _, unit = _moments(x, shares)
    return offsets / unit


def _moments(x: Array, shares: Array) -> tuple[Array, Array, Array]:
    """(x - mean) / radius, the radius, and deviation / radius, which is 1 for a constant row.

    The radius is half of the row's range. Bringing the row to [-1, 1] first means that neither an
    offset nor a scale costs digits.
    """
    lib, (low, high) = library(x), extent(x)
    xp, radius = lib.xp, high / 2 - low / 2
    x = (x - (low + radius)) / xp.where(radius > 0, radius, 1.0)
    x = x - lib.dot(shares, x)
    variance = lib.dot(shares, x * x)
    return x, radius, xp.sqrt(xp.where(variance > 0, variance, 1.0))


def _logistic(x: Array) -> Array:
    return (1 + library(x).xp.tanh(x / 2)) / 2
