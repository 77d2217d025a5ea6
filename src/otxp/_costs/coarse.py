"""A cheaper problem from whose solution a large one starts.

A grid offers a coarser grid. A cloud in few dimensions offers its cells: the points of each give
way to their centroid, so the soft minimum changes only by the square of its side. Cells are cubes
in the clouds' common `frame`, and are found on the host. Any other cloud offers leaner tiles.
"""

import math
from collections.abc import Callable
from typing import ClassVar, TypeAlias, cast

import numpy as np

from .._backend import Array, Host, Record, library, replace
from .._core.cost import Cost
from .cloud import Deferred, cheapest, has_few_dimensions
from .computed import count_pairs
from .grid import Pooling, Separable, supported_on
from .lattice_sums import framed
from .streamed import Factored, Quadratic

# A coarse grid resembles the fine one to about this error.
GRID_TOL = 1e-3
# Iterations on leaner tiles aim for this share of tol, so that one true pass usually confirms them.
# A matrix of fewer entries than the second number stays in the cache, and gains nothing by them.
FOLDED_AIM, FEWEST_TO_FOLD = 0.8, 2**21
# A cloud has cells if each side has this many points. Cells are merged again while they have more
# pairs than the second number, below which a pass takes no longer than its calls.
FEWEST_POINTS, FEWEST_PAIRS = 4000, 2**20
# Up to this many pairs, batch included, the cost between cells may be formed: in 64 MB.
FORMED_PAIRS = 2**22
# Cells are solved to half of tol, since what they leave is smooth, which finer problems are slowest
# to mend. But they cannot pass on less than this error.
CLOSEST = 3e-5
# The side of the finest cells, in units of sqrt(eps), is this times the root of tol: the error that
# merging leaves is then about tol.
SIDE = 8.0
# Cells grow by this factor until they are this many times fewer than the points.
GROWTH, FEWER = 2**0.5, 3
# A side of no more points is left as it is.
FEW = 600
# Cells that are wider than this many sqrt(eps) are solved at a larger eps.
WIDEST = 1.4


# From a cost between a coarse problem's rows and any columns with these weights, to the potential
# of those columns that answers the coarse solution best.
Response: TypeAlias = Callable[[Cost, Array], Array]


class Coarse(Record):
    static: ClassVar[tuple[str, ...]] = ("tol",)
    cost: Cost
    a: Array
    b: Array
    eps: Array
    tol: float  # It resembles the fine problem no better than this.

    def extend(self, g: Array, response: Response) -> Array:
        """The potential on the fine problem's columns, from the coarse one."""
        return g

    def coarser(self) -> "Coarse | None":
        return coarsen(self.cost, self.a, self.b, self.eps, self.tol)


def coarsen(cost: Cost, a: Array, b: Array, eps: Array, tol: float) -> Coarse | None:
    """A problem that is worth solving first, if there is one, for a solve to ``tol``."""
    lib = library(eps)
    if isinstance(cost, Separable) and (pooling := cost.coarser):
        a, b, eps = pooling.down(a), pooling.down(b), lib.at_least(eps, pooling.least_eps)
        return CoarseGrid(supported_on(pooling.cost, a, b), a, b, eps, GRID_TOL, pooling)
    if has_cells(cost):
        return _merged_cells(cast(Quadratic, cost), a, b, eps, tol)
    # A compiler fuses the operations on a tile, so there they cost nothing.
    if not isinstance(cost, Quadratic) or lib.traces or not cost.has_blocks:
        return None
    if count_pairs(cost) < FEWEST_TO_FOLD or not lib.known(cost.is_worth_factoring(eps)):
        return None
    return Coarse(Factored(*cost.points, cost.centre), a, b, eps, FOLDED_AIM * tol)


def has_cells(cost: Cost) -> bool:
    """Their number depends on the values, which no compiler could follow."""
    many = has_few_dimensions(cost) and min(cost.shape) >= FEWEST_POINTS
    return many and not library(cast(Quadratic, cost).x).traces


class CoarseGrid(Coarse):
    pooling: Pooling

    def extend(self, g: Array, response: Response) -> Array:
        """A solve leaves g alone at empty cells, but the response to f is right everywhere."""
        return self.pooling.up(response(self.cost, self.b))


class Cells(Coarse):
    static = ("tol", "fine_tol")
    points: Quadratic  # The cost between the centroids, whatever form ``cost`` has.
    fine: Quadratic
    fine_b: Array
    fine_tol: float

    def extend(self, g: Array, response: Response) -> Array:
        across = replace(self.points, y=self.fine.y)
        return response(cheapest(across, self.a, self.fine_b, self.eps, self.tol), self.fine_b)

    def coarser(self) -> "Cells | None":
        if self.points.pairs <= FEWEST_PAIRS:
            return None
        return _merged_cells(self.points, self.a, self.b, self.eps, self.fine_tol)


def _merged_cells(cost: Quadratic, a: Array, b: Array, eps: Array, tol: float) -> Cells:
    """The problems of a batch are padded to one size."""
    lib, batch = library(a), cost.batch
    arrays = [lib.to_numpy(x) for x in (cost.x, cost.y, a, b, eps)]
    parts = [_merged(tol, *(x[index] for x in arrays)) for index in np.ndindex(*batch)]

    def stacked(arrays: tuple[Host, ...]) -> Array:
        padded = np.zeros((len(arrays), *max(x.shape for x in arrays)))
        for row, x in zip(padded, arrays, strict=True):
            row[:] = x[0] if x.ndim == 2 else 0.0
            row[: len(x)] = x
        return lib.from_numpy(padded.reshape(*batch, *padded.shape[1:]), a, a.dtype)

    x, y, few_a, few_b, eps = map(stacked, zip(*parts, strict=True))
    points, aim = Quadratic(x, y, cost.centre, cost.metric, cost.flipped), max(tol / 2, CLOSEST)
    form = Deferred(*points.parts) if count_pairs(points) <= FORMED_PAIRS else points
    return Cells(
        cheapest(form, few_a, few_b, eps, aim), few_a, few_b, eps, aim, points, cost, b, tol
    )


def _merged(tol: float, x: Host, y: Host, a: Host, b: Host, eps: Host) -> tuple[Host, ...]:
    """The merged points, their weights, and their eps."""
    unit = math.sqrt(eps[0])
    if not (0 < unit < math.inf and a.sum() > 0):  # An invalid problem stays invalid.
        return x[:1], y[:1], a[:1], b[:1], eps
    (x, a), (y, b) = ((p[w > 0], w[w > 0].astype(np.float64)) for p, w in ((x, a), (y, b)))
    clouds, side = framed(x, y, a, b, unit**2), min(SIDE * math.sqrt(tol), WIDEST)
    while True:
        cells = [_cells(cloud.points / (side * unit)) for cloud in clouds]
        excess = max((k.max() + 1) / max(FEW, len(k) / FEWER) for k in cells)
        if excess <= 1:
            break
        side *= max(GROWTH, excess ** (1 / x.shape[1]))
    (x, a), (y, b) = _centroids(x, a, cells[0]), _centroids(y, b, cells[1])
    return x, y, a, b, eps * max(1.0, side / WIDEST) ** 2


def _cells(points: Host) -> Host:
    """For points (d, n), the number of each one's unit cube among those that hold any."""
    corners = np.floor(points.clip(-(2**20) + 1, 2**20 - 1)).astype(np.int64)
    keys = np.zeros(points.shape[1], np.int64)
    for axis in corners - corners.min(axis=1, keepdims=True):
        keys = keys * (axis.max() + 1) + axis
    if keys.max() > 16 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def _centroids(points: Host, weights: Host, cells: Host) -> tuple[Host, Host]:
    if len(points) <= FEW:
        return points, weights
    masses = np.bincount(cells, weights)
    return np.stack([np.bincount(cells, weights * p) / masses for p in points.T], -1), masses
