"""What is done if rounding a cloud's costs to float32 would spoil an exact plan.

A plan is optimal if no exchange of partners makes it cheaper. An exchange gains C_ij + C_kl - C_il
- C_kj, which does not grow with the distance between two clouds, although the rounding of each cost
does. So the points go to the host along with their costs. If the gains are small beside the costs,
the solver gets costs in float64, which the host has whatever the library and the device. All else
stays in float32, since the results need the costs only to their own rounding.
"""

import numpy as np

from .._backend import Array, Host, recast, replace
from .._core.cost import Cost
from .._core.entries import whole_rows
from .._costs.cloud import between
from .._costs.computed import Computed
from .._costs.dense import Dense
from .._costs.metrics import SQUARED

# The gains are judged among this many neighbouring rows, and as many columns.
NEIGHBOURS = 4
# A gain is small below this share of its own costs, as between clouds that are some 20 spreads
# apart. Those between overlapping clouds are larger, even in many thousands of dimensions.
SHARE_OF_OWN = 2.0**-8
# It is also small below this share of the largest cost, where float32 would leave it fewer than
# three digits. That finds clouds of which only a part has to move far.
SHARE_OF_LARGEST = 2.0**-14


class WithPoints(Computed):
    """A cost in float32, and the checked points from which one of our metrics has computed it."""

    static = ("metric",)
    x: Array
    y: Array
    inner: Cost
    metric: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def transposed(self) -> "WithPoints":
        return replace(self, x=self.y, y=self.x, inner=self.inner.transposed)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        return self.inner.submatrix(rows, columns)


def without_points(cost: Cost) -> Cost:
    return cost.inner if isinstance(cost, WithPoints) else cost


def precise_enough(cost: WithPoints, a: Host, b: Host) -> Cost:
    """The inner cost, or the same in float64 if any problem of the batch needs that."""
    # On a line, many plans tie under the distance, and rounding should not choose among them.
    if cost.x.shape[-1] > 1 and not _has_small_gains(cost, a, b):
        return cost.inner
    x, y = recast((cost.x, cost.y), cost.x.dtype, np.float64)
    # The weights only place the centre of the points. A problem of `assign` may have none.
    b = np.where(b.any(axis=-1, keepdims=True), b, 1.0).astype(np.float64)
    return between(x, y, b, metric=cost.metric, stream=not isinstance(cost.inner, Dense))


def _has_small_gains(cost: WithPoints, a: Host, b: Host) -> bool:
    """Whether most gains between some neighbours are small. Too few points count as true.

    The neighbours are the columns that are nearest to one row, and the rows that are nearest to one
    of those. By the triangle inequality, that row and that column show the size of all costs.
    """
    j, of_row = _nearest(cost.inner, a.argmax(axis=-1, keepdims=True), b)
    i, of_column = _nearest(cost.inner.transposed, j[..., :1], a)
    block, largest = np.asarray(cost.submatrix(i, j), np.float64), np.maximum(of_row, of_column)
    if cost.metric not in SQUARED:  # A distance hides how small its gains are between far points.
        block, largest = block**2, largest**2
    steps = block[..., 1:] - block[..., :-1]
    gains = np.abs(steps[..., 1:, :] - steps[..., :-1, :])
    least = np.maximum(
        SHARE_OF_OWN * block[..., 1:, 1:], SHARE_OF_LARGEST * largest[..., None, None]
    )
    large = (gains > least).sum(axis=(-2, -1))
    return bool((2 * large <= gains.shape[-2] * gains.shape[-1]).any())


def _nearest(cost: Cost, row: Host, b: Host) -> tuple[Host, Host]:
    """A row's cheapest columns with weight; and its largest cost, or inf if they are too few."""
    line, present = np.asarray(whole_rows(cost, row))[..., 0, :], b > 0
    count = min(NEIGHBOURS, b.shape[-1])
    columns = np.where(present, line, np.inf).argpartition(count - 1)[..., :count]
    largest = line.max(axis=-1, where=present, initial=0)
    return columns, np.where(present.sum(axis=-1) < count, np.inf, largest)
