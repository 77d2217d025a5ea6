"""The cost between points in a few dimensions. A sweep searches, and fills what `pricing` would."""

from copy import copy
from typing import Self

import numpy as np

from ..._core.cost import Cost
from ..._core.entries import pair_costs, row_range
from ..vertex import Floats, Indices
from .boxes import Boxes
from .descent import Cloud, Lanes, search
from .rows import NO_ROWS, Change, Costs, Levels, Rows, reduced
from .state import PIVOTING, State

# Candidate arcs per node. Sweeps are cheap here, so it pays to pivot on fewer than for a matrix.
_ARCS_PER_NODE = 9


class Searched(Costs):
    """The cost between x and y, which stand in `spatial_order`, or a `Bordered` one around it."""

    frugal = True

    def __init__(self, cost: Cost, x: Floats, y: Floats, squared: bool) -> None:
        self.cost, self.shape = cost, cost.shape
        self.boxes = Boxes.around(x, squared), Boxes.around(y, squared)
        self.levels: Levels = ()

    @property
    def lanes(self) -> int:
        n, m = self.shape
        return min(len(self.boxes[1].points), (_ARCS_PER_NODE * (n + m) // n) | 1)

    def feed(self, state: State) -> tuple[Floats, int]:
        if state.progress["phase"].item() == PIVOTING:
            return NO_ROWS, 0
        sweep, n = state.sweep, self.shape[0]
        self._find(0, sweep.g, Lanes(sweep.lane_column, sweep.lane_value, sweep.lane_cost))
        sweep.lane_value.min(axis=1, out=sweep.row_value)
        f, idle = np.where(np.isnan(sweep.f), sweep.row_value, sweep.f), state.supply[:n] == 0
        best = sweep.column_row[:, None], sweep.column_value[:, None], sweep.column_cost[:, None]
        self._find(1, np.where(idle, -np.inf, f), Lanes(*best))
        sweep.idle_value[:] = np.inf
        if idle.any() and not state.supply[n:].all():
            nearest = np.minimum(sweep.row_value, 0.0)
            sweep.idle_value[:] = self.column_minima(np.where(idle, nearest, -np.inf))
        state.progress["row"] = n
        return NO_ROWS, 0

    def changed(self, change: Change) -> Costs:
        """An arbitrary change leaves nothing to bound, so all pairs are read."""
        rows = Rows(lambda lo, hi: np.asarray(row_range(self.cost, lo, hi)), self.shape)
        return rows.less(self.levels).changed(change)

    def less(self, levels: Levels) -> Self:
        other = copy(self)
        other.levels = self.levels + levels
        return other

    def row_minima(self, g: Floats) -> Floats:
        return self._find(0, g, Lanes.single(self.shape[0])).value[:, 0]

    def column_minima(self, f: Floats) -> Floats:
        hidden = np.where(np.isnan(f), -np.inf, f)
        return self._find(1, hidden, Lanes.single(self.shape[1])).value[:, 0]

    def at(self, rows: Indices, columns: Indices) -> Floats:
        costs = np.asarray(pair_costs(self.cost, rows, columns), np.float64)
        return reduced(self.levels, costs, rows, columns)

    def _find(self, side: int, g: Floats, found: Lanes) -> Lanes:
        """The best partners of the points on this side, for the duals g of the other."""
        own, other = self._cloud(side), self._cloud(1 - side)
        n, m = len(own.boxes.points), len(other.boxes.points)
        search(own, other, g[:m], Lanes(*(x[:n] for x in found)))
        if len(g) > m:
            self._offer_border(side, g, found)
        return found

    def _cloud(self, side: int) -> Cloud:
        count = len(self.boxes[side].points)
        taken = np.array([level[side][:count] for level in self.levels])
        return Cloud(self.boxes[side], taken.reshape(-1, count))

    def _offer_border(self, side: int, g: Floats, found: Lanes) -> None:
        """Price the last point of this side, and offer the last of the other side to the rest."""
        (count, lanes), last = found.value.shape, len(g) - 1

        def costs_between(own: Indices, other: Indices) -> Floats:
            ends = np.broadcast_arrays(own, other)
            return self.at(*(ends[::-1] if side else ends))

        costs, lane = costs_between(np.arange(count - 1), np.array([last])), last % lanes
        better = np.flatnonzero(costs - g[last] < found.value[:-1, lane])
        found.partner[better, lane], found.cost[better, lane] = last, costs[better]
        found.value[better, lane] = costs[better] - g[last]

        costs = costs_between(np.array([count - 1]), np.arange(len(g)))
        values = np.pad(costs - g, (0, -len(g) % lanes), constant_values=np.inf)
        best = values.reshape(-1, lanes).argmin(axis=0) * lanes + np.arange(lanes)
        found.partner[-1], found.value[-1], found.cost[-1] = best, values[best], costs[best]
