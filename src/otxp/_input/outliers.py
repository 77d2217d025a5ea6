"""Find the values that lie so far from the rest of their row that a squash would flatten the rest.

The rest is the row's core. It ends at a gap: the next value is many times as far from a centre as
any value of the core. Two centres are tried in turn. About 0, the gap finds additive masks, however
much of the row they cover. About the median, it finds a minority of outliers at any scale.
"""

import math

from .._arrays import Array, library

# The least ratios of distances at a gap. Beyond the first, the default eps blurs the core's
# values together. The second is larger, since skewed data such as lognormal often reach the first.
MASK_RATIO, OUTLIER_RATIO = 10.0, 50.0
# By chance, j distances are all r times less than the next in one of r**j rows. A small core needs
# a ratio that chance gives in at most one of this many.
RARE = 1e6
# No smaller magnitude is taken for a mask, so that probabilities and rounding noise about 0 are not
# read as masked rows. Logits plus the mildest usual mask, -100, exceed it.
LEAST_MASK = 50.0
# Beside a single small value, more magnitudes than this are data, such as a point's distances.
MOST_MASKS = 3
# A gap must exceed its ratio by this factor, lest rounding decide between numbers like 100 and 1e4.
MARGIN = 1.001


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


def _ends_at_gap(distances: Array, count: Array, least: float) -> Array:
    """Whether a core of ``count`` free distances may end at each sorted one but the last."""
    lib, inner, outer = library(distances), distances[..., :-1], distances[..., 1:]
    ratio = MARGIN * lib.at_least(RARE ** (1 / lib.at_least(count, 1.0)), least)
    # The derivative for a core that is narrower than this could overflow.
    narrowest = math.sqrt(lib.xp.finfo(distances.dtype).smallest_normal)
    return (outer / ratio > inner) & (inner > narrowest) & (outer < math.inf)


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
    gaps = _ends_at_gap(distances, free, OUTLIER_RATIO)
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
    count, others = count[..., :-1], count[..., -1:] - 1
    # A tie is as unlikely by chance as one more small value: of the mask, or below a single size.
    ties = ~distinct[..., 1:] | ((count == 1) & (lib.arange(x.shape[-1] - 1, x) > 0))
    gaps = _ends_at_gap(ordered, count + xp.astype(ties, x.dtype), MASK_RATIO)
    gaps = gaps & (ordered[..., 1:] >= LEAST_MASK)
    alone = (count == 1) & (others <= MOST_MASKS)
    several, single = _radius(ordered, gaps & (count > 1)), _radius(ordered, gaps & alone)
    return present & ~(sizes > several), present & (sizes <= single) & (single < math.inf)
