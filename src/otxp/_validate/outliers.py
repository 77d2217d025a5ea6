"""Find the values that lie so far from the rest of their row that a squash would flatten the rest.

The rest is the row's core. It ends at a gap: the next value is many times as far from a centre as
any value of the core. Two centres are tried in turn. About 0, the gap finds additive masks, however
much of the row they cover. About the median, it finds a minority of outliers at any scale. A core
that one value still flattens gets a warning.
"""

import math

from .._backend import Array, Host, library
from .._errors import first_at, warn

# The least ratios of distances at a gap. A mask of -100 leaves the first beside logits of deviation
# 5. Beyond the second, the default eps blurs the core's values together. Skewed data such as
# lognormal often reach the second, so gaps about the median need the third.
CLEAR_RATIO, MASK_RATIO, OUTLIER_RATIO = 4.0, 10.0, 50.0
# By chance, j distances are all r times less than the next in one of r**j rows. A small core needs
# a ratio that chance gives in at most one of this many.
RARE = 1e4
# No smaller magnitude is taken for a mask, so that probabilities and rounding noise about 0 are not
# read as masked rows. Logits plus the mildest usual mask, -100, exceed it.
LEAST_MASK = 50.0
# A mask of -1e3 or beyond leaves no magnitude between these two, if no logit exceeds the first.
LARGEST_LOGIT, LEAST_LARGE_MASK = 150.0, 850.0
# Beside a single small value, more magnitudes than this are data, such as a point's distances.
MOST_MASKS = 3
# A gap must exceed its ratio by this factor, lest rounding decide between numbers like 100 and 1e4.
MARGIN = 1.001
# A row is flattened if all but one end lies within this share of its range. Fewer values than
# FEWEST_FLATTENED are often that close by chance.
FLAT, FEWEST_FLATTENED = 1e-3, 4


def find_outliers(x: Array, keys: Array, weights: Array) -> Array:
    """Which of the values with weight are outliers. ``keys`` is ``x`` less any origin."""
    lib, present = library(x), weights > 0
    xp, small = lib.xp, lib.largest(lib.xp.abs(x)) < LEAST_MASK
    several, single = lib.either(small, _without_masks, _below_masks, x, present)
    core = _near_median(keys, several)
    # One small value beside a tight majority is the outlier itself, as -1 is among timestamps.
    return present & ~xp.where(xp.any(single & core, axis=-1, keepdims=True), single, core)


def _sorted(x: Array, present: Array) -> Array:
    return library(x).ordered(library(x).xp.where(present, x, math.inf))


def _differs_from_next(ordered: Array) -> Array:
    """True at the last of each run of equal finite values."""
    xp = library(ordered).xp
    return xp.concat([ordered[..., :-1] < ordered[..., 1:], ordered[..., -1:] < math.inf], axis=-1)


def _rare_ratio(count: Array, least: float) -> Array:
    """The ratio that a core of ``count`` free distances needs."""
    lib = library(count)
    return lib.at_least(RARE ** (1 / lib.at_least(count, 1.0)), least)


def _ends_at_gap(distances: Array, ratio: Array | float) -> Array:
    """Whether each sorted distance but the last is followed by over ``ratio`` times itself."""
    lib, inner, outer = library(distances), distances[..., :-1], distances[..., 1:]
    # The derivative for a core that is narrower than this could overflow.
    narrowest = math.sqrt(lib.xp.finfo(distances.dtype).smallest_normal)
    return (outer / (MARGIN * ratio) > inner) & (inner > narrowest) & (outer < math.inf)


def _radius(distances: Array, gaps: Array) -> Array:
    """The distance at the first gap, or infinity."""
    lib = library(distances)
    return lib.least(lib.xp.where(gaps, distances[..., :-1], math.inf))


def _near_median(x: Array, present: Array) -> Array:
    """The core about the median. It holds most of the distinct values, so ties have no say."""
    lib, x, n = library(x), x / 2, x.shape[-1]  # Differences of halves cannot overflow.
    xp, ordered = lib.xp, _sorted(x, present)
    distinct = _differs_from_next(ordered)
    # This settles most rows. If 3/4 of the values are distinct, a core spans 3/8 of all in order.
    run = 3 * n // 8
    radius = lib.least(ordered[..., run:] - ordered[..., : n - run]) / 2
    spread = (ordered[..., -1:] - ordered[..., :1]) / OUTLIER_RATIO < radius
    spread = spread & (4 * xp.count_nonzero(distinct, axis=-1, keepdims=True) >= 3 * n)
    return lib.either(
        spread, lambda present, *_: present, _before_gap, present, x, ordered, distinct
    )


def _before_gap(present: Array, x: Array, ordered: Array, distinct: Array) -> Array:
    lib, xp = library(x), library(x).xp
    places = xp.cumulative_sum(xp.astype(distinct, xp.int32), axis=-1)
    count = places[..., -1:]
    middle = (
        lib.least(xp.where(places > k, ordered, math.inf)) for k in ((count - 1) // 2, count // 2)
    )
    median = sum(value / 2 for value in middle)
    offsets = xp.abs(ordered - median)
    distances, inside = _sorted(offsets, distinct), lib.arange(x.shape[-1] - 1, x, x.dtype) + 1
    # Two close values are a near tie, unless both repeat.
    single = distinct & xp.concat([xp.ones_like(distinct[..., :1]), distinct[..., :-1]], axis=-1)
    repeat = distances[..., :-1] < lib.least(xp.where(single, offsets, math.inf))
    free = inside - 1 + xp.astype(repeat, x.dtype)  # One value only fixes the core's place.
    gaps = _ends_at_gap(distances, _rare_ratio(free, OUTLIER_RATIO))
    gaps = gaps & (free > 1) & (2 * inside > xp.astype(count, x.dtype))
    return present & ~(xp.abs(x - median) > _radius(distances, gaps))


def _without_masks(x: Array, present: Array) -> tuple[Array, Array]:
    return present, library(x).xp.zeros_like(present)


def _below_masks(x: Array, present: Array) -> tuple[Array, Array]:
    """The core about 0 that has several magnitudes; and that of only one, which may be empty."""
    lib = library(x)
    xp, sizes = lib.xp, lib.xp.abs(x)
    # Logits that are all 0 have no size to compare with. Beside negative values they get 1.
    sizes = xp.where((x == 0) & (lib.largest(x) == 0), 1.0, sizes)
    ordered = _sorted(sizes, present)
    distinct = _differs_from_next(ordered)
    count = xp.cumulative_sum(xp.astype(distinct & (ordered > 0), x.dtype), axis=-1)
    count, few = count[..., :-1], count[..., -1:] - count[..., :-1] <= MOST_MASKS
    inner, outer, farthest = ordered[..., :-1], ordered[..., 1:], lib.largest(sizes)
    high, plural = lib.largest(x), lib.arange(x.shape[-1] - 1, x) > 0
    clear, wide = _ends_at_gap(ordered, CLEAR_RATIO), _ends_at_gap(ordered, MASK_RATIO)

    # A tie is as unlikely by chance as one more small value: of the mask, or below a single size.
    ties = xp.astype(~distinct[..., 1:] | ((count == 1) & plural), x.dtype)
    rare = _ends_at_gap(ordered, _rare_ratio(count + ties, CLEAR_RATIO)) & ((count > 1) | few)
    # Masks that rise in steps leave only narrow gaps, but reach far.
    rare = rare & (wide | (farthest / (MARGIN * OUTLIER_RATIO) > inner))

    # Masks of the usual sizes need no rare gap. A row of one sign may be skewed, so it needs more.
    large = clear & (inner <= LARGEST_LOGIT) & (outer >= LEAST_LARGE_MASK)
    negative, mixed, small = high <= inner, high > 0, inner < LEAST_MASK
    mild = negative & plural & ((clear & mixed & small) | (wide & (mixed | small)))
    # One small magnitude is often there by chance, and that which zeros were given does not count.
    nonzero = count - xp.astype(high == 0, x.dtype)
    one_mask = (nonzero == 1) & plural & (farthest / 2 < outer)
    usual = (large | mild) & ((nonzero > 1) | one_mask | (few & (plural | negative)))

    gaps = (rare | usual) & (outer >= LEAST_MASK)
    several, single = _radius(ordered, gaps & (count > 1)), _radius(ordered, gaps & (count == 1))
    return present & ~(sizes > several), present & (sizes <= single) & (single < math.inf)


def warn_if_flattened(x: Array, z: Array, core: Array) -> None:
    """Tell of a ``core`` in which all but one end is close, and squashed to much the same z.

    Outside the core, ``x`` must repeat values of the core.
    """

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
        fine = lib.compiled(_is_spread, x, lib.constant(z), core)
        if not lib.known(fine):
            lib.report(tell, fine, staged=False)


def _has_a_middle(x: Array) -> Array:
    """Whether a value is far from both ends, which settles most rows in a few operations."""
    lib, x = library(x), x / 2
    above = x - lib.least(x)
    span = lib.largest(above)
    return lib.largest(lib.xp.minimum(above, span - above)) > FLAT * span


def _is_spread(x: Array, z: Array, core: Array) -> Array:
    """False where the core without one end of its range is close in x and in z, but not tied."""
    lib, x = library(x), x / 2
    xp, low, high = lib.xp, lib.least(x), lib.largest(x)

    def span(values: Array, among: Array) -> Array:
        top = lib.largest(xp.where(among, values, lib.least(values)))
        return top - lib.least(xp.where(among, values, top))

    def rest(values: Array) -> Array:
        return xp.minimum(span(values, core & (x > low)), span(values, core & (x < high)))

    close = rest(x)
    flat = (close > 0) & (close < FLAT * (high - low)) & (rest(z) < FLAT)
    return ~(flat & (xp.count_nonzero(core, axis=-1, keepdims=True) >= FEWEST_FLATTENED))
