"""Transport on a line. For any convex cost, the optimal plan keeps the points in order.

A level is the mass before a gap between two sorted points. Merging the levels of both sides cuts
the mass into the n + m - 1 entries of that plan. Distances are computed on the arrays' own device.
"""

from collections.abc import Callable

import numpy as np

from .._backend import Array, arange, library, ulp
from .._costs.metrics import magnitude
from .vertex import Floats, Vertex, real_share

# An entry as small as the rounding is still real if it holds this share of a weight at its ends.
_SHARE_OF_A_POINT = 2.0**-10


def monotone_plan(upto_a: Array, upto_b: Array) -> tuple[Array, Array, Array]:
    """The (rows, columns, masses) of the order-keeping plan, each of length n + m - 1.

    ``upto_a`` (..., n) and ``upto_b`` (..., m) are the running sums of the weights of sorted
    points, and end at the same mass. Every level in either starts a new entry.
    """
    lib = library(upto_a)
    xp, n = lib.xp, upto_a.shape[-1]
    levels = xp.concat([upto_a[..., :-1], upto_b[..., :-1]], axis=-1)
    order = xp.argsort(lib.constant(levels), axis=-1, stable=True)
    mass = upto_a[..., -1:]
    levels = lib.at_most(xp.take_along_axis(levels, order, axis=-1), mass)
    edges = xp.concat([xp.zeros_like(mass), levels, mass], axis=-1)
    return *_pairs(order, n), edges[..., 1:] - edges[..., :-1]


def _pairs(order: Array, n: int) -> tuple[Array, Array]:
    """The rows and columns of the entries, from the order of the n - 1 and the m - 1 levels."""
    lib = library(order)
    xp = lib.xp
    rows = xp.cumulative_sum(xp.astype(order < n - 1, order.dtype), axis=-1, include_initial=True)
    return rows, arange(rows.shape[-1], rows, rows.dtype) - rows


def _plan_from_both_ends(levels: Array, n: int) -> tuple[Array, Array, Array, Array]:
    """`monotone_plan` for the `_levels` of two sides, and each entry's mass to the nearer end."""
    lib = library(levels)
    xp, fixed = lib.xp, lib.constant(levels)
    # Levels are positive in the first half and negative in the second. So -1 / level rises along
    # the whole line, and is as precise near both ends as the levels are.
    order = xp.argsort(-1 / fixed, axis=-1, stable=True)
    zero = lib.full((*levels.shape[:-1], 1), 0.0, levels)
    edges = xp.concat([zero, xp.take_along_axis(levels, order, axis=-1), -zero], axis=-1)
    past = xp.astype(xp.signbit(lib.constant(edges)), edges.dtype)
    masses = (edges[..., 1:] - edges[..., :-1]) + (past[..., 1:] - past[..., :-1])
    return *_pairs(order, n), masses, xp.abs(lib.constant(edges[..., 1:]))


def line_distance(
    x: Array, y: Array, a: Array | None, b: Array | None, *, p: float, rounding: float
) -> Array:
    """W_p, (..., 1), between finite points (..., n) and (..., m) with equal batch axes.

    Weights have mass 1, to the share ``rounding``, and broadcast to their points. None is uniform.
    """
    lib = library(x)
    xp, n, m = lib.xp, x.shape[-1], y.shape[-1]
    if a is None and b is None and n == m:
        moves = xp.sort(x, axis=-1, stable=False) - xp.sort(y, axis=-1, stable=False)
        return power_mean(magnitude(moves), lib.full((1,), 1 / n, x), p)
    return distance_in_order(*_sorted(x, a), *_sorted(y, b), magnitude, p=p, rounding=rounding)


def distance_in_order(
    x: Array, a: Array | None, y: Array, b: Array | None, length: Callable[[Array], Array], *,
    p: float, rounding: float,
) -> Array:  # fmt: skip
    """`line_distance` for the plan that keeps the given orders, and this ``length`` of a move."""
    _, _, masses, lengths = _plan_in_order(x, a, y, b, length, rounding)
    return power_mean(lengths, masses, p)


def solve_line(x: Floats, y: Floats, a: Floats, b: Floats, p: float, rounding: float) -> Vertex:
    """The vertex of one problem between points (n,) and (m,), for |x - y|**p with p >= 1.

    The plan's entries, empty ones included, form a staircase from the first pair to the last. For a
    convex cost, duals that are tight along any such staircase are feasible (Hoffman, 1963).
    """
    by_x, by_y = np.argsort(x, stable=True), np.argsort(y, stable=True)
    x, y = x[by_x], y[by_y]
    plan = _plan_in_order(x, a[by_x], y, b[by_y], magnitude, rounding)
    rows, columns, masses, lengths = map(np.asarray, plan)
    costs = lengths**p
    # Where the plan steps to the next row and column at once, either corner could be the empty
    # entry, and any duals between those of the two are optimal. Take the smallest step, so that
    # the duals do not grow with the gaps between clusters.
    skips = (masses[:-2] > 0) & (masses[1:-1] == 0) & (masses[2:] > 0)
    k = 1 + np.flatnonzero(skips & (rows[2:] - rows[:-2] == 1))
    i, j = (index[k - 1] + index[k + 1] - index[k] for index in (rows, columns))
    ends, other_corner = costs[k - 1] + costs[k + 1], np.abs(x[i] - y[j]) ** p
    costs[k] = np.clip(ends / 2, ends - other_corner, costs[k])
    # A step to the next row changes f as it changes the cost. The sums run outwards from the middle
    # of the mass, so that far points at either end do not round the duals of the others.
    rises = np.diff(costs)[np.diff(rows) == 1]
    middle = rows[np.searchsorted(np.cumsum(masses), 0.5)]
    before, after = -np.cumsum(rises[:middle][::-1])[::-1], np.cumsum(rises[middle:])
    f = np.concatenate([before, [0.0], after])
    # For the same reason, each column takes its dual from its entry with the smallest terms.
    sizes, starts = costs + np.abs(f[rows]), np.flatnonzero(np.diff(columns, prepend=-1))
    best = np.lexsort((sizes, columns))[starts]
    g = costs[best] - f[rows[best]]
    vertex = Vertex(rows, columns, masses * a.sum(), f, g)
    return vertex.renumbered(by_x, by_y).with_padding_near_zero(a, b)


def _plan_in_order(
    x: Array, a: Array | None, y: Array, b: Array | None, length: Callable[[Array], Array],
    rounding: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The rows, columns, masses and lengths of the plan of mass 1 that keeps the given orders."""
    lib = library(x)
    xp, n, m = lib.xp, x.shape[-1], y.shape[-1]
    levels_a, levels_b = _levels_of(x, a), _levels_of(y, b)
    batch = levels_a.shape[:-1] if b is None else levels_b.shape[:-1]
    sides = xp.broadcast_to(levels_a, (*batch, n - 1)), xp.broadcast_to(levels_b, (*batch, m - 1))
    rows, columns, masses, outside = _plan_from_both_ends(xp.concat(sides, axis=-1), n)
    masses = xp.astype(masses, x.dtype, copy=False)
    lengths = length(_take(x, rows) - _take(y, columns))

    # Two levels that agree but for rounding leave a remainder between them. If that crossed a wide
    # gap, it would dominate the sum at a large p. So its mass is removed. Its derivative stays,
    # since the duals are made of it.
    fixed = lib.constant(masses)
    lighter = xp.minimum(_weight_at(a, rows, n, x), _weight_at(b, columns, m, x))
    outside = xp.astype(outside, x.dtype, copy=False)
    tiny = fixed <= rounding + (n + m) * 2.0**-52
    local = (fixed <= _SHARE_OF_A_POINT * lighter) & (fixed <= real_share(rounding) * outside)
    remainder = (tiny & local) | (lighter == 0)
    # Among many levels, some are that close by chance. So an entry is removed only if it also moves
    # farther than all the larger entries.
    longest = lib.largest(xp.where(tiny | remainder, 0.0, lib.constant(lengths)))
    return rows, columns, masses - xp.where(remainder & (lengths > longest), fixed, 0.0), lengths


def power_mean(lengths: Array, masses: Array, p: float) -> Array:
    """(sum of masses x lengths**p)**(1 / p) over the last axis, which is kept."""
    lib = library(lengths)
    xp = lib.xp
    if p == 1:
        return root(lib.total(masses * lengths), p)
    unit = lib.largest(xp.where(masses > 0, lib.constant(lengths), 0.0))
    unit = xp.where(unit > 0, unit, 1.0)
    # Only an entry without mass can be longer than the unit. Its cost must stay finite.
    ratios = lib.at_most(lengths / unit, max(ulp(lengths) ** (-1 / p), 1 + 4 * ulp(lengths)))
    return unit * root(lib.total(masses * ratios**p), p)


def root(total: Array, p: float) -> Array:
    """total**(1 / p), with the derivative 0 at 0."""
    xp = library(total).xp
    return xp.where(total == 0, 0.0, xp.where(total == 0, 1.0, total) ** (1 / p))


def _sorted(x: Array, weights: Array | None) -> tuple[Array, Array | None]:
    lib = library(x)
    if weights is None:
        return lib.xp.sort(x, axis=-1, stable=False), None
    order = lib.xp.argsort(lib.constant(x), axis=-1, stable=False)
    return _take(x, order), _take(lib.xp.broadcast_to(weights, x.shape), order)


def _levels_of(x: Array, weights: Array | None) -> Array:
    """The `_levels` of the gaps between points, in the widest float."""
    lib = library(x)
    xp, n, wide = lib.xp, x.shape[-1], lib.floats(x)[1]
    if weights is None:
        before = xp.reshape(arange(n - 1, x, wide) + 1, (1,) * (x.ndim - 1) + (n - 1,))
        return _levels(before, n - before, n)
    terms = xp.astype(weights, wide, copy=False)
    before = xp.cumulative_sum(terms, axis=-1)
    after = xp.flip(xp.cumulative_sum(xp.flip(terms, axis=-1), axis=-1), axis=-1)
    return _levels(before[..., :-1], after[..., 1:], before[..., -1:])


def _levels(before: Array, after: Array, mass: Array | int) -> Array:
    """The share of the mass before each gap between points or, if less, minus the share after it.

    Counted from the first point alone, light weights near the last would be rounded away.
    """
    return library(before).xp.where(before <= after, before, -after) / mass


def _weight_at(weights: Array | None, index: Array, size: int, like: Array) -> Array:
    lib = library(like)
    return (
        lib.full((1,), 1 / size, like) if weights is None else _take(lib.constant(weights), index)
    )


def _take(x: Array, index: Array) -> Array:
    xp = library(x).xp
    return xp.take_along_axis(x, xp.broadcast_to(index, (*x.shape[:-1], index.shape[-1])), axis=-1)
