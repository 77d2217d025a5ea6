"""Transport on a circle, where the optimal plan keeps the points in their cyclic order.

Such a plan is fixed by a turn: mass at the level t of x, counted from the first point, goes to the
level t + turn of y. The cost is convex and piecewise linear in the turn (Delon, Salomon and
Sobolevski, 2010), so bisection on its slope finds the lowest kink. There a gap of x meets a gap of
y, and cutting both leaves a problem on a line.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, library, tree_map, ulp
from .._costs.metrics import magnitude
from .._exact.line import distance_in_order

# After a whole turn either way, all mass goes the same way round. The best is well within this.
FURTHEST_TURN = 1.5
# Levels and turns within this many roundings of each other cannot be told apart.
ROUNDINGS = 4
# The derivative at a weight of zero is taken at this one, which tells the way that its mass goes.
SPECK = 2.0**-46


class _Ring(NamedTuple):
    """One side in cyclic order, in the widest float."""

    places: Array  # Within half a period of 0.
    levels: Array  # The share of the mass before each point.


class _Plan(NamedTuple):
    """n + m entries, each of which begins where a point of x or of y does."""

    rows: Array
    columns: Array
    lengths: Array
    masses: Array
    rates: Array  # How each mass changes with the turn: by -1, 0 or 1.


class _Bracket(NamedTuple):
    """Turns at which the cost falls and at which it does not, and the next kinks between them."""

    falling: Array
    rising: Array
    low: Array
    high: Array
    running: Array


class _Side(NamedTuple):
    """Points in cyclic order, within half a period of 0, and their weights."""

    x: Array
    weights: Array | None


_Sides = tuple[_Side, _Side]
_Cut = tuple[_Sides, tuple[Array, Array]]  # With the point of each side that follows its cut.


def circle_distance(
    x: Array, y: Array, a: Array | None, b: Array | None, *,
    period: float, p: float, rounding: float,
) -> Array:  # fmt: skip
    """`line_distance` on a circle of length ``period``. Weights have the shapes of their points."""
    lib, sides = library(x), (_in_cyclic_order(x, a, period), _in_cyclic_order(y, b, period))
    cut = sides, lib.detached(_best_cut, sides, period=period, p=p)
    along = functools.partial(_cut_open, period=period, p=p, rounding=rounding)
    if a is None and b is None:
        return along(cut)
    rule = functools.partial(_rule, along, period, p)
    return lib.with_derivative(rule, along(lib.constant(cut)), cut)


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


def _from(first: Array, size: int) -> Array:
    """All indices in cyclic order, from the ``first`` (..., 1) on."""
    return (first + library(first).arange(size, first, first.dtype)) % size


def _cut_open(cut: _Cut, *, period: float, p: float, rounding: float) -> Array:
    def shorter_way(moves: Array) -> Array:
        return magnitude(centred(moves, period))

    source, target = (
        _reordered(side, _from(first, side.x.shape[-1])) for side, first in zip(*cut, strict=True)
    )
    return distance_in_order(*source, *target, shorter_way, p=p, rounding=rounding)


def _ring(side: _Side, least: float = 0.0) -> _Ring:
    lib, n = library(side.x), side.x.shape[-1]
    xp, wide = lib.xp, lib.floats(side.x)[1]
    places = xp.astype(side.x, wide)
    if side.weights is None:
        return _Ring(places, xp.broadcast_to(lib.arange(n, places, wide) / n, places.shape))
    sums = xp.cumulative_sum(xp.astype(side.weights, wide) + least, axis=-1, include_initial=True)
    return _Ring(places, sums[..., :-1] / sums[..., -1:])


def _plan(rings: tuple[_Ring, _Ring], turn: Array, period: float) -> _Plan:
    (source, target), lib = rings, library(turn)
    xp, n, m = lib.xp, source.places.shape[-1], target.places.shape[-1]
    laps = xp.floor(lib.constant(target.levels) - turn)
    starts = xp.concat([source.levels, target.levels - turn - laps], axis=-1)
    order = xp.argsort(lib.constant(starts), axis=-1, stable=True)
    starts, of_y = lib.take(starts, order), xp.astype(order >= n, order.dtype)
    passed = xp.cumulative_sum(of_y, axis=-1)
    rows = lib.arange(n + m, order, order.dtype) - passed
    # Columns are counted on past the last, for as many laps as the turn takes.
    columns = passed - 1 - lib.total(xp.astype(laps, order.dtype))
    moves = lib.take(target.places, columns % m) - lib.take(source.places, rows)
    moves = moves + period * xp.astype(columns // m, moves.dtype)
    masses = xp.concat([starts[..., 1:], xp.ones_like(turn)], axis=-1) - starts
    rates = xp.astype(of_y - xp.roll(of_y, -1, axis=-1), moves.dtype)
    return _Plan(rows, columns % m, magnitude(moves), masses, rates)


def _search(rings: tuple[_Ring, _Ring], *, period: float, p: float) -> _Bracket:
    lib, like = library(rings[0].places), rings[0].places
    far = lib.full((*like.shape[:-1], 1), FURTHEST_TURN, like)
    halve = functools.partial(_halve, period, p)
    return lib.loop(halve, rings, _Bracket(-far, far, -far, far, far > 0))


def _halve(period: float, p: float, rings: tuple[_Ring, _Ring], old: _Bracket) -> _Bracket:
    lib, turn = library(old.low), (old.low + old.high) / 2
    xp, plan = lib.xp, _plan(rings, turn, period)
    # Only entries whose mass changes count, and the longest keeps their powers in range.
    lengths = xp.where(plan.rates == 0, 0.0, plan.lengths)
    falls = lib.dot(plan.rates, (lengths / lib.largest(lengths)) ** p) < 0
    # The slope stays as it is until an entry runs out of mass, so the bracket may skip that far.
    room = lib.least(xp.where(plan.rates == xp.where(falls, -1.0, 1 + 0 * turn), plan.masses, 1.0))
    ahead = old._replace(falling=turn, low=turn + room)
    new = lib.select(falls, ahead, old._replace(rising=turn, high=turn - room))
    new = new._replace(running=new.high - new.low > ROUNDINGS * ulp(turn))
    return lib.select(old.running, new, old)


def _best_cut(sides: _Sides, *, period: float, p: float) -> tuple[Array, Array]:
    """The two gaps that meet at the lowest kink, as the points that follow them."""
    lib, rings = library(sides[0].x), (_ring(sides[0]), _ring(sides[1]))
    plan = _plan(rings, _search(rings, period=period, p=p).falling, period)
    last = lib.xp.argmin(lib.xp.where(plan.rates < 0, plan.masses, 2.0), axis=-1, keepdims=True)
    row, column = lib.take(plan.rows, last), lib.take(plan.columns, last) + 1
    return _past_specks(rings[0], row), _past_specks(rings[1], column)


def _past_specks(ring: _Ring, first: Array) -> Array:
    """Points too light to show in the levels go before the cut, so that equal ones pair up."""
    lib, levels = library(first), ring.levels
    xp, order = lib.xp, _from(first, levels.shape[-1])
    shares = xp.concat([levels[..., 1:], xp.ones_like(levels[..., :1])], axis=-1) - levels
    shows = xp.astype(lib.take(shares, order) > 2 * ROUNDINGS * ulp(levels), xp.int32)
    return first + xp.argmax(shows, axis=-1, keepdims=True)


def _rule(
    along: Callable[[_Cut], Array], period: float, p: float, distance: Array, cut: _Cut
) -> Callable[[_Cut], Array]:
    """The line gives the derivative for the points, but its duals need not close up at the cut.

    Those of the plans on either side of the kink do, in the mix in which their slopes cancel.
    """
    lib, (sides, firsts) = library(distance), cut
    xp, rings = lib.xp, (_ring(sides[0], SPECK), _ring(sides[1], SPECK))
    turns = lib.detached(_search, rings, period=period, p=p)[:2]
    unit = xp.astype(xp.where(distance > 0, distance, 1.0), turns[0].dtype)
    plans = [_plan(rings, turn, period) for turn in turns]
    costs = [_costs(plan, sides, unit, p) for plan in plans]
    falling, rising = (lib.dot(plan.rates, cost) for plan, cost in zip(plans, costs, strict=True))
    share = lib.clip(rising / xp.where(rising > falling, rising - falling, 1.0), 0.0, 1.0)

    def moved(near: _Cut) -> Array:
        source, target = (
            _Side(old.x, new.weights) for old, new in zip(sides, near[0], strict=True)
        )
        rings = _ring(source, SPECK), _ring(target, SPECK)
        before, after = (
            lib.dot(_plan(rings, turn, period).masses, cost)
            for turn, cost in zip(turns, costs, strict=True)
        )
        by_weights = distance / p * xp.astype(after + share * (before - after), distance.dtype)
        source, target = (
            _Side(new.x, old.weights) for old, new in zip(sides, near[0], strict=True)
        )
        return by_weights + along(((source, target), firsts))

    return moved


def _costs(plan: _Plan, sides: _Sides, unit: Array, p: float) -> Array:
    """Capped, since the duals add them up. Padding could be far dearer than any real entry."""
    lib, ratios = library(unit), plan.lengths / unit
    cap = lib.xp.full_like(ratios, ulp(unit) ** (-1 / p))
    for side, index in zip(sides, plan[:2], strict=True):
        if side.weights is not None:
            cap = lib.xp.where(lib.take(side.weights, index) == 0, ulp(unit) ** (-0.5 / p), cap)
    return lib.at_most(ratios, cap) ** p
