"""One large exact problem between points in a few dimensions, without reading all n x m pairs.

Points that coincide are merged first. The solve starts from the solution for the centroids of small
cells, which starts from that for larger cells, and so on. Each level is solved by the simplex,
whose sweeps search a tree of boxes. It gets a guess from the duals of the coarser level, and takes
its first pivots within parts that the coarser plan keeps balanced. At the end, each merged point's
part of the plan is shared among its copies. The cost may have the border of a partial problem.

Importing this module imports numba.
"""

from functools import partial
from typing import NamedTuple, Self, cast

import numpy as np

from .._backend import replace
from .._core.cost import Cost
from .._costs.metrics import power_of
from .._costs.streamed import Streamed
from .partial import Bordered, without_border
from .presolve import guess_duals
from .simplex import PairList, Rows, solve_simplex
from .simplex.dissection import Plan, pivot_by_parts
from .simplex.search import Searched, equal_parts, spatial_order
from .vertex import Floats, Indices, Vertex, is_tall

# A level with up to this many points a side is solved quickly without a coarser one.
COARSEST = 256
# A cell has about 2**this points. Cells of two guess better, but solving for them costs as much.
_CELL_LEVELS = 2
# Masses are laid end to end in whole units, this many in all, so that their sums are exact.
_UNITS = 2.0**61
# The share of the mass by which summing the weights of copies may have changed it.
_SUM_ROUNDING = 2.0**-50


def solve_cloud(cost: Cost, a: Floats, b: Floats, rounding: float) -> Vertex:
    """``cost`` is `Streamed`, or else a `Bordered` one around that."""
    x, y = _points(cost)
    rows, columns = _Groups.copies(x, a), _Groups.copies(y, b)
    merged = _between(cost, rows.points, columns.points)
    vertex = _solve_level(merged, rows.totals(), columns.totals(), rounding, precise=True)
    if len(vertex.f) == len(a) and len(vertex.g) == len(b):  # No two points coincide.
        vertex = vertex.renumbered(np.argsort(rows.group), np.argsort(columns.group))
    else:
        plan = _shared_plan(vertex, rows, columns, rounding)
        vertex = plan._replace(f=vertex.f[rows.group], g=vertex.g[columns.group])
    return vertex.with_padding_near_zero(a, b)


def _solve_level(cost: Cost, a: Floats, b: Floats, rounding: float, *, precise: bool) -> Vertex:
    """Solve for points that stand in `spatial_order`. Only the finest level must be ``precise``."""
    n, m = cost.shape
    if n < m:  # A sweep finds several partners for each row, but only one for each column.
        return _solve_level(cost.transposed, b, a, rounding, precise=precise).transposed
    solve = partial(solve_simplex, a=a, b=b, rounding=rounding, precise=precise)
    if n <= COARSEST or is_tall(n, m):
        return solve(Rows.of(cost), guess=guess_duals(cost, a, b))
    costs, (x, y) = _searched(cost), _points(cost)
    if not (a[: len(x)].any() and b[: len(y)].any()):  # Only the border has weight.
        return solve(costs)

    level = round(np.log2(len(x))) - _CELL_LEVELS
    rows, columns = _Groups.cells(x, a, level), _Groups.cells(y, b, level)
    cells, coarse_a = _between(cost, rows.points, columns.points), rows.totals()
    coarse = _solve_level(cells, coarse_a, columns.totals(), rounding, precise=False)
    # The guess at g is the c-transform of the cells' f.
    f = np.where(coarse_a > 0, coarse.f, -np.inf)
    guess = _searched(_between(cost, rows.points, y)).minima(f, side=1)
    plan = _divided_plan(coarse, rows, columns)
    return solve(costs, guess=guess, first_steps=partial(pivot_by_parts, costs, plan))


def _cloud(cost: Cost) -> Streamed:
    return cast(Streamed, without_border(cost))


def _points(cost: Cost) -> tuple[Floats, Floats]:
    return np.asarray(_cloud(cost).x), np.asarray(_cloud(cost).y)


def _between(cost: Cost, x: Floats, y: Floats) -> Cost:
    """The same kind of cost between other points."""
    cloud = replace(_cloud(cost), x=x, y=y)
    return replace(cost, inner=cloud) if isinstance(cost, Bordered) else cloud


def _searched(cost: Cost) -> Searched:
    return Searched(cost, *_points(cost), p=cast(float, power_of(_cloud(cost).metric)))


class _Groups(NamedTuple):
    """One side, as groups of points. The groups stand in `spatial_order`."""

    points: Floats  # One for each group. A border is one more group, the last, without a point.
    group: Indices  # Of each given point.
    weights: Floats  # Of each given point.

    @classmethod
    def copies(cls, points: Floats, weights: Floats) -> Self:
        """Equal points. Rounded data repeat a great deal, and copies would tie in every pivot."""
        by_value = np.lexsort(points.T)
        placed = points[by_value]
        first = np.append(True, (placed[1:] != placed[:-1]).any(axis=1))
        order = spatial_order(placed[first])
        group = np.full(len(weights), len(order))
        group[by_value] = np.argsort(order)[np.cumsum(first) - 1]
        return cls(placed[first][order], group, weights)

    @classmethod
    def cells(cls, points: Floats, weights: Floats, level: int) -> Self:
        """Up to 2**level cells of points in `spatial_order`, each at its centroid.

        A cell without weight is left out, and its points count towards the first group.
        """
        count = len(points)
        if count <= 2**level:
            return cls(points, np.arange(len(weights)), weights)
        starts, cell = equal_parts(count, level)
        totals = np.add.reduceat(weights[:count], starts)
        centroids = np.add.reduceat(points * (weights[:count] / totals[cell])[:, None], starts)
        kept = np.flatnonzero(totals)
        kept = kept[spatial_order(centroids[kept])] if len(kept) < len(totals) else kept
        place, group = np.zeros(len(totals), np.int64), np.full(len(weights), len(kept))
        place[kept] = np.arange(len(kept))
        group[:count] = place[cell]
        return cls(centroids[kept].astype(points.dtype), group, weights)

    def totals(self) -> Floats:
        """The weight of each group. These sums are pairwise, so more precise than `bincount`'s."""
        members = np.argsort(self.group, stable=True)
        starts = np.flatnonzero(np.diff(self.group[members], prepend=-1))
        return np.add.reduceat(self.weights[members], starts)


def _shared_plan(vertex: Vertex, rows: _Groups, columns: _Groups, rounding: float) -> Vertex:
    """A vertex whose plan is optimal for the given points, from the vertex of their copies."""
    a, b, (i, j, _) = rows.weights, columns.weights, _divided_plan(vertex, rows, columns)
    # The duals are tight on all these pairs, so any plan on them is optimal. The simplex finds the
    # masses, since it tells rounding from real mass and keeps the digits of light points.
    order = np.argsort(i)
    tight = PairList(i[order], j[order], np.zeros(len(j)), (len(a), len(b)))
    return solve_simplex(tight, a, b, None, rounding + _SUM_ROUNDING)


def _divided_plan(vertex: Vertex, rows: _Groups, columns: _Groups) -> Plan:
    """A plan between the given points that adds up to that between their groups, to rounding."""
    total, used = rows.weights.sum(), vertex.masses > 0
    entry, i, units = _pieces(rows, vertex.rows[used], _in_units(vertex.masses[used], total))
    piece, j, units = _pieces(columns, vertex.columns[used][entry], np.maximum(units, 1))
    return Plan(i[piece], j, np.maximum(units, 0) / _UNITS * total)


def _in_units(masses: Floats, total: float) -> Indices:
    return np.ceil(masses / total * _UNITS).astype(np.int64).clip(1)


def _pieces(side: _Groups, groups: Indices, units: Indices) -> tuple[Indices, Indices, Indices]:
    """Divide entries of a plan, each with a group and a mass in units, among the groups' members.

    Within a group, the entries are laid end to end, and so are the members. A piece is where an
    entry and a member overlap. Return the entry, the member and the units of each piece.
    """
    members = np.flatnonzero(side.weights)
    members = members[np.argsort(side.group[members], stable=True)]
    edges = np.append(0, np.cumsum(_in_units(side.weights[members], side.weights.sum())))

    # Find where each entry starts, and the range of members that it covers. A group's heaviest
    # entry comes last, and extends to the last member whatever rounding has done.
    order = np.lexsort((units, groups))
    groups, units = groups[order], units[order]
    first, end = (np.searchsorted(side.group[members], groups + k) for k in (0, 1))
    before = np.cumsum(units) - units
    start = edges[first] + (before - before[np.searchsorted(groups, groups)])
    lo = np.minimum(np.searchsorted(edges, start, "right"), end) - 1
    hi = np.minimum(np.searchsorted(edges, start + units), end)
    counts = np.where(np.diff(groups, append=-1) != 0, end, hi) - lo

    entry = np.repeat(np.arange(len(order)), counts)
    member = np.arange(len(entry)) - (np.cumsum(counts) - counts - lo)[entry]
    overlap = np.minimum((start + units)[entry], edges[member + 1])
    return order[entry], members[member], overlap - np.maximum(start[entry], edges[member])
