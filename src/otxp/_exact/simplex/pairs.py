"""A cost as a list of pairs. A sweep prices those alone, and fills what `pricing` would."""

from functools import cached_property
from typing import Self

import numpy as np

from ..._compiled.numba_ import jit
from ..vertex import Floats, Indices
from .rows import NO_ROWS, Change, Costs, plain
from .state import PIVOTING, State, lanes_for


class PairList(Costs):
    """The pairs of each row stand together."""

    def __init__(self, rows: Indices, columns: Indices, values: Floats, shape: tuple[int, int]):
        self.rows, self.columns = (
            np.require(x, np.uint32, ["C", "A", "W"]) for x in (rows, columns)
        )
        self.values, self.shape = plain(values), shape

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.rows, minlength=self.shape[0])

    @property
    def lanes(self) -> int:
        """Room for most rows' pairs, as long as memory follows their number."""
        wanted = min(int(self.counts.max()), 2 * len(self.values) // self.shape[0]) + 1
        return min(lanes_for(*self.shape), wanted)

    def feed(self, state: State) -> tuple[Floats, int]:
        if state.progress["phase"].item() != PIVOTING:
            _price_pairs(state, self.rows, self.columns, self.values, self.counts)
        return NO_ROWS, 0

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
def _price_pairs(
    state: State, rows: Indices, columns: Indices, values: Floats, counts: Indices
) -> None:
    """A whole sweep: `price_row` for every row. In a short row each pair has a lane of its own."""
    sweep, supply = state.sweep, state.supply
    n, lanes = sweep.lane_value.shape
    for i in range(n):
        sweep.row_value[i] = np.inf
        for lane in range(lanes):
            sweep.lane_value[i, lane] = sweep.lane_cost[i, lane] = np.inf
            sweep.lane_column[i, lane] = -1
    for j in range(len(sweep.g)):
        sweep.column_value[j] = sweep.idle_value[j] = np.inf
    rank = 0
    for k in range(len(values)):
        i, j, cost = rows[k], columns[k], values[k]
        rank = rank + 1 if k and rows[k - 1] == i else 0
        lane, value = rank if counts[i] < lanes else np.int64(j) % lanes, cost - sweep.g[j]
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
