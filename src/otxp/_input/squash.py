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


def warn_if_flattened(x: Array, z: Array, size: Array) -> None:
    """Values x that are close beside an outlier may be squashed to much the same z, and rank."""

    def tell(fine: Host) -> None:
        place = first_at(~fine[..., 0])[1]
        warn(
            f"An outlier makes the other values of {'row ' + place if place else 'x'} look equal. "
            'Give it weight zero, or make it infinite. squash="robust" helps too, if under a '
            "quarter of the values are outliers and the middle half are not all tied.",
            UserWarning,
        )

    lib = library(x)
    x = lib.constant(x)
    if x.shape[-1] >= FEWEST_FLATTENED and not lib.known(lib.compiled(_has_a_middle, x)):
        fine = lib.compiled(_is_spread, x, lib.constant(z), size)
        if not lib.known(fine):
            lib.report(tell, fine, staged=False)


def _has_a_middle(x: Array) -> Array:
    """Whether a value is far from both ends, which settles most rows in a few operations."""
    lib = library(x)
    above = x - lib.least(x)
    span = lib.largest(above)
    return lib.largest(lib.xp.minimum(above, span - above)) > FLAT * span


def _is_spread(x: Array, z: Array, size: Array) -> Array:
    """False where one end of the range is a single value, and the rest is close in x and in z."""
    lib, (low, high) = library(x), extent(x)
    xp, at_ends = lib.xp, (x == low, x == high)

    def rest(values: Array) -> Array:
        least, most = extent(values)
        above = most - lib.least(xp.where(at_ends[0], most, values))
        return xp.minimum(above, lib.largest(xp.where(at_ends[1], least, values)) - least)

    close = rest(x)
    flat = (close > 0) & (close < FLAT * (high - low)) & (rest(z) < FLAT)
    return ~(flat & (size >= FEWEST_FLATTENED))
