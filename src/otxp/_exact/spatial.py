"""One large exact problem between points in a few dimensions, without reading all n x m pairs.

It starts from the solution for the centroids of small cells, which starts from that for larger
cells, and so on. Each is solved by the one simplex, whose sweeps search a tree of boxes.
"""

from typing import TYPE_CHECKING

import numpy as np

from .._backend import replace
from .._core.cost import Cost
from .._core.entries import row_range
from .._core.problem import Problem
from .._costs.metrics import LOW_DIMENSION, Metric, euclidean, sqeuclidean
from .._costs.streamed import Streamed
from .bordered import Bordered
from .copies import Copies, shared_out
from .halving import halves, spatial_order
from .start import guess_duals
from .vertex import Floats, Vertex, is_thin

if TYPE_CHECKING:
    from .simplex.searched import Searched

# With fewer pairs the search saves a tenth of a second at most, and would have to be compiled.
FEWEST_PAIRS = 2000 * 2000
# A level with up to this many points a side is quick without a guess.
COARSEST = 256
# A cell has about 2**this points. Cells of two guess better, but solving for them costs as much.
CELL_LEVELS = 2


def is_searched(n: int, m: int, dimension: int, metric: Metric | None) -> bool:
    """Whether a streamed cost of this kind takes this route."""
    known = metric in (sqeuclidean, euclidean) and 1 < dimension <= LOW_DIMENSION
    return known and n * m >= FEWEST_PAIRS and not is_thin(n, m)


def is_spatial(cost: Cost) -> bool:
    cloud = cost.inner if isinstance(cost, Bordered) else cost
    return isinstance(cloud, Streamed) and is_searched(*cost.shape, cloud.x.shape[-1], cloud.metric)


def solve_spatial(cost: Cost, a: Floats, b: Floats, rounding: float) -> Vertex:
    x, y = _points(cost)
    rows, columns = Copies.of(x, a), Copies.of(y, b)
    merged = _between(cost, rows.points, columns.points)
    vertex = _solve(merged, rows.totals(), columns.totals(), rounding)
    return shared_out(vertex, rows, columns, rounding)


def _solve(cost: Cost, a: Floats, b: Floats, rounding: float) -> Vertex:
    """For points in `spatial_order`."""
    from .simplex import solve_simplex

    n, m = cost.shape
    if n < m:  # A sweep finds several partners for a row, and only one for a column.
        columns, rows, masses, g, f = _solve(cost.transposed, b, a, rounding)
        return Vertex(rows, columns, masses, f, g)
    if n <= COARSEST or is_thin(n, m):
        guess = guess_duals(Problem.between(cost, a, b))
        return solve_simplex(
            lambda lo, hi: np.asarray(row_range(cost, lo, hi)), a, b, guess, rounding
        )
    return solve_simplex(_searched(cost), a, b, _guess(cost, a, b, rounding), rounding)


def _guess(cost: Cost, a: Floats, b: Floats, rounding: float) -> Floats | None:
    """The c-transform of the coarse problem's f."""
    x, y = _points(cost)
    if not (a[: len(x)].any() and b[: len(y)].any()):  # Only the border has weight.
        return None
    level = round(np.log2(len(x))) - CELL_LEVELS
    (cells_x, coarse_a), (cells_y, coarse_b) = _coarse(x, a, level), _coarse(y, b, level)
    f = _solve(_between(cost, cells_x, cells_y), coarse_a, coarse_b, rounding).f
    return _searched(_between(cost, cells_x, y)).column_minima(np.where(coarse_a > 0, f, -np.inf))


def _coarse(points: Floats, weights: Floats, level: int) -> tuple[Floats, Floats]:
    """The centroids and the weights of up to 2**level cells. A border stays as it is."""
    count = len(points)
    if count <= 2**level:
        return points, weights
    starts, cell = halves(count, level)
    totals = np.add.reduceat(weights[:count], starts)
    centroids = np.add.reduceat(points * (weights[:count] / totals[cell])[:, None], starts)
    kept = np.flatnonzero(totals)
    kept = kept[spatial_order(centroids[kept])] if len(kept) < len(totals) else kept
    return centroids[kept].astype(points.dtype), np.append(totals[kept], weights[count:])


def _cloud(cost: Cost) -> Streamed:
    cloud = cost.inner if isinstance(cost, Bordered) else cost
    assert isinstance(cloud, Streamed)
    return cloud


def _points(cost: Cost) -> tuple[Floats, Floats]:
    return np.asarray(_cloud(cost).x), np.asarray(_cloud(cost).y)


def _between(cost: Cost, x: Floats, y: Floats) -> Cost:
    """The same kind of cost between other points."""
    cloud = replace(_cloud(cost), x=x, y=y)
    return replace(cost, inner=cloud) if isinstance(cost, Bordered) else cloud


def _searched(cost: Cost) -> "Searched":
    from .simplex.searched import Searched

    return Searched(cost, *_points(cost), _cloud(cost).metric is sqeuclidean)
