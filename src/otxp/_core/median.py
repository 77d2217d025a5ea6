"""The weighted median of a cost, found by passes over it.

Sorting the costs would take several times their memory, and a streamed cost has no matrix to sort.
So this searches for the threshold that has half of the weight on either side. Each pass weighs the
costs below one threshold, and the next one is interpolated between the last two that enclose the
median (regula falsi, in the Illinois variant of Dowell and Jarratt, 1971).
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, library, ulp
from .cost import Cost
from .entries import drawn

# Two halves count as equally heavy if they differ by no more than this many roundings.
ROUNDINGS = 8
# The first steps only weigh the costs. That is five times as fast as also finding the two that are
# next to the threshold, without which the search cannot end. So many steps bring it near its end.
ROUGH_STEPS = 7
# A Fibonacci lattice, whose points (k, STEP k) / SIZE modulo 1 fill the unit square evenly.
SIZE, STEP = 121_393, 75_025


class _Split(NamedTuple):
    """The finite costs on the two sides of a threshold, between points that have weight."""

    weight: Array  # Of the costs up to the threshold, in the widest float.
    below: Array  # The largest of those, or -inf.
    above: Array  # The least of the others, or +inf.


class _Search(NamedTuple):
    """Two numbers that enclose the median. Each field is (..., 1)."""

    low: Array
    high: Array
    # How far the weight below each of them is from half, for the interpolation. Both are positive.
    lack: Array
    excess: Array
    low_moved: Array  # Whether the last step moved ``low``.
    running: Array


@functools.singledispatch
def median_cost(cost: Cost, a: Array, b: Array) -> Array:
    """The median of the finite costs under a x b, or NaN if there are none.

    Where the weight splits evenly between two costs, it is their mean, as in `numpy.median`.
    """
    lib = library(a)
    a, b = a / lib.largest(a), b / lib.largest(b)  # Equal weights then add up without rounding.
    largest = lib.xp.full_like(a[..., :1], float(lib.xp.finfo(a.dtype).max))
    low, (weight, high, _) = _split(cost, a, b, -largest).above, _split(cost, a, b, largest)
    half, running = weight / 2, low < high
    given, start = (cost, a, b, half), _Search(low, high, half, half, running, running)
    near = lib.repeat(ROUGH_STEPS, functools.partial(_step, given, rough=True), start)
    found = lib.loop(_step, given, near._replace(running=running))
    return found.low / 2 + found.high / 2


def _step(given: tuple[Cost, Array, Array, Array], old: _Search, *, rough: bool = False) -> _Search:
    (cost, a, b, half), lib = given, library(old.low)
    xp = lib.xp
    share = xp.astype(old.lack / (old.lack + old.excess), a.dtype)
    threshold = (1 - share) * old.low + share * old.high
    threshold = xp.where((old.low < threshold) & (threshold < old.high), threshold, old.low)
    weight, below, above = _split(cost, a, b, threshold, rough=rough)
    is_low = weight < half
    even = xp.abs(weight - half) <= ROUNDINGS * ulp(a) * half
    low = xp.where(even, below, xp.where(is_low, above, old.low))
    high = xp.where(even, above, xp.where(is_low, old.high, below))
    # If the same end moves twice, the other one counts half, or it would hold the search back.
    kept = xp.where(is_low, old.excess, old.lack)
    kept = xp.where(is_low == old.low_moved, kept / 2, kept)
    lack, excess = xp.where(is_low, half - weight, kept), xp.where(is_low, kept, weight - half)
    running = ~even & (low < high) & ((low > old.low) | (high < old.high))
    return lib.select(old.running, _Search(low, high, lack, excess, is_low, running), old)


def _split(cost: Cost, a: Array, b: Array, threshold: Array, *, rough: bool = False) -> _Split:
    """If it is ``rough``, the threshold itself stands for the costs next to it."""
    lib = library(a)
    xp, wide = lib.xp, lib.floats(a)[1]
    # A column without weight gets thresholds that put its costs on neither side.
    ends = (xp.where(b > 0, threshold, end)[..., None, :] for end in (-math.inf, math.inf))
    rows = cost.map_rows(_weigh_rows if rough else _split_rows, shared=(b[..., None, :], *ends))
    weight = lib.total(xp.astype(a, wide) * xp.astype(rows[..., 0], wide))
    if rough:
        return _Split(weight, threshold, threshold)
    below = lib.largest(xp.where(a > 0, rows[..., 1], -math.inf))
    return _Split(weight, below, lib.least(xp.where(a > 0, rows[..., 2], math.inf)))


def _weigh_rows(block: Array, b: Array, up_to: Array, beyond: Array) -> Array:
    return library(b).dot(library(b).xp.astype(block <= up_to, b.dtype), b)


def _split_rows(block: Array, b: Array, up_to: Array, beyond: Array) -> Array:
    """The fields of `_Split` for each row, as (..., n, 3)."""
    lib = library(block)
    xp, weight = lib.xp, _weigh_rows(block, b, up_to, beyond)
    below = lib.largest(xp.where(block <= up_to, block, -math.inf))
    above = lib.least(xp.where(block > beyond, block, math.inf))
    return xp.concat([weight, below, above], axis=-1)


def even_pairs(a: Array, b: Array) -> tuple[Array, Array]:
    """The rows and columns of 2 x `SIZE` pairs that are spread evenly under a x b.

    Each point of the lattice is also mirrored, so that a transposed problem gets the same pairs.
    """
    lib, k = library(a), np.arange(SIZE)
    p, q = (k + 0.5) / SIZE, (k * STEP % SIZE + 0.5) / SIZE

    def at(weights: Array, *levels: Host) -> Array:
        shares = lib.from_numpy(np.concatenate(levels), a, lib.floats(a)[1])
        index = drawn(weights, lib.xp.broadcast_to(shares, (*a.shape[:-1], 2 * SIZE)))
        return lib.xp.where(index < 0, 0, index)  # Weights that are NaN give no index.

    return at(a, p, q), at(b, q, p)
