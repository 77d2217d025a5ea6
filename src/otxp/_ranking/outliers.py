"""Outliers, which take their exact places at the ends of their row.

The other values, the core, are matched softly to the targets that are left, as if the outliers were
padding. These functions pose that smaller problem and join its result with the exact one. Unlike an
infinite value, an outlier keeps its weight and its order, and passes on a gradient as at eps = 0.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, compiled, library, ulp
from .._compiled import run_detached
from .._core.arithmetic import log_of_masses, safe_divide
from .._validate.outliers import find_outliers
from .._validate.ranking import Ends, Sample
from .matching import Hard, Targets
from .squash import SQUASHES

# Infinite values, which take the places at the ends of their row.
#
# The finite values are ranked among themselves, with the infinite ones as padding. These functions
# pose that smaller problem and put its result between the ends. An infinite value takes one whole
# place whatever its weight, and those of one sign tie.


def _in_order(ends: Ends, descending: bool) -> tuple[Array, Array, Array, Array]:
    """Which values come first and last, and how many of each there are."""
    if descending:
        return ends.high, ends.low, ends.above, ends.below
    return ends.low, ends.high, ends.below, ends.above


@compiled
def ranks(inner: Array, padding: Array, ends: Ends, *, descending: bool) -> Array:
    xp, (first, last, before, after) = library(inner).xp, _in_order(ends, descending)
    found = xp.where(padding, inner, inner + before)
    found = xp.where(last, before + ends.finite + (after + 1) / 2, found)
    return xp.where(first, (before + 1) / 2, found)


def moved_up(inner: Array, by: Array) -> Array:
    """``inner`` ``by`` places later along its last axis. Its first entry fills the gap."""
    lib = library(inner)
    places = lib.arange(inner.shape[-1], inner)
    index = lib.at_least(places - lib.xp.astype(by, places.dtype), 0)
    return lib.take(inner, lib.xp.broadcast_to(index, inner.shape))


def _places(ends: Ends, descending: bool) -> tuple[Array, Array]:
    """Which positions the first and the last values take."""
    lib, (_, _, before, after) = library(ends.low), _in_order(ends, descending)
    places = lib.arange(ends.low.shape[-1], ends.low)
    start, size = (lib.xp.astype(x, places.dtype) for x in (before, after))
    end = start + lib.xp.astype(ends.finite, places.dtype)
    return places < start, (places >= end) & (places < end + size)


@compiled
def values(inner: Array, ends: Ends, *, descending: bool) -> Array:
    xp, top = library(inner).xp, -math.inf if descending else math.inf
    first, last = _places(ends, descending)
    inner = moved_up(inner, _in_order(ends, descending)[2])
    return xp.where(first, -top, xp.where(last, top, inner))


@compiled
def end_shares(inner: Array, ends: Ends, *, descending: bool, log: bool) -> Array:
    xp, (first, last, before, after) = library(inner).xp, _in_order(ends, descending)
    early, late = _places(ends, descending)
    inner = moved_up(inner, before[..., None])
    inner = xp.where(early[..., None, :], -math.inf if log else 0.0, inner)
    for rows, columns, number in (first, early, before), (last, late, after):
        even = safe_divide(xp.astype(columns, inner.dtype), number)[..., None, :]
        inner = xp.where(rows[..., None], log_of_masses(even) if log else even, inner)
    return inner


def _part(k: Array, room: Array) -> Array:
    """As much of k as there is room for. At a kink, one more place goes to the next group."""
    xp = library(k).xp
    return xp.where(k >= room, room, xp.where(k < 0, 0.0, k))


@compiled
def inner_k(k: Array, ends: Ends) -> Array:
    kept = _part(k - ends.above, ends.finite)
    return library(k).xp.where(ends.above + ends.below > 0, kept, k)


@compiled
def mask(inner: Array, k: Array, ends: Ends, *, log: bool) -> Array:
    groups = (ends.high, k, ends.above), (ends.low, k - ends.above - ends.finite, ends.below)
    for members, left, number in groups:
        share = safe_divide(_part(left, number), number)
        inner = library(k).xp.where(members, log_of_masses(share) if log else share, inner)
    return inner


def _start(q: Array, ends: Ends) -> Array:
    """Where a quantile's place begins, counted from the first finite value."""
    return q * (ends.size - 1) - ends.below


@compiled
def inner_q(q: Array, ends: Ends) -> Array:
    lib = library(q)
    within = lib.kept_within(safe_divide(_start(q, ends), ends.finite - 1), 0.0, 1.0)
    return lib.xp.where(ends.above + ends.below > 0, within, q)


@compiled
def quantiles(inner: Array, q: Array, ends: Ends) -> Array:
    """A place with a part in an end is infinite. With a part in both, the larger one decides."""
    xp, start = library(q).xp, _start(q, ends)
    rounding = 2 * ulp(q) * ends.size  # Of q, which often is meant to fall on a value.
    low, high = -start, start - (ends.finite - 1)
    inner = xp.where((ends.above > 0) & ((high > rounding) | (ends.finite == 0)), math.inf, inner)
    reaches_low = (low > rounding) | (ends.finite == 0)
    return xp.where((ends.below > 0) & reaches_low & (low >= high), -math.inf, inner)


class Outliers(NamedTuple):
    row: Sample  # All the finite values.
    far: Array  # Which of them are outliers.
    below: Array  # (..., 1), as the rest: the mass of the targets that the low outliers take.
    above: Array
    least: Array  # Of the core.
    greatest: Array


def set_apart(
    row: Sample, squash: str | None, whole_places: bool
) -> tuple[Sample, Outliers | None]:
    """The core and the outliers, of which there are None if no row is known to have any.

    With ``whole_places`` the core's size is a whole number, as the n default targets need it.
    """
    lib = library(row.x)
    if row.x.shape[-1] == 1:
        return row, None
    far = run_detached(find_outliers, row.x, row.keys, row.weights)
    if lib.known(~far):
        return row, None
    return lib.compiled(_split, row, far, squash=squash, whole_places=whole_places)


def _split(
    row: Sample, far: Array, *, squash: str | None, whole_places: bool
) -> tuple[Sample, Outliers]:
    lib = library(far)
    xp, core, keys = lib.xp, (row.weights > 0) & ~far, lib.constant(row.keys)
    first = xp.argmin(xp.where(core, keys, math.inf), axis=-1, keepdims=True)
    last = xp.argmax(xp.where(core, keys, -math.inf), axis=-1, keepdims=True)
    low = keys < lib.take(keys, first)

    def drawn_in(values: Array) -> Array:
        nearest = xp.where(low, lib.take(values, first), lib.take(values, last))
        return xp.where(core, values, xp.where(far, nearest, lib.constant(nearest)))

    x, keys = drawn_in(row.x), drawn_in(row.keys)
    weights, lows, highs = (xp.where(part, row.weights, 0.0) for part in (core, low, far & ~low))
    below, above = lib.total(lows), lib.total(highs)
    size = xp.where(below + above > 0, lib.total(weights), row.size)
    count = xp.astype(xp.count_nonzero(core, axis=-1, keepdims=True), x.dtype)
    z = SQUASHES[squash](keys, weights * (count / size), count) if squash else keys
    if whole_places:
        # With unequal weights, the core shares its first and last target with outliers. These stay
        # in its problem with that much weight, at the ends of the squashed range.
        below = lib.at_most(xp.floor(lib.constant(below)), row.size - 1)
        above = lib.at_most(xp.floor(lib.constant(above)), row.size - 1 - below)
        for side, taken in (lows, below), (highs, above):
            weights = weights + side * safe_divide(lib.total(side) - taken, lib.total(side))
        z, size = xp.where(far, xp.astype(~low, z.dtype), z), row.size - below - above
    outliers = Outliers(row, far, below, above, lib.take(row.x, first), lib.take(row.x, last))
    return Sample(x, keys, z, weights, size, row.live), outliers


def _taken(b: Array, outliers: Outliers, descending: bool) -> tuple[Array, Array]:
    """The mass of each target that goes to the low outliers, and to the high ones."""
    xp = library(b).xp

    def from_start(b: Array, mass: Array) -> Array:
        left = mass - xp.cumulative_sum(b, axis=-1, include_initial=True)[..., :-1]
        return xp.where(left <= 0, 0.0, xp.where(left >= b, b, left))

    def from_end(b: Array, mass: Array) -> Array:
        return xp.flip(from_start(xp.flip(b, axis=-1), mass), axis=-1)

    low, high = (from_end, from_start) if descending else (from_start, from_end)
    return low(b, outliers.below), high(b, outliers.above)


def targets_left(targets: Targets, outliers: Outliers | None, stretch: bool = False) -> Targets:
    """What the outliers leave of the targets. With ``stretch``, that spans the range of all."""
    if outliers is None:
        return targets
    options = {"descending": targets.descending, "stretch": stretch}
    y, b = library(targets.y).compiled(_left, targets.y, targets.weights, outliers, **options)
    return Targets(y, b, targets.descending)


def _left(
    y: Array, b: Array, outliers: Outliers, *, descending: bool, stretch: bool
) -> tuple[Array, Array]:
    lib = library(b)
    xp, (low, high) = lib.xp, _taken(b, outliers, descending)
    left = lib.kept_within(b - low - high, 0.0, math.inf)
    # A core that is lighter than the rounding of the masses gets the one target that it lies in.
    upto = xp.cumulative_sum(b, axis=-1, include_initial=True)
    start = outliers.above if descending else outliers.below
    start = lib.at_most(start, upto[..., -1:] * (1 - 2 * ulp(b)))
    lost = (lib.total(left) == 0) & (upto[..., :-1] <= start) & (start < upto[..., 1:])
    left = xp.where(lost, b, left)
    if not stretch:
        return y, left
    first, last = (
        lib.least(xp.where(left > 0, y, math.inf)),
        lib.largest(xp.where(left > 0, y, -math.inf)),
    )
    spread = safe_divide(xp.where(left > 0, y - first, 0.0), last - first)
    spread = lib.least(y) + spread * (lib.largest(y) - lib.least(y))
    return xp.where(outliers.below + outliers.above > 0, spread, y), left


def _if_any(join: Callable[..., Array]) -> Callable[..., Array]:
    """Skip ``join``, and the sorts that it takes, unless a row has outliers."""

    @functools.wraps(join)
    def joined(inner: Array, outliers: Outliers | None, *arrays: Array, **options: bool) -> Array:
        if outliers is None:
            return inner
        return library(inner).compiled(_either, inner, outliers, *arrays, join=join, **options)

    return joined


def _either(
    inner: Array, outliers: Outliers, *arrays: Array, join: Callable[..., Array], **options: bool
) -> Array:
    branches = (lambda inner, *_: inner), functools.partial(join, **options)
    return library(inner).either(~outliers.far, *branches, inner, outliers, *arrays)


def _for_each_row(x: Array, row: Sample) -> Array:
    return library(x).xp.broadcast_to(x, (*row.x.shape[:-1], x.shape[-1]))


def _exact(row: Sample, b: Array, descending: bool) -> Hard:
    return Hard.of(row, _for_each_row(b, row), descending=descending)


@_if_any
def at_sources(
    inner: Array, outliers: Outliers, b: Array, values: Array, *, descending: bool = False
) -> Array:
    """Complete the core's averages of the targets' ``values``."""
    exact = _exact(outliers.row, b, descending).at_sources(_for_each_row(values, outliers.row))
    return library(b).xp.where(outliers.far, exact, inner)


@_if_any
def at_targets(
    inner: Array, outliers: Outliers, b: Array, *, descending: bool = False, shifted: bool = False
) -> Array:
    """Complete the targets' averages of the core. If ``shifted``, those start at the first place.

    An outlier counts as the nearest value of the core, plus an excess that is sorted exactly.
    """
    lib, (row, far, below, above, least, greatest) = library(b), outliers
    xp, (low, high) = lib.xp, (safe_divide(mass, b) for mass in _taken(b, outliers, descending))
    if shifted:
        inner = moved_up(inner, above if descending else below)
    excess = xp.where(far, row.x - xp.where(row.x < least, least, greatest), 0.0)
    exact = _exact(row._replace(x=excess), b, descending).at_targets()
    values = (1 - low - high) * inner + (low * least + high * greatest) + exact
    return xp.where(b > 0, values, 0.0)


@_if_any
def shares(inner: Array, outliers: Outliers, b: Array, *, descending: bool, log: bool) -> Array:
    """Complete the core's shares of the n default targets, which start at the first place."""
    lib, before = library(b), (outliers.above if descending else outliers.below)[..., None]
    xp, exact = lib.xp, _exact(outliers.row, b, descending).shares()
    early = lib.arange(b.shape[-1], b, b.dtype) < before
    inner = xp.where(early, -math.inf if log else 0.0, moved_up(inner, before))
    return xp.where(outliers.far[..., None], log_of_masses(exact) if log else exact, inner)


@compiled
def finite_logs(logs: Array, b: Array, eps: Array) -> Array:
    """Give a finite logarithm to the shares of the targets ``b`` that outliers made exactly 0.

    It underflows, and is below that of any share of the core: no squashed cost exceeds 1.
    """
    lib = library(logs)
    floor = 2 * math.log(lib.xp.finfo(logs.dtype).smallest_normal) - 2 / lib.constant(eps)
    return lib.xp.where((logs == -math.inf) & (b > 0), floor, logs)
