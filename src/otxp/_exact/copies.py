"""Points that coincide are solved for as one, whose part of the plan is then shared among them.

Pixels and other rounded data repeat a great deal, and copies tie in every sweep and every pivot.
"""

from typing import NamedTuple, Self

import numpy as np

from .halving import spatial_order
from .vertex import Floats, Indices, Vertex

# Masses are laid end to end in whole units, this many in all, so that their sums are exact.
_UNITS = 2.0**61
# The share of the mass by which summing the weights of copies may have moved it.
_SUM_ROUNDING = 2.0**-50


class Copies(NamedTuple):
    """One side, as groups of equal points. The groups stand in `spatial_order`."""

    points: Floats  # One for each group, apart from a border, which is the last group.
    group: Indices  # Of each given point.
    weights: Floats  # Of each given point.

    @classmethod
    def of(cls, points: Floats, weights: Floats) -> Self:
        """``weights`` has one more entry than ``points`` if the cost is bordered."""
        by_value = np.lexsort(points.T)
        placed = points[by_value]
        first = np.append(True, (placed[1:] != placed[:-1]).any(axis=1))
        order = spatial_order(placed[first])
        group = np.full(len(weights), len(order))
        group[by_value] = np.argsort(order)[np.cumsum(first) - 1]
        return cls(placed[first][order], group, weights)

    def totals(self) -> Floats:
        members = np.argsort(self.group, stable=True)
        starts = np.flatnonzero(np.diff(self.group[members], prepend=-1))
        return np.add.reduceat(self.weights[members], starts)  # Pairwise, unlike `bincount`.

    def duals(self, of_groups: Floats) -> Floats:
        """A zero weight takes the feasible dual nearest to 0."""
        duals = of_groups[self.group]
        return np.where(self.weights > 0, duals, np.minimum(duals, 0.0))


def shared_out(vertex: Vertex, rows: Copies, columns: Copies, rounding: float) -> Vertex:
    """The vertex for the given points, from that for their groups."""
    from .simplex import PairList, solve_simplex

    a, b, used = rows.weights, columns.weights, vertex.masses > 0
    f, g = rows.duals(vertex.f), columns.duals(vertex.g)
    if len(vertex.f) == len(a) and len(vertex.g) == len(b):
        ends = np.argsort(rows.group)[vertex.rows], np.argsort(columns.group)[vertex.columns]
        return Vertex(ends[0] * used, ends[1] * used, vertex.masses, f, g)
    entry, i, units = _pieces(rows, vertex.rows[used], _in_units(vertex.masses[used], a.sum()))
    piece, j, _ = _pieces(columns, vertex.columns[used][entry], np.maximum(units, 1))
    # The duals are tight on all these pairs, so any plan on them is optimal. The simplex finds the
    # masses, since it knows which crumbs are rounding and keeps the digits of light points.
    order = np.argsort(i[piece])
    tight = PairList(i[piece][order], j[order], np.zeros(len(j)), (len(a), len(b)))
    return solve_simplex(tight, a, b, None, rounding + _SUM_ROUNDING)._replace(f=f, g=g)


def _in_units(masses: Floats, total: float) -> Indices:
    return np.ceil(masses / total * _UNITS).astype(np.int64).clip(1)


def _pieces(side: Copies, groups: Indices, units: Indices) -> tuple[Indices, Indices, Indices]:
    """Cut each group's entries among its members: the entry, member and units of each piece.

    Both are laid end to end, and a piece is where two overlap. The heaviest entry comes last, and
    reaches to the last member whatever rounding has done.
    """
    members = np.flatnonzero(side.weights)
    members = members[np.argsort(side.group[members], stable=True)]
    edges = np.append(0, np.cumsum(_in_units(side.weights[members], side.weights.sum())))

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
