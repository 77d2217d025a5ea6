"""Exact partial transport, as a balanced problem with one more point on each side: the border.

The new column takes what the rows keep, and the new row makes up what the columns lack. Their own
pair is forbidden, so exactly the wanted mass moves between the other points.
"""

import math
from collections.abc import Callable

import numpy as np

from .._backend import Array, Host, library, replace, ulp
from .._core.cost import Cost
from .._core.entries import pair_costs, row_range
from .._core.problem import Problem
from .._costs.computed import Computed
from .._costs.dense import Dense
from .._costs.sparse import Ends, Listed, take
from .._errors import NO_PARTIAL_PLAN, NO_PLAN, InfeasibleError
from .vertex import Floats, Indices, Vertex, failed_vertex

# An entry of the plan is only a rounding remainder if it is within this many ulps of the plan's
# mass, and also below this share of both of its weights.
_REMAINDER_ULPS, _REMAINDER_SHARE = 4, 2.0**-10
# A stored cost is copied into a bordered matrix if it has up to this many pairs in each problem,
# and so many in all. Such small matrices are then solved many at a time.
_SMALL_PAIRS, _MOST_COPIED = 2**17, 2**24


def solve_partial(problem: Problem, rounding: float, solve: Callable[..., Vertex]) -> Vertex:
    """Solve a batch in NumPy through ``solve(balanced_problem, rounding=...)``."""
    a, b, moved = _weights(problem)
    # Where nothing moves, the two new points only have each other.
    empty = moved == 0
    corner = np.where(empty, 0.0, np.full_like(np.asarray(problem.moved), math.inf))
    kept, lacking = (np.where(empty, 1.0, _spare(x, moved)) for x in (a, b))
    whole = np.concatenate([a, lacking], axis=-1), np.concatenate([b, kept], axis=-1)
    # A solver takes `rounding` as a share of all its mass, which includes what goes to the border.
    shares = np.where(empty, 1.0, moved / whole[0].sum(axis=-1, keepdims=True))
    rounding *= float(np.fmin.reduce(shares, axis=None, initial=1.0))
    balanced = Problem.between(with_border(problem.cost, corner), *whole)
    try:
        vertex = solve(balanced, rounding=rounding)
    except InfeasibleError as error:
        raise InfeasibleError(str(error).replace(NO_PLAN, NO_PARTIAL_PLAN)) from None
    remainder = _REMAINDER_ULPS * ulp(problem.a) * moved
    return Vertex(*_inner_entries(vertex, *whole, remainder), *_inner_duals(problem, vertex, empty))


def _weights(problem: Problem) -> tuple[Floats, Floats, Floats]:
    """a, b and the mass in float64. A side whose total is the mass up to rounding moves whole."""
    a, b, moved = (np.asarray(x, np.float64) for x in (problem.a, problem.b, problem.moved))
    full_a, full_b = (np.asarray(side.capacity) == 1 for side in problem.bounds)
    total_a, total_b = (x.sum(axis=-1, keepdims=True) for x in (a, b))
    b = b * np.where(full_a & full_b, total_a / total_b, 1.0)
    moved = np.where(full_a, total_a, np.where(full_b, total_b, moved))
    moved = np.minimum(moved, np.minimum(total_a, b.sum(axis=-1, keepdims=True)))
    # No point can move more than the mass. Far heavier ones would only round a small mass away.
    return np.minimum(a, 2 * moved), np.minimum(b, 2 * moved), moved


def _spare(weights: Floats, moved: Floats) -> Floats:
    """The mass that this side does not move."""
    spare = weights.sum(axis=-1, keepdims=True) - moved
    return np.where(spare <= _REMAINDER_ULPS * ulp(spare) * moved, 0.0, spare)


def _inner_entries(
    vertex: Vertex, a: Floats, b: Floats, remainder: Floats
) -> tuple[Indices, Indices, Floats]:
    """The rows, columns and masses of the entries between the given points.

    Each point of the border that has weight has an entry, so the others fit into n + m - 1.
    """
    rows, columns, masses = vertex[:3]
    n, m = a.shape[-1] - 1, b.shape[-1] - 1
    lighter = np.minimum(np.take_along_axis(a, rows, -1), np.take_along_axis(b, columns, -1))
    outer = (
        (rows == n) | (columns == m) | (masses <= np.minimum(remainder, _REMAINDER_SHARE * lighter))
    )
    order = np.argsort(outer, axis=-1, kind="stable")[..., : n + m - 1]
    rows, columns, masses = (
        np.take_along_axis(np.where(outer, 0, x), order, -1) for x in (rows, columns, masses)
    )
    failed, blank = np.isnan(vertex.masses[..., :1]), failed_vertex(n, m)
    return (
        np.where(failed, blank.rows, rows),
        np.where(failed, blank.columns, columns),
        np.where(failed, blank.masses, masses),
    )


def _inner_duals(problem: Problem, vertex: Vertex, empty: Host) -> tuple[Floats, Floats]:
    """f and g of the given points. The border's duals are minus the other side's largest dual."""
    f, g = vertex.f[..., :-1], vertex.g[..., :-1]
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    if empty.any():  # With no mass to move, its price is the cost of the cheapest pair.
        least = np.asarray(problem.cost.minima(np.where(b > 0, 0 * b, -np.inf)), np.float64)
        least = np.where(a > 0, least, np.inf).min(axis=-1, keepdims=True)
        g = np.where(empty, np.where(least < np.inf, least, 0.0) + 0 * g, g)
        f, g = _at_zero_weights(problem, np.where(empty, 0 * f, f), g)
    # A point without weight takes its side's largest dual, the ceiling, unless a pair forbids that.
    top_f, top_g = (
        np.asarray(side.ceiling(x)) for side, x in zip(problem.bounds, (f, g), strict=True)
    )
    f, g = (
        np.where(a == 0, top_f, np.minimum(f, top_f)),
        np.where(b == 0, top_g, np.minimum(g, top_g)),
    )
    return (f, g) if a.all() and b.all() else _at_zero_weights(problem, f, g)


def _at_zero_weights(problem: Problem, f: Floats, g: Floats) -> tuple[Floats, Floats]:
    """Lower the duals of points without weight until f + g <= C."""
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    most = np.asarray(problem.cost.minima(np.where(b > 0, g, -np.inf)))
    f = np.where(a == 0, np.fmin(f, most), f)
    return f, np.where(b == 0, np.fmin(g, np.asarray(problem.cost.transposed.minima(f))), g)


def partial_error(problem: Problem, rows: Floats, columns: Floats) -> Floats:
    """What a plan with these sums has beyond the weights, plus its error in mass, over the mass."""
    moved = np.asarray(problem.moved, np.float64)[..., 0]
    sides = (rows, np.asarray(problem.a)), (columns, np.asarray(problem.b))
    excess = sum(np.maximum(sums - weights, 0.0).sum(axis=-1) for sums, weights in sides)
    return np.asarray((excess + np.abs(rows.sum(axis=-1) - moved)) / np.where(moved == 0, 1, moved))


class Bordered(Computed):
    """Pairs with the last row or column are free, apart from the one that they have in common."""

    inner: Cost
    corner: Array  # (..., 1) The cost of that pair.

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.inner.shape
        return n + 1, m + 1

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.corner.shape[:-1])

    @property
    def transposed(self) -> "Bordered":
        return replace(self, inner=self.inner.transposed)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        xp, (n, m) = library(rows).xp, self.inner.shape
        costs = self.inner.submatrix(xp.where(rows < n, rows, 0), xp.where(columns < m, columns, 0))
        last_row, last_column = rows[..., None] == n, columns[..., None, :] == m
        costs = xp.where(last_row | last_column, 0.0, costs)
        return xp.where(last_row & last_column, self.corner[..., None], costs)


@pair_costs.register(Bordered)
def _(cost: Bordered, rows: Array, columns: Array) -> Array:
    xp, (n, m) = library(rows).xp, cost.inner.shape
    inside = (rows < n) & (columns < m)
    costs = pair_costs(cost.inner, xp.where(inside, rows, 0), xp.where(inside, columns, 0))
    return xp.where((rows == n) & (columns == m), cost.corner, xp.where(inside, costs, 0.0))


@row_range.register(Bordered)
def _(cost: Bordered, lo: int, hi: int) -> Array:
    n, m = cost.inner.shape
    block: Host = np.empty((*cost.batch, hi - lo, m + 1))
    block[..., m] = block[..., n - lo :, :] = 0.0
    if lo < n:
        block[..., : min(hi, n) - lo, :m] = np.asarray(row_range(cost.inner, lo, min(hi, n)))
    if hi > n:
        block[..., -1, m:] = np.asarray(cost.corner)
    return block


def _with_border_pairs(cost: Listed, corner: Array) -> Listed:
    """A sparse cost that also lists the pairs of the border."""
    n, m = cost.shape

    def extended(*parts: Array | Host) -> Host:
        whole = [np.broadcast_to(np.asarray(x), (*cost.batch, x.shape[-1])) for x in parts]
        return np.concatenate(whole, axis=-1)

    rows = extended(cost.rows.index, np.arange(n), np.full(m + 1, n))
    columns = extended(cost.columns.index, np.full(n, m), np.arange(m + 1))
    values, order = extended(cost.values, np.zeros(n + m), corner), np.argsort(rows, stable=True)
    ends = Ends(take(rows, order), n + 1), Ends(take(columns, order), m + 1)
    return Listed(take(values, order), *ends)


def without_border(cost: Cost) -> Cost:
    return cost.inner if isinstance(cost, Bordered) else cost


def with_border(cost: Cost, corner: Array) -> Cost:
    """The cost with a border, in the form that the solvers read fastest."""
    if isinstance(cost, Listed):
        return _with_border_pairs(cost, corner)
    if isinstance(cost, Dense) and cost.clean is not None:
        cost = Dense(cost.matrix)  # This replaces invalid entries once, and not at every read.
    whole = Bordered(cost, corner)
    n, m = whole.shape
    copied = n * m <= _SMALL_PAIRS and math.prod(corner.shape) * n * m <= _MOST_COPIED
    return Dense(row_range(whole, 0, n)) if copied and isinstance(cost, Dense) else whole
