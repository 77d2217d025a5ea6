"""A cost as a list of pairs. A sweep prices those alone, and fills what `pricing` would."""

from typing import Self

import numpy as np

from ..._kernels.numba_ import jit
from ..vertex import Floats, Indices
from .rows import Change, Costs, plain
from .state import PIVOTING, State, lanes_for

_NO_ROWS = plain(np.empty((0, 0)))


class PairList(Costs):
    def __init__(self, rows: Indices, columns: Indices, values: Floats, shape: tuple[int, int]):
        self.rows, self.columns = (np.require(x, np.uint32, "CAW") for x in (rows, columns))
        self.values, self.shape = plain(values), shape

    @property
    def lanes(self) -> int:
        """No more than the pairs of a mean row, so that memory follows their number."""
        return min(lanes_for(*self.shape), (len(self.values) // self.shape[0]) | 1)

    def feed(self, state: State) -> tuple[Floats, int]:
        if state.progress["phase"].item() != PIVOTING:
            _price_pairs(state, self.rows, self.columns, self.values)
        return _NO_ROWS, 0

    def changed(self, change: Change) -> Self:
        values = change(self.values, self.rows, self.columns)
        return type(self)(self.rows, self.columns, values, self.shape)

    def row_minima(self, g: Floats) -> Floats:
        least = np.full(self.shape[0], np.inf)
        np.fmin.at(least, self.rows, self.values - g[self.columns])
        return least

    def column_minima(self, f: Floats) -> Floats:
        return PairList(self.columns, self.rows, self.values, self.shape[::-1]).row_minima(f)

    def at(self, rows: Indices, columns: Indices) -> Floats:
        m = self.shape[1]
        return self.values[np.isin(self.rows * np.int64(m) + self.columns, rows * m + columns)]


@jit()
def _price_pairs(state: State, rows: Indices, columns: Indices, values: Floats) -> None:
    """A whole sweep: `price_row` for every row."""
    sweep, supply = state.sweep, state.supply
    n, lanes = sweep.lane_value.shape
    for i in range(n):
        sweep.row_value[i] = np.inf
        for lane in range(lanes):
            sweep.lane_value[i, lane] = sweep.lane_cost[i, lane] = np.inf
            sweep.lane_column[i, lane] = lane
    for j in range(len(sweep.g)):
        sweep.column_value[j] = sweep.idle_value[j] = np.inf
    for k in range(len(values)):
        i, j, cost = rows[k], columns[k], values[k]
        lane, value = j % np.uint32(lanes), cost - sweep.g[j]
        if value < sweep.lane_value[i, lane]:
            sweep.lane_value[i, lane], sweep.lane_cost[i, lane] = value, cost
            sweep.lane_column[i, lane] = j
            sweep.row_value[i] = min(sweep.row_value[i], value)
    for k in range(len(values)):
        i, j, cost = rows[k], columns[k], values[k]
        if supply[i]:
            value = cost - (sweep.row_value[i] if np.isnan(sweep.f[i]) else sweep.f[i])
            if value < sweep.column_value[j]:
                sweep.column_value[j], sweep.column_cost[j] = value, cost
                sweep.column_row[j] = i
        else:
            sweep.idle_value[j] = min(sweep.idle_value[j], cost - min(sweep.row_value[i], 0.0))
    state.progress[0]["row"] = n
