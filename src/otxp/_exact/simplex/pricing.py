"""Price all n x m pairs, a block of rows at a time, and choose the few that the simplex sees."""

from typing import NamedTuple

import numpy as np

from ..._compiled.numba_ import helper
from ..vertex import Floats, Indices
from .tree import Arcs

# Columns tested at once for a better row: enough to vectorise, and few enough that most have none.
_STRETCH = 64


class Sweep(NamedTuple):
    """The duals that one pass over the cost prices against, and the best pairs that it finds.

    Column j belongs to lane j mod k, and each row keeps its best pair in each lane. That includes
    most of its k best pairs, and unlike a selection it takes no branches.
    """

    f: Floats  # (n,) NaN asks for the c-transform of g.
    g: Floats  # (m,) -inf hides a column.
    lane_column: Indices  # (n, k)
    lane_value: Floats  # (n, k) C - g there
    lane_cost: Floats  # (n, k) C there
    row_value: Floats  # (n,) The least C - g of each row.
    column_row: Indices  # (m,) The best row of positive weight for each column.
    column_value: Floats  # (m,) C - f there
    column_cost: Floats  # (m,) C there
    idle_value: Floats  # (m,) The least C - f over the rows of zero weight.


@helper
def price_row(sweep: Sweep, i: int, cost: Floats, has_mass: bool) -> None:
    """Record the best pairs of row i, and offer the row to every column. Row 0 starts afresh."""
    if i == 0:
        for j in range(len(cost)):
            sweep.column_value[j] = sweep.idle_value[j] = np.inf
    least = sweep.row_value[i] = _fill_lanes(sweep, i, cost)
    if has_mass:
        _offer_to_columns(sweep, i, cost, least if np.isnan(sweep.f[i]) else sweep.f[i])
    else:
        for j in range(len(cost)):
            sweep.idle_value[j] = min(sweep.idle_value[j], cost[j] - min(least, 0.0))


@helper
def _fill_lanes(sweep: Sweep, i: int, cost: Floats) -> float:
    """Find the best pair of row i in each lane, and return the least C - g of all."""
    values, offsets = sweep.lane_value[i], sweep.lane_column[i]
    lanes = len(values)
    span = (len(cost) + lanes - 1) // lanes * lanes
    # The first of tied pairs wins, so rows start at different places lest all want the same column.
    start = i % (len(cost) // lanes) * lanes
    for lane in range(lanes):
        values[lane], offsets[lane] = np.inf, 0
    for offset in range(0, span, lanes):
        first = start + offset - (span if start + offset >= span else 0)
        costs, g = cost[first : first + lanes], sweep.g[first : first + lanes]
        for lane in range(len(costs)):
            value, best = costs[lane] - g[lane], values[lane]
            offsets[lane] = max(offsets[lane], offset if value < best else 0)
            values[lane] = min(best, value)
    least = np.inf
    for lane in range(lanes):
        j = start + offsets[lane] + lane
        j -= span if j >= span else 0
        sweep.lane_column[i, lane], sweep.lane_cost[i, lane] = j, cost[j]
        least = min(least, values[lane])
    return least


@helper
def _offer_to_columns(sweep: Sweep, i: int, cost: Floats, f: float) -> None:
    for first in range(0, len(cost), _STRETCH):
        costs, values = cost[first : first + _STRETCH], sweep.column_value[first : first + _STRETCH]
        improves = False
        for k in range(len(costs)):
            improves |= costs[k] - f < values[k]
        if improves:
            for k in range(len(costs)):
                if costs[k] - f < values[k]:
                    values[k] = costs[k] - f
                    sweep.column_row[first + k] = i
                    sweep.column_cost[first + k] = costs[k]


@helper
def choose_arcs(sweep: Sweep, supply: Indices, arcs: Arcs, count: int, limit: float) -> int:
    """Refill `arcs` behind the root's, with reduced costs up to `limit`; return the new count."""
    n, lanes = sweep.lane_value.shape
    m = len(sweep.g)
    filled = n + m
    # Good arcs of earlier sweeps stay while there is room, lest they be found again and again.
    room = len(arcs.cost) - n * lanes - m
    for arc in range(n + m, count):
        i, j, cost = arcs.tail[arc], arcs.head[arc] - n, arcs.cost[arc]
        if (
            filled < room
            and cost - sweep.g[j] - sweep.f[i] <= limit
            and sweep.lane_column[i, lanes - 1] >= 0  # Or else the lanes hold all of a sparse row.
            and sweep.lane_column[i, np.uint32(j) % np.uint32(lanes)] != j
        ):
            filled = _append(arcs, filled, i, n + j, cost)
    for j in range(m):
        i = sweep.column_row[j]
        if supply[n + j] and sweep.column_value[j] < np.inf:
            filled = _append(arcs, filled, i, n + j, sweep.column_cost[j])
    # Lane by lane, so that a block of arcs holds many rows.
    for lane in range(lanes):
        for i in range(n):
            arcs.tail[filled] = i
            arcs.head[filled] = n + sweep.lane_column[i, lane]
            arcs.cost[filled] = sweep.lane_cost[i, lane]
            filled += (supply[i] > 0) & (sweep.lane_value[i, lane] - sweep.f[i] <= limit)
    return int(filled)


@helper
def _append(arcs: Arcs, count: int, tail: int, head: int, cost: float) -> int:
    arcs.tail[count], arcs.head[count], arcs.cost[count] = tail, head, cost
    return count + 1


@helper
def typical_excess(sweep: Sweep, supply: Indices, scratch: Floats) -> float:
    """Return the median, over a sample of lanes, of how far they lie above their row's best."""
    n, lanes = sweep.lane_value.shape
    count = 0
    for sample in range(len(scratch)):
        i = sample * n // len(scratch)
        excess = sweep.lane_value[i, sample % lanes] - sweep.row_value[i]
        if supply[i] and 0 < excess < np.inf:
            place = count
            while place and scratch[place - 1] > excess:
                scratch[place] = scratch[place - 1]
                place -= 1
            scratch[place] = excess
            count += 1
    return float(scratch[count // 2]) if count else 0.0
