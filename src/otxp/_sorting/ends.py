"""Infinite values, which take the places at the ends of their row.

The finite values are ranked among themselves, with the infinite ones as padding. These functions
pose that smaller problem and put its result between the ends. An infinite value takes one whole
place whatever its weight, and those of one sign tie.
"""

import math

from .._arrays import Array, compiled, library, ulp
from .._core.kernel import log_of_masses, over
from .._input.sample import Ends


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
def shares(inner: Array, ends: Ends, *, descending: bool, log: bool) -> Array:
    xp, (first, last, before, after) = library(inner).xp, _in_order(ends, descending)
    early, late = _places(ends, descending)
    inner = moved_up(inner, before[..., None])
    inner = xp.where(early[..., None, :], -math.inf if log else 0.0, inner)
    for rows, columns, number in (first, early, before), (last, late, after):
        even = over(xp.astype(columns, inner.dtype), number)[..., None, :]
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
        share = over(_part(left, number), number)
        inner = library(k).xp.where(members, log_of_masses(share) if log else share, inner)
    return inner


def _start(q: Array, ends: Ends) -> Array:
    """Where a quantile's place begins, counted from the first finite value."""
    return q * (ends.size - 1) - ends.below


@compiled
def inner_q(q: Array, ends: Ends) -> Array:
    lib = library(q)
    within = lib.kept_within(over(_start(q, ends), ends.finite - 1), 0.0, 1.0)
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
