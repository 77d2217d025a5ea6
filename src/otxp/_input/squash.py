"""Bring each row of values to (0, 1), so that one eps suits every scale."""

from collections.abc import Callable

from .._arrays import Array, Host, library
from .._errors import first_at, warn

# Beyond this many deviations the logistic function is 0 or 1 in any dtype.
SATURATED = 100.0
# A row is flattened if all but its outlier lie within this share of its range. Fewer values than
# FEWEST_FLATTENED are often that close by chance.
FLAT, FEWEST_FLATTENED = 1e-3, 4


def extent(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry of each row, as constants."""
    lib = library(x)
    return lib.least(lib.constant(x)), lib.largest(lib.constant(x))


def sigmoid(x: Array, weights: Array, size: Array) -> Array:
    """The logistic function of the standardised values, for weights that sum to ``size``."""
    return _logistic(_standardised(x, weights / size))


def robust(x: Array, weights: Array, size: Array) -> Array:
    """About the median, in units of the interquartile range. Where that is 0, as `sigmoid`."""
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
        ends = (lib.clip(mass - q * (size - 1), 0.0, 1.0) for mass in (upto, upto - masses))
        return lib.dot(next(ends) - next(ends), ordered)

    spread = quantile(0.75) - quantile(0.25)
    unit = xp.where(spread > 0, spread, 1.0)
    bound = SATURATED * lib.constant(unit)
    scores = lib.clip((x / 2 - pivot) - quantile(0.5), -bound, bound) / unit
    return _logistic(xp.where(spread > 0, scores, _standardised(x, weights / size)))


SQUASHES: dict[str, Callable[[Array, Array, Array], Array]] = {"sigmoid": sigmoid, "robust": robust}


def _standardised(x: Array, shares: Array) -> Array:
    lib = library(x)
    xp = lib.xp
    # First brought to [-1, 1] by constants, so that neither an offset nor a scale costs digits.
    low, high = extent(x)
    radius = high / 2 - low / 2
    x = (x - (low + radius)) / xp.where(radius > 0, radius, 1.0)
    x = x - lib.dot(shares, x)
    variance = lib.dot(shares, x * x)
    return x / xp.sqrt(xp.where(variance > 0, variance, 1.0))


def _logistic(x: Array) -> Array:
    return (1 + library(x).xp.tanh(x / 2)) / 2


def warn_if_flattened(x: Array, size: Array) -> None:
    """For `sigmoid`, which gives values that are close beside an outlier all the same rank."""

    def tell(fine: Host) -> None:
        place = first_at(~fine[..., 0])[1]
        warn(
            f"An outlier makes the other values of {'row ' + place if place else 'x'} look equal. "
            'Pass squash="robust", or give masked entries weight zero.',
            UserWarning,
        )

    lib = library(x)
    if x.shape[-1] >= FEWEST_FLATTENED and not lib.known(fine := lib.compiled(_is_spread, x, size)):
        lib.report(tell, fine, staged=False)


def _is_spread(x: Array, size: Array) -> Array:
    """False where one end of the range is a single value, and the rest is close to the other."""
    lib, (low, high) = library(x), extent(x)
    xp, x = lib.xp, lib.constant(x)
    above = high - lib.least(xp.where(x == low, high, x))
    below = lib.largest(xp.where(x == high, low, x)) - low
    rest = xp.minimum(above, below)
    return ~((rest > 0) & (rest < FLAT * (high - low)) & (size >= FEWEST_FLATTENED))
