"""Find the values that lie so far from the rest of their row that a squash would flatten the rest.

The rest is called the row's core. It ends at a gap: the next value is many times as far from a
centre as any value of the core. Two centres are tried in turn. About 0, a gap finds additive masks,
such as -1e9 added to logits, however much of the row they cover. About the median, it finds a
minority of outliers at any scale. docs/developers/methods.md has the rules as a table.

If one value still flattens the core, `warn_if_flattened` tells the user.
"""

import math

from .._backend import Array, Host, arange, library
from .._errors import first_at, warn

# The ratios of distances that count as a gap. A mask of -100 leaves this one beside logits of
# deviation 5.
NARROW_GAP = 4.0
# Beyond this one, the default eps blurs the values of the core together.
WIDE_GAP = 10.0
# Skewed data, such as lognormal, often have a wide gap. So a gap about the median needs this one.
OUTLIER_GAP = 50.0
# By chance, j distances are all r times less than the next in one of r**j rows. A small core needs
# a ratio that chance gives in at most one of this many.
RARE = 1e4
# No smaller magnitude is taken for a mask, so that probabilities and rounding noise about 0 are not
# read as masked rows. Logits plus the mildest usual mask, -100, exceed it.
LEAST_MASK = 50.0
# A mask of -1e3 or beyond leaves no magnitude between these two, if no logit exceeds the first.
LARGEST_LOGIT, LEAST_LARGE_MASK = 150.0, 850.0
# If more magnitudes than this follow a single small one, they are data and not masks. The distances
# from one point to a far cluster look like that.
MOST_MASKS = 3
# A gap must exceed its ratio by this factor. Otherwise rounding would decide the case of round
# numbers such as 100 and 1e4, whose ratio is exactly the required one.
MARGIN = 1.001
# A row is flattened if all but one end lies within this share of its range. Fewer values than
# FEWEST_FLATTENED are often that close by chance.
FLAT, FEWEST_FLATTENED = 1e-3, 4


def find_outliers(x: Array, keys: Array, weights: Array) -> Array:
    """Which of the values with weight are outliers. The arguments are those of a `Sample`."""
    lib, present = library(x), weights > 0
    xp, too_small_for_masks = lib.xp, lib.largest(lib.xp.abs(x)) < LEAST_MASK
    unmasked, single = lib.either(too_small_for_masks, _no_masks, _cores_about_zero, x, present)
    core = _core_about_median(keys, unmasked)
    # A core of a single magnitude counts only if the median agrees. Otherwise that value is the
    # outlier itself, as -1 is among timestamps.
    agrees = xp.any(single & core, axis=-1, keepdims=True)
    return present & ~xp.where(agrees, single, core)


def _no_masks(x: Array, present: Array) -> tuple[Array, Array]:
    return present, library(x).xp.zeros_like(present)


def _cores_about_zero(x: Array, present: Array) -> tuple[Array, Array]:
    """Two candidates for the values that are not masked.

    The first has several magnitudes, and is the whole row if there is no gap. The second has a
    single magnitude, and is empty if there is no gap after that.
    """
    lib = library(x)
    xp, top = lib.xp, lib.largest(x)
    # Logits that are all 0 have no size to compare with. Beside negative values they count as 1.
    sizes = xp.where((x == 0) & (top == 0), 1.0, xp.abs(x))
    ordered, farthest = _sorted(sizes, present), lib.largest(sizes)
    distinct = _differs_from_next(ordered)
    counts = xp.cumulative_sum(xp.astype(distinct & (ordered > 0), x.dtype), axis=-1)

    # Each of the following arrays describes the n - 1 places at which a core could end.
    inner, outer = ordered[..., :-1], ordered[..., 1:]
    count = counts[..., :-1]  # The distinct nonzero magnitudes in the core.
    few_masks = counts[..., -1:] - count <= MOST_MASKS
    several_values = arange(x.shape[-1] - 1, x) > 0
    narrow, wide = _ends_at_gap(ordered, NARROW_GAP), _ends_at_gap(ordered, WIDE_GAP)

    # The first rule takes any gap that is unlikely to be chance. A tie, in the first mask or in a
    # core of one magnitude, is as unlikely as one more value in the core.
    ties = xp.astype(~distinct[..., 1:] | ((count == 1) & several_values), x.dtype)
    rare = _ends_at_gap(ordered, _rare_ratio(count + ties, NARROW_GAP)) & ((count > 1) | few_masks)
    # Masks that grow in steps leave only narrow gaps, but the last of them is far out.
    rare = rare & (wide | (farthest / (MARGIN * OUTLIER_GAP) > inner))

    # The second rule takes masks of the usual sizes, even at a gap that could be chance. Those are
    # large ones of either sign, and mild negative ones. A row of one sign may be merely skewed, so
    # a mild mask needs a wider gap there.
    large = narrow & (inner <= LARGEST_LOGIT) & (outer >= LEAST_LARGE_MASK)
    negative_masks, both_signs, small_core = top <= inner, top > 0, inner < LEAST_MASK
    mild = (narrow & both_signs & small_core) | (wide & (both_signs | small_core))
    mild = mild & negative_masks & several_values
    # One small magnitude is often there by chance, so such a core needs more evidence. The
    # magnitude 1 that was given to zeros above is no evidence.
    nonzero = count - xp.astype(top == 0, x.dtype)
    one_mask = (nonzero == 1) & several_values & (farthest / 2 < outer)
    evidence = (nonzero > 1) | one_mask | (few_masks & (several_values | negative_masks))
    usual = (large | mild) & evidence

    gaps = (rare | usual) & (outer >= LEAST_MASK)
    several, single = _radius(ordered, gaps & (count > 1)), _radius(ordered, gaps & (count == 1))
    return present & ~(sizes > several), present & (sizes <= single) & (single < math.inf)


def _core_about_median(x: Array, present: Array) -> Array:
    """The core that holds most of the distinct values. A value counts once, however it repeats."""
    lib, x, n = library(x), x / 2, x.shape[-1]  # Differences of halves cannot overflow.
    xp, ordered = lib.xp, _sorted(x, present)
    distinct = _differs_from_next(ordered)
    # A quick test spares most batches a second sort. If 3/4 of the values are distinct, any core
    # holds a run of 3/8 of all. If no such run is short beside the row's range, there is no gap.
    run = 3 * n // 8
    least_radius = lib.least(ordered[..., run:] - ordered[..., : n - run]) / 2
    no_gap = (ordered[..., -1:] - ordered[..., :1]) / OUTLIER_GAP < least_radius
    no_gap = no_gap & (4 * xp.count_nonzero(distinct, axis=-1, keepdims=True) >= 3 * n)
    arrays = present, x, ordered, distinct
    return lib.either(no_gap, lambda present, *_: present, _within_first_gap, *arrays)


def _within_first_gap(present: Array, x: Array, ordered: Array, distinct: Array) -> Array:
    lib, xp = library(x), library(x).xp
    places = xp.cumulative_sum(xp.astype(distinct, xp.int32), axis=-1)
    count = places[..., -1:]
    lower, upper = (
        lib.least(xp.where(places > k, ordered, math.inf)) for k in ((count - 1) // 2, count // 2)
    )
    median = lower / 2 + upper / 2
    offsets = xp.abs(ordered - median)
    distances, inside = _sorted(offsets, distinct), arange(x.shape[-1] - 1, x, x.dtype) + 1
    # The first value of a core only fixes its place, and the others are evidence that it is one.
    # Two close values may be a near tie, so they are enough only if both repeat.
    once = distinct & xp.concat([xp.ones_like(distinct[..., :1]), distinct[..., :-1]], axis=-1)
    all_repeat = distances[..., :-1] < lib.least(xp.where(once, offsets, math.inf))
    evidence = inside - 1 + xp.astype(all_repeat, x.dtype)
    gaps = _ends_at_gap(distances, _rare_ratio(evidence, OUTLIER_GAP))
    gaps = gaps & (evidence > 1) & (2 * inside > xp.astype(count, x.dtype))
    return present & ~(xp.abs(x - median) > _radius(distances, gaps))


def _sorted(x: Array, present: Array) -> Array:
    """The present values in order, followed by infinities."""
    return library(x).ordered(library(x).xp.where(present, x, math.inf))


def _differs_from_next(ordered: Array) -> Array:
    """True at the last of each run of equal finite values."""
    xp = library(ordered).xp
    return xp.concat([ordered[..., :-1] < ordered[..., 1:], ordered[..., -1:] < math.inf], axis=-1)


def _rare_ratio(count: Array, least: float) -> Array:
    """The ratio that a gap needs after ``count`` distances, so that it is `RARE` by chance."""
    lib = library(count)
    return lib.at_least(RARE ** (1 / lib.at_least(count, 1.0)), least)


def _ends_at_gap(distances: Array, ratio: Array | float) -> Array:
    """Whether each sorted distance but the last is followed by over ``ratio`` times itself."""
    lib, inner, outer = library(distances), distances[..., :-1], distances[..., 1:]
    # The derivative with respect to a core that is narrower than this could overflow.
    narrowest = math.sqrt(lib.xp.finfo(distances.dtype).smallest_normal)
    return (outer / (MARGIN * ratio) > inner) & (inner > narrowest) & (outer < math.inf)


def _radius(distances: Array, gaps: Array) -> Array:
    """The distance before the first gap, or infinity if there is none."""
    lib = library(distances)
    return lib.least(lib.xp.where(gaps, distances[..., :-1], math.inf))


def warn_if_flattened(x: Array, z: Array, core: Array) -> None:
    """Warn if all values of a ``core`` but one end are close, and squashed to much the same z.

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
        fine = ~lib.compiled(_is_flattened, x, lib.constant(z), core)
        if not lib.known(fine):
            lib.report(tell, fine, staged=False)


def _has_a_middle(x: Array) -> Array:
    """Whether a value is far from both ends. That clears most rows in a few operations."""
    lib, x = library(x), x / 2
    above = x - lib.least(x)
    span = lib.largest(above)
    return lib.largest(lib.xp.minimum(above, span - above)) > FLAT * span


def _is_flattened(x: Array, z: Array, core: Array) -> Array:
    """Whether the core without one end of its range is close in x and in z, but not tied."""
    lib, x = library(x), x / 2
    xp, low, high = lib.xp, lib.least(x), lib.largest(x)

    def span(values: Array, among: Array) -> Array:
        top = lib.largest(xp.where(among, values, lib.least(values)))
        return top - lib.least(xp.where(among, values, top))

    def span_without_an_end(values: Array) -> Array:
        return xp.minimum(span(values, core & (x > low)), span(values, core & (x < high)))

    rest = span_without_an_end(x)
    flat = (rest > 0) & (rest < FLAT * (high - low)) & (span_without_an_end(z) < FLAT)
    return flat & (xp.count_nonzero(core, axis=-1, keepdims=True) >= FEWEST_FLATTENED)
