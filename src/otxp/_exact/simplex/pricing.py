"""Pricing: find each row's and each column's best pairs, and choose the arcs to pivot on.

A pass over the cost that does so is a sweep. The simplex knows a cost only as `Costs`. `Rows` reads
a matrix, or a cost that is computed in blocks, and prices every pair. A `Selective` cost finds the
best pairs by itself: `PairList` among the pairs of a sparse cost, and `search.Searched` in a tree
of boxes. All of them fill the same `Sweep`, from which `choose_arcs` takes the arcs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from ..._compiled.numba_ import offset, pointers, scalar_helper, scalar_jit
from ..._core.cost import Cost
from ..._core.entries import row_range
from ..vertex import Floats, Indices
from .state import SAMPLES, Lanes, Memory, Nodes, State, arc_capacity, views

# A function from costs, with their rows and columns as arrays that broadcast, to other costs.
Change: TypeAlias = Callable[[Floats, Indices, Indices], Floats]
# Duals (f, g) that are subtracted from a cost, from the largest to the smallest.
Levels: TypeAlias = tuple[tuple[Floats, Floats], ...]
Real = TypeVar("Real", float, Floats)

# Candidate arcs for each node. Half as many take more sweeps, and twice as many slow the pivots.
_ARCS_PER_NODE = 23
# Up to this many pairs, pivoting on all of them is faster than sweeping again.
_FEW_PAIRS = 128 * 128
# Pairs that are read at once. A metric's temporaries for so many stay in the cache.
_BLOCK_PAIRS = 2**17
# With fewer rows in a block, a streamed cost spends its time on reading the other side's points.
_FEWEST_ROWS = 8
# Columns that are tested at once for a better row: enough to vectorise the test, and few enough
# that most such stretches have no column to update.
_STRETCH = 64


def lanes_for(n: int, m: int) -> int:
    """How many pairs of each row of a matrix a sweep keeps."""
    # The count is odd, so that lanes do not follow the lines of an image of even width.
    return m if n * m <= _FEW_PAIRS else min(m, (_ARCS_PER_NODE * (n + m + 1) // n) | 1)


def plain(array: Floats) -> Floats:
    """A contiguous, aligned and read-only float64 array: the one layout that is compiled for."""
    array = np.ascontiguousarray(array, np.float64)
    view = array.view() if array.flags.aligned else array.copy()
    view.setflags(write=False)
    return view


class Block(NamedTuple):
    """Whole rows of a batch's costs, which are counted from the first entry of the first matrix."""

    costs: Floats  # A vector.
    first: int


NO_BLOCK = Block(plain(np.empty(0)), 0)


class Costs(ABC):
    """All that the simplex asks of one problem's cost."""

    shape: tuple[int, int]
    few_lanes = False  # Whether `lanes` is far below that of a matrix of this shape.

    @property
    def lanes(self) -> int:
        return lanes_for(*self.shape)

    @abstractmethod
    def continue_sweep(self, memory: Memory) -> Block:
        """Return a block that holds the sweep's next row, or else fill the whole sweep."""

    @abstractmethod
    def minima(self, duals: Floats, *, side: int) -> Floats:
        """The least C - g of each row (side 0) or C - f of each column. NaN hides a point."""

    @abstractmethod
    def at(self, rows: Indices, columns: Indices) -> Floats:
        """The costs of some allowed pairs, in any order."""

    @abstractmethod
    def changed(self, change: Change) -> "Costs": ...

    def minus(self, levels: Levels) -> "Costs":
        """The reduced costs C - f - g."""
        return self.changed(partial(reduced, levels))


def reduced(levels: Levels, costs: Floats, rows: Indices, columns: Indices) -> Floats:
    """The costs less f + g for every level, summed with compensation to keep the low bits."""
    forbidden = np.isinf(costs)
    total, lost = np.where(forbidden, 0.0, costs), np.zeros(costs.shape)
    for f, g in levels:
        total, error = two_sum(total, -(f[rows] + g[columns]))
        lost += error
    return np.where(forbidden, np.inf, total + lost)


@scalar_helper
def two_sum(first: Real, second: Real) -> tuple[Real, Real]:
    """The rounded sum, and exactly what its rounding has lost (Knuth)."""
    rounded = first + second
    absorbed = rounded - first
    return rounded, (first - (rounded - absorbed)) + (second - absorbed)


class Rows(Costs):
    """A cost that is read in blocks: ``read(lo, hi)`` returns C[lo:hi], the same each time."""

    def __init__(self, read: Callable[[int, int], Floats], shape: tuple[int, int]) -> None:
        self.read, self.shape = read, shape
        self.step = max(_FEWEST_ROWS, _BLOCK_PAIRS // shape[1])

    @classmethod
    def of(cls, cost: Cost) -> Self:
        return cls(lambda lo, hi: np.asarray(row_range(cost, lo, hi)), cost.shape)

    def continue_sweep(self, memory: Memory) -> Block:
        row = int(memory.progress.row)
        return Block(self._block_from(row).reshape(-1), row * self.shape[1])

    def minima(self, duals: Floats, *, side: int) -> Floats:
        if side == 0:
            return np.concatenate([np.fmin.reduce(x - duals, axis=1) for _, x in self._blocks()])
        least = np.full(self.shape[1], np.inf)
        for rows, block in self._blocks():
            least = np.fmin(least, np.fmin.reduce(block - duals[rows, None], axis=0))
        return least

    def at(self, rows: Indices, columns: Indices) -> Floats:
        order, found = np.argsort(rows), []
        rows, columns = rows[order], columns[order]
        for held, block in self._blocks():
            here = slice(*np.searchsorted(rows, [held.start, held.stop]))
            found.append(block[rows[here] - held.start, columns[here]])
        return np.concatenate(found)

    def changed(self, change: Change) -> "Rows":
        def read(lo: int, hi: int) -> Floats:
            rows, columns = np.arange(lo, hi)[:, None], np.arange(self.shape[1])
            return change(plain(self.read(lo, hi)), rows, columns)

        return Rows(read, self.shape)

    def _block_from(self, row: int) -> Floats:
        return plain(self.read(row, min(row + self.step, self.shape[0])))

    def _blocks(self) -> Iterator[tuple[slice, Floats]]:
        """The rows of each block, and its costs."""
        for lo in range(0, self.shape[0], self.step):
            block = self._block_from(lo)
            yield slice(lo, lo + len(block)), block


@scalar_helper
def price_row(state: State, i: int, costs: Floats) -> None:
    """Record the best pair of row i in each lane, and offer the row to every column."""
    sweep, m, lanes = state.sweep, state.progress.m, state.progress.lanes
    values, partners = offset(sweep.rows.value, i * lanes), offset(sweep.rows.partner, i * lanes)
    g, columns = sweep.g, sweep.columns

    # The first of tied pairs wins. Rows start at different columns, or all would choose the same.
    start, span = i % (m // lanes) * lanes, (m + lanes - 1) // lanes * lanes
    for lane in range(lanes):
        values[lane], partners[lane] = np.inf, 0
    for distance in range(0, span, lanes):
        first = start + distance - (span if start + distance >= span else 0)
        for lane in range(min(lanes, m - first)):
            value, best = costs[first + lane] - g[first + lane], values[lane]
            partners[lane] = max(partners[lane], distance if value < best else 0)
            values[lane] = min(best, value)
    least = np.inf
    for lane in range(lanes):
        j = start + partners[lane] + lane
        j -= span if j >= span else 0
        partners[lane], sweep.rows.cost[i * lanes + lane] = j, costs[j]
        least = min(least, values[lane])
    sweep.row_minimum[i] = least

    if not state.supply[i]:
        f = min(least, 0.0)
        for j in range(m):
            sweep.weightless_minimum[j] = min(sweep.weightless_minimum[j], costs[j] - f)
        return
    f = least if math.isnan(sweep.f[i]) else sweep.f[i]
    for first in range(0, m, _STRETCH):
        end, improves = min(first + _STRETCH, m), False
        for j in range(first, end):
            improves |= costs[j] - f < columns.value[j]
        if improves:
            for j in range(first, end):
                if costs[j] - f < columns.value[j]:
                    columns.partner[j], columns.value[j], columns.cost[j] = (
                        i,
                        costs[j] - f,
                        costs[j],
                    )


class Selective(Costs):
    """A cost that finds each point's best partners without reading all n x m pairs."""

    @abstractmethod
    def find(self, duals: Floats, found: Lanes, *, side: int) -> None:
        """Fill the (points, lanes) arrays of one side, for the duals of the other."""

    def continue_sweep(self, memory: Memory) -> Block:
        state, (n, m), lanes = views(memory), self.shape, memory.candidates // self.shape[0]
        sweep, supply, least = state.sweep, state.supply, state.sweep.row_minimum[:n]
        rows = Lanes(*(x[: n * lanes].reshape(n, lanes) for x in sweep.rows))
        self.find(sweep.g[:m], rows, side=0)
        rows.value.min(axis=1, out=least)
        f, weightless = np.where(np.isnan(sweep.f[:n]), least, sweep.f[:n]), supply[:n] == 0
        columns = Lanes(*(x[:m, None] for x in sweep.columns))
        self.find(np.where(weightless, -np.inf, f), columns, side=1)
        # Only the duals of columns without weight depend on the rows without weight.
        if weightless.any() and not supply[n : n + m].all():
            f = np.where(weightless, np.minimum(least, 0.0), -np.inf)
            sweep.weightless_minimum[:m] = self.minima(f, side=1)
        memory.progress.row = n
        return NO_BLOCK

    def minima(self, duals: Floats, *, side: int) -> Floats:
        shape = self.shape[side], 1
        found = Lanes(np.empty(shape, np.int64), np.empty(shape), np.empty(shape))
        self.find(np.where(np.isnan(duals), -np.inf, duals), found, side=side)
        return found.value[:, 0]


class PairList(Selective):
    """A sparse cost. The pairs of each row stand together, and all other pairs are forbidden."""

    def __init__(self, rows: Indices, columns: Indices, values: Floats, shape: tuple[int, int]):
        self.ends = [np.require(x, np.uint32, ["C", "A", "W"]) for x in (rows, columns)]
        self.values, self.shape = plain(values), shape

    @cached_property
    def _counts(self) -> list[Indices]:
        """The number of pairs of each row, and of each column."""
        return [np.bincount(x, minlength=k) for x, k in zip(self.ends, self.shape, strict=True)]

    @property
    def lanes(self) -> int:
        """Room for all pairs of most rows, as long as the memory follows the number of pairs."""
        wanted = min(int(self._counts[0].max()), 2 * len(self.values) // self.shape[0]) + 1
        return min(lanes_for(*self.shape), wanted)

    def find(self, duals: Floats, found: Lanes, *, side: int) -> None:
        found.partner[:], found.value[:], found.cost[:] = -1, np.inf, np.inf
        pairs = self.ends[side], self.ends[1 - side], self.values, self._counts[side]
        _find_listed(*pairs, plain(duals), Lanes(*map(np.ravel, found)), found.value.shape[1])

    def at(self, rows: Indices, columns: Indices) -> Floats:
        m = np.int64(self.shape[1])
        return self.values[np.isin(self.ends[0] * m + self.ends[1], rows * m + columns)]

    def changed(self, change: Change) -> "PairList":
        rows, columns = self.ends
        return PairList(rows, columns, change(self.values, rows, columns), self.shape)


@scalar_jit
def _find_listed(
    own: Nodes, other: Nodes, costs: Floats, counts: Indices, duals: Floats, out: Lanes, lanes: int
) -> None:
    """If a point has fewer pairs than lanes, each pair gets a lane, and the last stays empty."""
    found, rank = pointers(out), 0
    for k in range(len(costs)):
        point, partner = own[k], other[k]
        place = point * lanes
        if lanes > 1:
            rank = rank + 1 if k and own[k - 1] == point else 0
            place += rank if counts[point] < lanes else partner % lanes
        value = costs[k] - duals[partner]
        if value < found.value[place]:
            found.partner[place], found.value[place], found.cost[place] = partner, value, costs[k]


@scalar_helper
def typical_excess(state: State) -> float:
    """The median, over a sample of lanes, of how far they lie above the best of their row."""
    sweep, samples, lanes, count = state.sweep, state.samples, state.progress.lanes, 0
    for sample in range(SAMPLES):
        i = sample * state.progress.n // SAMPLES
        excess = sweep.rows.value[i * lanes + sample % lanes] - sweep.row_minimum[i]
        if state.supply[i] and 0 < excess < np.inf:
            place = count
            while place and samples[place - 1] > excess:
                samples[place] = samples[place - 1]
                place -= 1
            samples[place] = excess
            count += 1
    median: float = samples[count // 2] if count else 0.0
    return median


@scalar_helper
def choose_arcs(state: State, limit: float) -> None:
    """Refill the arcs behind the root's from the last sweep, with reduced costs up to ``limit``."""
    progress, sweep, supply = state.progress, state.sweep, state.supply
    n, m, lanes, rows, columns = progress.n, progress.m, progress.lanes, sweep.rows, sweep.columns
    tails, heads, costs = state.arcs
    count = n + m

    # Good arcs of earlier sweeps stay while there is room, or they would be found again and again.
    # The lanes may hold them anyway, as they do all pairs of a sparse row whose last lane is empty.
    room = arc_capacity(n + m + 1, n * lanes) - n * lanes - m
    for arc in range(n + m, progress.arc_count):
        i, j, cost = tails[arc], heads[arc] - n, costs[arc]
        if (
            count < room
            and cost - sweep.g[j] - sweep.f[i] <= limit
            and rows.partner[i * lanes + lanes - 1] >= 0
            and rows.partner[i * lanes + np.uint32(j) % np.uint32(lanes)] != j
        ):
            tails[count], heads[count], costs[count] = i, n + j, cost
            count += 1
    for j in range(m):
        if supply[n + j] and columns.value[j] < np.inf:
            tails[count], heads[count], costs[count] = columns.partner[j], n + j, columns.cost[j]
            count += 1
    # Lane by lane, so that each block of arcs that a pivot prices holds many rows.
    for lane in range(lanes):
        for i in range(n):
            place = i * lanes + lane
            tails[count], heads[count], costs[count] = i, n + rows.partner[place], rows.cost[place]
            count += (supply[i] > 0) & (rows.value[place] - sweep.f[i] <= limit)
    progress.arc_count = count
