"""The cost as the simplex reads it: in blocks of rows, in the one layout that it compiles for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from ..._compiled.numba_ import helper
from ..vertex import Floats, Indices
from .state import State, lanes_for

RowReader: TypeAlias = Callable[[int, int], Floats]
# From costs, and their rows and columns as arrays that broadcast, to other costs.
Change: TypeAlias = Callable[[Floats, Indices, Indices], Floats]
# Duals (f, g) that are taken off a cost, from the largest to the finest.
Levels: TypeAlias = tuple[tuple[Floats, Floats], ...]
Real = TypeVar("Real", float, Floats)

# Pairs read at once: a metric's temporaries stay in cache, and the allocator reuses their pages.
_BLOCK_PAIRS = 2**17
# With fewer rows, a streamed cost spends its time on reading the other side's points.
_FEWEST_ROWS = 8


class Costs(ABC):
    """All that a solve asks of its cost."""

    shape: tuple[int, int]
    frugal = False  # Whether it asks for far fewer lanes than a matrix of its shape.

    @property
    def lanes(self) -> int:
        """How many pairs of each row a sweep keeps."""
        return lanes_for(*self.shape)

    @abstractmethod
    def feed(self, state: State) -> tuple[Floats, int]:
        """Serve the sweep: return a block with the row that it needs, and the block's first row."""

    @abstractmethod
    def changed(self, change: Change) -> "Costs": ...

    def less(self, levels: Levels) -> "Costs":
        return self.changed(partial(reduced, levels))

    @abstractmethod
    def row_minima(self, g: Floats) -> Floats:
        """The least C - g of each row."""

    @abstractmethod
    def column_minima(self, f: Floats) -> Floats:
        """The least C - f of each column. NaN counts for none."""

    @abstractmethod
    def at(self, rows: Indices, columns: Indices) -> Floats:
        """The costs of some allowed pairs, in any order."""


class Rows(Costs):
    def __init__(self, read: RowReader, shape: tuple[int, int]) -> None:
        self.read, self.shape = read, shape
        self.step = max(_FEWEST_ROWS, _BLOCK_PAIRS // shape[1])
        self.block, self.first = np.empty((0, 0)), 0

    def feed(self, state: State) -> tuple[Floats, int]:
        row = state.progress["row"].item()
        if not self.first <= row < self.first + len(self.block):
            self.block, self.first = self._block_from(row), row
        return self.block, self.first

    def changed(self, change: Change) -> "Rows":
        def read(lo: int, hi: int) -> Floats:
            rows, columns = np.arange(lo, hi)[:, None], np.arange(self.shape[1])
            return change(plain(self.read(lo, hi)), rows, columns)

        return Rows(read, self.shape)

    def row_minima(self, g: Floats) -> Floats:
        return np.concatenate([np.fmin.reduce(cost - g, axis=1) for _, cost in self._blocks()])

    def column_minima(self, f: Floats) -> Floats:
        least = np.full(self.shape[1], np.inf)
        for rows, cost in self._blocks():
            least = np.fmin(least, np.fmin.reduce(cost - f[rows, None], axis=0))
        return least

    def at(self, rows: Indices, columns: Indices) -> Floats:
        order, found = np.argsort(rows), []
        rows, columns = rows[order], columns[order]
        for held, block in self._blocks():
            here = slice(*np.searchsorted(rows, [held.start, held.stop]))
            found.append(block[rows[here] - held.start, columns[here]])
        return np.concatenate(found)

    def _block_from(self, row: int) -> Floats:
        return plain(self.read(row, min(row + self.step, self.shape[0])))

    def _blocks(self) -> Iterator[tuple[slice, Floats]]:
        """Each block of the cost, after the rows that it holds."""
        for lo in range(0, self.shape[0], self.step):
            block = self._block_from(lo)
            yield slice(lo, lo + len(block)), block


def reduced(levels: Levels, cost: Floats, rows: Indices, columns: Indices) -> Floats:
    """Return costs minus f + g for every level, and keep the low bits."""
    forbidden = np.isinf(cost)
    total, lost = np.where(forbidden, 0.0, cost), np.zeros(cost.shape)
    for f, g in levels:
        total, error = two_sum(total, -(f[rows] + g[columns]))
        lost += error
    return np.where(forbidden, np.inf, total + lost)


@helper
def two_sum(first: Real, second: Real) -> tuple[Real, Real]:
    """The rounded sum, and exactly what it has lost (Knuth)."""
    rounded = first + second
    absorbed = rounded - first
    return rounded, (first - (rounded - absorbed)) + (second - absorbed)


def plain(array: Floats) -> Floats:
    """Return a contiguous, aligned and read-only float64 array."""
    array = np.ascontiguousarray(array, np.float64)
    view = array.view() if array.flags.aligned else array.copy()
    view.setflags(write=False)
    return view


# What a cost feeds the loop if it has filled the whole sweep itself.
NO_ROWS = plain(np.empty((0, 0)))
