"""A cost with one more row and column, which take the mass that a partial plan leaves behind."""

import math

import numpy as np

from .._backend import Array, Host, library, replace
from .._core.cost import Cost
from .._core.entries import pair_costs, row_range
from .._costs.computed import Computed
from .._costs.dense import Dense
from .._costs.sparse import Ends, Listed, take

# A stored cost is copied up to this many pairs in each problem, and so many in all. Small problems
# then share one compiled call.
SMALL, MOST_COPIED = 2**17, 2**24


class Bordered(Computed):
    """Pairs with the last row or column are free, apart from the one that they have in common."""

    inner: Cost
    corner: Array  # (..., 1)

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
    n, m = cost.shape

    def extended(*parts: Array | Host) -> Host:
        whole = [np.broadcast_to(np.asarray(x), (*cost.batch, x.shape[-1])) for x in parts]
        return np.concatenate(whole, axis=-1)

    rows = extended(cost.rows.index, np.arange(n), np.full(m + 1, n))
    columns = extended(cost.columns.index, np.full(n, m), np.arange(m + 1))
    values, order = extended(cost.values, np.zeros(n + m), corner), np.argsort(rows, stable=True)
    ends = Ends(take(rows, order), n + 1), Ends(take(columns, order), m + 1)
    return Listed(take(values, order), *ends)


def bordered(cost: Cost, corner: Array) -> Cost:
    """For NumPy arrays."""
    if isinstance(cost, Listed):
        return _with_border_pairs(cost, corner)
    if isinstance(cost, Dense) and cost.clean is not None:
        cost = Dense(cost.matrix)  # Faults are mended once, not at every read.
    whole = Bordered(cost, corner)
    n, m = whole.shape
    copied = n * m <= SMALL and math.prod(corner.shape) * n * m <= MOST_COPIED
    return Dense(row_range(whole, 0, n)) if copied and isinstance(cost, Dense) else whole
