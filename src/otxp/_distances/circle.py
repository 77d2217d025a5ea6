"""Transport on a circle, where the optimal plan keeps the points in their cyclic order.

The level of a point is the share of its side's mass that comes before it. A plan that keeps the
cyclic order is fixed by a shift: mass at the level t of x goes to the level t + shift of y. Its
cost is convex and piecewise linear in the shift (Delon, Salomon and Sobolevski, 2010), so bisection
on the slope finds the kink with the least cost. At that kink, a gap between two points of x meets a
gap of y. Cutting the circle open at both gaps leaves a problem on a line.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._backend import Array, arange, library, tree_map, ulp
from .._costs.metrics import magnitude
from .._exact.line import distance_in_order

# At a shift of 1 or -1, all mass goes the same way round. So the best shift is well within this.
LARGEST_SHIFT = 1.5
# Levels and shifts within this many roundings of each other cannot be told apart.
ROUNDINGS = 4
# The derivative with respect to the weights is taken with this much added to each. A point of
# weight zero then has a place in the plan, which tells where its mass would go.
TINY_WEIGHT = 2.0**-46


class _Side(NamedTuple):
    """Points in cyclic order, within half a period of 0, and their weights."""

    x: Array
    weights: Array | None


class _Levels(NamedTuple):
    """The points of a side and their levels, in the widest float."""

    x: Array
    levels: Array


class _Plan(NamedTuple):
    """The n + m entries of the plan at one shift. Each begins at the level of a point."""

    rows: Array
    columns: Array
    lengths: Array
    masses: Array
    rates: Array  # The derivative of each mass for the shift, which is -1, 0 or 1.


class _Bracket(NamedTuple):
    """The state of the bisection."""

    falling: Array  # A shift at which the cost falls.
    rising: Array  # One at which it does not.
    low: Array  # The next kink after the first,
    high: Array  # and the last kink before the second.
    running: Array


_Sides: TypeAlias = tuple[_Side, _Side]
_BothLevels: TypeAlias = tuple[_Levels, _Levels]
# The sides, and for each the index of the first point after its cut.
_Cut: TypeAlias = tuple[_Sides, tuple[Array, Array]]


def circle_distance(
    x: Array, y: Array, a: Array | None, b: Array | None, *,
    period: float, p: float, rounding: float,
) -> Array:  # fmt: skip
    """`line_distance` on a circle of length ``period``. Weights have the shapes of their points."""
    lib, sides = library(x), (_in_cyclic_order(x, a, period), _in_cyclic_order(y, b, period))
    cut = sides, lib.detached(_best_cut, sides, period=period, p=p)
    on_line = functools.partial(_distance_after_cut, period=period, p=p, rounding=rounding)
    if a is None and b is None:
        return on_line(cut)
    rule = functools.partial(_derivative_rule, on_line, period, p)
    return lib.with_derivative(rule, on_line(lib.constant(cut)), cut)


def centred(x: Array, period: float) -> Array:
    """x less whole periods, within half of one from 0. Unlike x % period, it is never rounded."""
    xp = library(x).xp
    sign = xp.where(x < 0, -1.0, xp.ones_like(x))
    rest = (sign * x) % period
    return sign * xp.where(rest > period / 2, rest - period, rest)


def _in_cyclic_order(x: Array, weights: Array | None, period: float) -> _Side:
    lib, x = library(x), centred(x, period)
    return _reordered(_Side(x, weights), lib.xp.argsort(lib.constant(x), axis=-1, stable=False))


def _reordered(side: _Side, order: Array) -> _Side:
    return tree_map(lambda x: library(x).take(x, order), side)


def _starting_at(first: Array, size: int) -> Array:
    """All indices in cyclic order, from the ``first`` (..., 1) on."""
    return (first + arange(size, first, first.dtype)) % size


def _distance_after_cut(cut: _Cut, *, period: float, p: float, rounding: float) -> Array:
    def shorter_way(moves: Array) -> Array:
        return magnitude(centred(moves, period))

    source, target = (
        _reordered(side, _starting_at(first, side.x.shape[-1]))
        for side, first in zip(*cut, strict=True)
    )
    return distance_in_order(*source, *target, shorter_way, p=p, rounding=rounding)


def _best_cut(sides: _Sides, *, period: float, p: float) -> tuple[Array, Array]:
    """The points of x and of y that follow the two gaps which meet at the best kink."""
    lib, both = library(sides[0].x), (_levels(sides[0]), _levels(sides[1]))
    plan = _plan(both, _bisect(both, period=period, p=p).falling, period)
    # Just before the kink, the lightest of the entries that shrink is about to vanish.
    last = lib.xp.argmin(lib.xp.where(plan.rates < 0, plan.masses, 2.0), axis=-1, keepdims=True)
    row, column = lib.take(plan.rows, last), lib.take(plan.columns, last) + 1
    return _next_with_mass(both[0].levels, row), _next_with_mass(both[1].levels, column)


def _next_with_mass(levels: Array, first: Array) -> Array:
    """The point, from ``first`` on, whose weight is not lost in the rounding of the levels.

    Lighter points then come before the cut on both sides, so equal ones are matched to each other.
    """
    lib = library(first)
    xp, order = lib.xp, _starting_at(first, levels.shape[-1])
    shares = xp.concat([levels[..., 1:], xp.ones_like(levels[..., :1])], axis=-1) - levels
    has_mass = xp.astype(lib.take(shares, order) > 2 * ROUNDINGS * ulp(levels), xp.int32)
    return first + xp.argmax(has_mass, axis=-1, keepdims=True)


def _levels(side: _Side, added_weight: float = 0.0) -> _Levels:
    lib, n = library(side.x), side.x.shape[-1]
    xp, wide = lib.xp, lib.floats(side.x)[1]
    x = xp.astype(side.x, wide)
    if side.weights is None:
        return _Levels(x, xp.broadcast_to(arange(n, x, wide) / n, x.shape))
    weights = xp.astype(side.weights, wide) + added_weight
    sums = xp.cumulative_sum(weights, axis=-1, include_initial=True)
    return _Levels(x, sums[..., :-1] / sums[..., -1:])


def _plan(both: _BothLevels, shift: Array, period: float) -> _Plan:
    (source, target), lib = both, library(shift)
    xp, n, m = lib.xp, source.x.shape[-1], target.x.shape[-1]
    laps = xp.floor(lib.constant(target.levels) - shift)
    starts = xp.concat([source.levels, target.levels - shift - laps], axis=-1)
    order = xp.argsort(lib.constant(starts), axis=-1, stable=True)
    starts, begins_at_y = lib.take(starts, order), xp.astype(order >= n, order.dtype)
    passed = xp.cumulative_sum(begins_at_y, axis=-1)
    rows = arange(n + m, order, order.dtype) - passed
    # The columns are counted on past the last one, for as many laps as the shift takes.
    columns = passed - 1 - lib.total(xp.astype(laps, order.dtype))
    moves = lib.take(target.x, columns % m) - lib.take(source.x, rows)
    moves = moves + period * xp.astype(columns // m, moves.dtype)
    masses = xp.concat([starts[..., 1:], xp.ones_like(shift)], axis=-1) - starts
    rates = xp.astype(begins_at_y - xp.roll(begins_at_y, -1, axis=-1), moves.dtype)
    return _Plan(rows, columns % m, magnitude(moves), masses, rates)


def _bisect(both: _BothLevels, *, period: float, p: float) -> _Bracket:
    lib, like = library(both[0].x), both[0].x
    bound = lib.full((*like.shape[:-1], 1), LARGEST_SHIFT, like)
    halve = functools.partial(_halve, period, p)
    return lib.loop(halve, both, _Bracket(-bound, bound, -bound, bound, bound > 0))


def _halve(period: float, p: float, both: _BothLevels, old: _Bracket) -> _Bracket:
    lib, shift = library(old.low), (old.low + old.high) / 2
    xp, plan = lib.xp, _plan(both, shift, period)
    # The slope is the sum of rates x lengths**p. Dividing by the longest keeps the powers in range.
    lengths = xp.where(plan.rates == 0, 0.0, plan.lengths)
    falls = lib.dot(plan.rates, (lengths / lib.largest(lengths)) ** p) < 0
    # The slope stays as it is until an entry runs out of mass, so the bracket may skip that far.
    shrinks = plan.rates == xp.where(falls, -1.0, xp.ones_like(shift))
    to_kink = lib.least(xp.where(shrinks, plan.masses, 1.0))
    raised = old._replace(falling=shift, low=shift + to_kink)
    new = lib.select(falls, raised, old._replace(rising=shift, high=shift - to_kink))
    new = new._replace(running=new.high - new.low > ROUNDINGS * ulp(shift))
    return lib.select(old.running, new, old)


def _derivative_rule(
    on_line: Callable[[_Cut], Array], period: float, p: float, distance: Array, cut: _Cut
) -> Callable[[_Cut], Array]:
    """The derivative with respect to points and weights.

    The problem on the line gives that for the points. It cannot give that for the weights, because
    its duals need not agree across the cut. So that comes from the plans on either side of the
    kink, mixed in the proportion in which their slopes cancel.
    """
    lib, (sides, firsts) = library(distance), cut
    xp, both = lib.xp, (_levels(sides[0], TINY_WEIGHT), _levels(sides[1], TINY_WEIGHT))
    shifts = lib.detached(_bisect, both, period=period, p=p)[:2]
    unit = xp.astype(xp.where(distance > 0, distance, 1.0), shifts[0].dtype)
    plans = [_plan(both, shift, period) for shift in shifts]
    costs = [_capped_costs(plan, sides, unit, p) for plan in plans]
    falling, rising = (lib.dot(plan.rates, cost) for plan, cost in zip(plans, costs, strict=True))
    share = lib.clip(rising / xp.where(rising > falling, rising - falling, 1.0), 0.0, 1.0)

    def linearised(near: _Cut) -> Array:
        pairs = list(zip(sides, near[0], strict=True))
        source, target = (_levels(_Side(old.x, new.weights), TINY_WEIGHT) for old, new in pairs)
        before, after = (
            lib.dot(_plan((source, target), shift, period).masses, cost)
            for shift, cost in zip(shifts, costs, strict=True)
        )
        by_weights = distance / p * xp.astype(after + share * (before - after), distance.dtype)
        first, second = (_Side(new.x, old.weights) for old, new in pairs)
        return by_weights + on_line(((first, second), firsts))

    return linearised


def _capped_costs(plan: _Plan, sides: _Sides, unit: Array, p: float) -> Array:
    """(length / unit)**p for each entry.

    The duals are sums of these costs, in which one huge term would round the others away. So they
    are capped at 1 / ulp, and at its root where a point of weight zero makes the entry.
    """
    lib, ratios = library(unit), plan.lengths / unit
    cap = lib.xp.full_like(ratios, ulp(unit) ** (-1 / p))
    for side, index in zip(sides, (plan.rows, plan.columns), strict=True):
        if side.weights is not None:
            cap = lib.xp.where(lib.take(side.weights, index) == 0, ulp(unit) ** (-0.5 / p), cap)
    return lib.at_most(ratios, cap) ** p
