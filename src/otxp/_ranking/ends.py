"""The values that take exact places at the ends of their row: infinite ones, and outliers.

Soft ranks and sorts transport a row of values to targets, which stand for the sorted positions.

A row has up to three layers. The infinite values are outermost, then come the outliers, and the
rest is the core. Each layer is padding to those inside it. So an operator poses a smaller problem
for the core, solves that softly, and puts the outliers and then the infinite values around it.

The two kinds follow different rules. An infinite value takes one whole place whatever its weight,
ties with those of its sign, has no gradient, and leaves all targets to the finite values. An
outlier is matched to the row's targets as at eps = 0. It keeps its weight, its order and its
gradient, and the core gets only the targets that are left.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, arange, compiled, kept_within, library, ulp
from .._compiled import run_detached
from .._core.arithmetic import log_of_masses, safe_divide
from .matching import HardMatch, Targets, for_each_row
from .outliers import find_outliers
from .sample import SQUASHES, Sample, Squash, count_true


def _shifted(values: Array, by: Array) -> Array:
    """``values``, ``by`` places later along the last axis. The first entry fills the gap."""
    lib = library(values)
    places = arange(values.shape[-1], values)
    index = lib.at_least(places - lib.xp.astype(by, places.dtype), 0)
    return lib.take(values, lib.xp.broadcast_to(index, values.shape))


def _shifted_shares(shares: Array, by: Array, *, log: bool) -> Array:
    """Shares (..., n, n), ``by`` (..., 1) columns later. The columns before those get none."""
    lib, by = library(shares), by[..., None]
    skipped = arange(shares.shape[-1], shares, shares.dtype) < by
    return lib.xp.where(skipped, -math.inf if log else 0.0, _shifted(shares, by))


class Infinite(NamedTuple):
    """The infinite values that have weight."""

    is_low: Array  # Where -inf stands.
    is_high: Array  # Where +inf stands.
    below: Array  # The number of -inf, (..., 1).
    above: Array  # The number of +inf.
    finite: Array  # The number of finite values that have weight.

    @property
    def size(self) -> Array:
        return self.below + self.finite + self.above

    def in_order(self, descending: bool) -> tuple[Array, Array, Array, Array]:
        """Which values come first and which last, and how many of each there are."""
        if descending:
            return self.is_high, self.is_low, self.above, self.below
        return self.is_low, self.is_high, self.below, self.above


def set_infinite_apart(x: Array, weights: Array | None) -> tuple[Infinite, Array]:
    """The infinite values, and weights under which they are padding."""
    xp = library(x).xp
    weights = xp.ones_like(x) if weights is None else weights
    is_low, is_high = ((x == end) & (weights != 0) for end in (-math.inf, math.inf))
    weights = xp.where(is_low | is_high, 0.0, weights)
    counts = (count_true(flags, x) for flags in (is_low, is_high, weights != 0))
    return Infinite(is_low, is_high, *counts), weights


@compiled
def ranks_with_infinite(
    ranks: Array, padding: Array, infinite: Infinite, *, descending: bool
) -> Array:
    xp, (first, last, before, after) = library(ranks).xp, infinite.in_order(descending)
    ranks = xp.where(padding, ranks, ranks + before)
    ranks = xp.where(last, before + infinite.finite + (after + 1) / 2, ranks)
    return xp.where(first, (before + 1) / 2, ranks)


def _end_positions(infinite: Infinite, descending: bool) -> tuple[Array, Array]:
    """Which sorted positions the first infinite values take, and which the last."""
    lib, (first, _, before, after) = library(infinite.size), infinite.in_order(descending)
    positions = arange(first.shape[-1], first)
    start, finite, after = (
        lib.xp.astype(x, positions.dtype) for x in (before, infinite.finite, after)
    )
    return positions < start, (positions >= start + finite) & (positions < start + finite + after)


@compiled
def sort_with_infinite(values: Array, infinite: Infinite, *, descending: bool) -> Array:
    xp, last_value = library(values).xp, -math.inf if descending else math.inf
    first, last = _end_positions(infinite, descending)
    values = _shifted(values, infinite.above if descending else infinite.below)
    return xp.where(first, -last_value, xp.where(last, last_value, values))


@compiled
def shares_with_infinite(
    shares: Array, infinite: Infinite, *, descending: bool, log: bool
) -> Array:
    xp, (first, last, before, after) = library(shares).xp, infinite.in_order(descending)
    early, late = _end_positions(infinite, descending)
    shares = _shifted_shares(shares, before, log=log)
    for rows, columns, number in (first, early, before), (last, late, after):
        even = safe_divide(xp.astype(columns, shares.dtype), number)[..., None, :]
        shares = xp.where(rows[..., None], log_of_masses(even) if log else even, shares)
    return shares


def _as_much_as_fits(mass: Array, room: Array) -> Array:
    """``mass`` clipped to [0, room]. At both kinks, its derivative is that from the right."""
    xp = library(mass).xp
    return xp.where(mass >= room, room, xp.where(mass < 0, 0.0, mass))


@compiled
def k_among_finite(k: Array, infinite: Infinite) -> Array:
    """How many of the k largest values are finite."""
    finite = _as_much_as_fits(k - infinite.above, infinite.finite)
    return library(k).xp.where(infinite.above + infinite.below > 0, finite, k)


@compiled
def mask_with_infinite(mask: Array, k: Array, infinite: Infinite, *, log: bool) -> Array:
    highest = infinite.is_high, infinite.above, k
    lowest = infinite.is_low, infinite.below, k - infinite.above - infinite.finite
    for members, number, wanted in highest, lowest:
        share = safe_divide(_as_much_as_fits(wanted, number), number)
        mask = library(k).xp.where(members, log_of_masses(share) if log else share, mask)
    return mask


def _quantile_position(q: Array, infinite: Infinite) -> Array:
    """The sorted position of the quantile q, counted from the first finite value."""
    return q * (infinite.size - 1) - infinite.below


@compiled
def q_among_finite(q: Array, infinite: Infinite) -> Array:
    """The quantile of the finite values that is nearest to the quantile q of all."""
    lib, share = library(q), safe_divide(_quantile_position(q, infinite), infinite.finite - 1)
    return lib.xp.where(infinite.above + infinite.below > 0, kept_within(share, 0.0, 1.0), q)


@compiled
def quantiles_with_infinite(quantiles: Array, q: Array, infinite: Infinite) -> Array:
    """A quantile next to an infinite value is infinite. Between -inf and +inf, the nearer wins."""
    xp, position = library(q).xp, _quantile_position(q, infinite)
    rounding = 2 * ulp(q) * infinite.size  # q is often meant to fall exactly on a value.
    short, past = -position, position - (infinite.finite - 1)
    is_high = (infinite.above > 0) & ((past > rounding) | (infinite.finite == 0))
    is_low = (infinite.below > 0) & ((short > rounding) | (infinite.finite == 0)) & (short >= past)
    return xp.where(is_low, -math.inf, xp.where(is_high, math.inf, quantiles))


class Outliers(NamedTuple):
    row: Sample  # All the finite values.
    is_outlier: Array
    below: Array  # The mass of the targets that the low outliers take, (..., 1).
    above: Array  # The same for the high ones.
    least: Array  # The least value of the core.
    greatest: Array


def set_outliers_apart(
    row: Sample, squash: Squash, *, whole_places: bool
) -> tuple[Sample, Outliers | None]:
    """The core, squashed on its own, and the outliers. Those are None if there surely are none.

    With ``whole_places``, outliers take a whole number of targets, as the n default ones require.
    """
    lib = library(row.x)
    if row.x.shape[-1] == 1:
        return row, None
    is_outlier = run_detached(find_outliers, row.x, row.keys, row.weights)
    if lib.known(~is_outlier):
        return row, None
    return lib.compiled(_split, row, is_outlier, squash=squash, whole_places=whole_places)


def _split(
    row: Sample, is_outlier: Array, *, squash: Squash, whole_places: bool
) -> tuple[Sample, Outliers]:
    lib = library(is_outlier)
    xp, core, keys = lib.xp, (row.weights > 0) & ~is_outlier, lib.constant(row.keys)
    first = xp.argmin(xp.where(core, keys, math.inf), axis=-1, keepdims=True)
    last = xp.argmax(xp.where(core, keys, -math.inf), axis=-1, keepdims=True)
    is_low = keys < lib.take(keys, first)

    def clipped_to_core(values: Array) -> Array:
        nearest = xp.where(is_low, lib.take(values, first), lib.take(values, last))
        return xp.where(core, values, xp.where(is_outlier, nearest, lib.constant(nearest)))

    x, keys = clipped_to_core(row.x), clipped_to_core(row.keys)
    parts = core, is_low, is_outlier & ~is_low
    weights, low_weights, high_weights = (xp.where(part, row.weights, 0.0) for part in parts)
    below, above, count = lib.total(low_weights), lib.total(high_weights), count_true(core, x)
    size = xp.where(below + above > 0, lib.total(weights), row.size)
    z = SQUASHES[squash](keys, weights * (count / size), count) if squash else keys
    if whole_places:
        # With unequal weights, outliers may fill a part of the core's first and last target. They
        # stay in the core's problem with that much weight, at the ends of the squashed range.
        below = lib.at_most(xp.floor(lib.constant(below)), row.size - 1)
        above = lib.at_most(xp.floor(lib.constant(above)), row.size - 1 - below)
        for side, taken in (low_weights, below), (high_weights, above):
            weights = weights + side * safe_divide(lib.total(side) - taken, lib.total(side))
        z, size = xp.where(is_outlier, xp.astype(~is_low, z.dtype), z), row.size - below - above
    least, greatest = lib.take(row.x, first), lib.take(row.x, last)
    outliers = Outliers(row, is_outlier, below, above, least, greatest)
    return Sample(x, keys, z, weights, size, row.has_weight), outliers


def _taken_by_outliers(b: Array, outliers: Outliers, descending: bool) -> tuple[Array, Array]:
    """The mass of each target that goes to the low outliers, and to the high ones."""
    xp = library(b).xp

    def from_start(b: Array, mass: Array) -> Array:
        left = mass - xp.cumulative_sum(b, axis=-1, include_initial=True)[..., :-1]
        return xp.where(left <= 0, 0.0, xp.where(left >= b, b, left))

    def from_end(b: Array, mass: Array) -> Array:
        return xp.flip(from_start(xp.flip(b, axis=-1), mass), axis=-1)

    low, high = (from_end, from_start) if descending else (from_start, from_end)
    return low(b, outliers.below), high(b, outliers.above)


def targets_left(targets: Targets, outliers: Outliers | None, *, stretch: bool = False) -> Targets:
    """What the outliers leave of the targets. ``stretch`` rescales that to their whole range."""
    if outliers is None:
        return targets
    y, b, descending = targets
    y, b = _targets_left(y, b, outliers, descending=descending, stretch=stretch)
    return Targets(y, b, descending)


@compiled
def _targets_left(
    y: Array, b: Array, outliers: Outliers, *, descending: bool, stretch: bool
) -> tuple[Array, Array]:
    lib = library(b)
    xp, (low, high) = lib.xp, _taken_by_outliers(b, outliers, descending)
    left = kept_within(b - low - high, 0.0, math.inf)
    # Rounding may leave nothing for a very light core. It then gets the one target that it lies in.
    upto = xp.cumulative_sum(b, axis=-1, include_initial=True)
    start = outliers.above if descending else outliers.below
    start = lib.at_most(start, upto[..., -1:] * (1 - 2 * ulp(b)))
    holds_core = (upto[..., :-1] <= start) & (start < upto[..., 1:])
    left = xp.where((lib.total(left) == 0) & holds_core, b, left)
    if not stretch:
        return y, left
    first = lib.least(xp.where(left > 0, y, math.inf))
    last = lib.largest(xp.where(left > 0, y, -math.inf))
    stretched = safe_divide(xp.where(left > 0, y - first, 0.0), last - first)
    stretched = lib.least(y) + stretched * (lib.largest(y) - lib.least(y))
    return xp.where(outliers.below + outliers.above > 0, stretched, y), left


def _skipped_without_outliers(complete: Callable[..., Array]) -> Callable[..., Array]:
    """Return the core's result as it is if no row has outliers, since ``complete`` has to sort."""

    def branch(result: Array, outliers: Outliers, *arrays: Array, **options: bool) -> Array:
        branches = (lambda result, *_: result), functools.partial(complete, **options)
        return library(result).either(~outliers.is_outlier, *branches, result, outliers, *arrays)

    @functools.wraps(complete)
    def call(result: Array, outliers: Outliers | None, *arrays: Array, **options: bool) -> Array:
        if outliers is None:
            return result
        return library(result).compiled(branch, result, outliers, *arrays, **options)

    return call


def _hard_match(row: Sample, b: Array, descending: bool) -> HardMatch:
    return HardMatch.of(row, for_each_row(b, row), descending=descending)


@_skipped_without_outliers
def source_averages_with_outliers(
    averages: Array, outliers: Outliers, b: Array, values: Array, *, descending: bool = False
) -> Array:
    """Complete the core's ``averages`` of ``values``, for targets with the weights ``b``."""
    exact = _hard_match(outliers.row, b, descending).at_sources(for_each_row(values, outliers.row))
    return library(b).xp.where(outliers.is_outlier, exact, averages)


@_skipped_without_outliers
def at_targets_with_outliers(
    averages: Array, outliers: Outliers, b: Array, *, descending: bool = False, shift: bool = False
) -> Array:
    """Complete the targets' ``averages`` of the core. With ``shift``, those start at position 0.

    An outlier counts as the nearest value of the core, plus an excess that is sorted exactly.
    """
    xp, (row, is_outlier, below, above, least, greatest) = library(b).xp, outliers
    low, high = (safe_divide(mass, b) for mass in _taken_by_outliers(b, outliers, descending))
    if shift:
        averages = _shifted(averages, above if descending else below)
    excess = xp.where(is_outlier, row.x - xp.where(row.x < least, least, greatest), 0.0)
    exact = _hard_match(row._replace(x=excess), b, descending).at_targets()
    values = (1 - low - high) * averages + (low * least + high * greatest) + exact
    return xp.where(b > 0, values, 0.0)


@_skipped_without_outliers
def shares_with_outliers(
    shares: Array, outliers: Outliers, b: Array, *, descending: bool, log: bool
) -> Array:
    """Complete the core's shares of the n default targets, which start at position 0."""
    shares = _shifted_shares(shares, outliers.above if descending else outliers.below, log=log)
    exact = _hard_match(outliers.row, b, descending).shares()
    exact = log_of_masses(exact) if log else exact
    return library(b).xp.where(outliers.is_outlier[..., None], exact, shares)


@compiled
def finite_logs(logs: Array, b: Array, eps: Array) -> Array:
    """Replace the -inf that outliers cause in the log shares of targets that have weight ``b``.

    The finite stand-in underflows in exp. It is also below the log of every share of the core,
    because no cost between squashed values exceeds 1.
    """
    lib = library(logs)
    floor = 2 * math.log(lib.xp.finfo(logs.dtype).smallest_normal) - 2 / lib.constant(eps)
    return lib.xp.where((logs == -math.inf) & (b > 0), floor, logs)
