"""A cheaper problem, from whose solution a large one starts.

A grid offers a coarser grid. A cloud in few dimensions merges the points of each small cube, a
cell, into their centroid. Any other large cloud offers a subsample of its points. A cloud that is
too narrow for that, and has no compiled pass, offers the same pairs in a `Factored` form.
"""

import math
from collections.abc import Callable
from typing import ClassVar, TypeAlias, TypeGuard

import numpy as np

from .._backend import Array, Host, Record, library, replace, vecmat
from .._core.arithmetic import safe_divide
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, absorption_threshold
from .._core.statistics import may_forbid
from .cloud import Deferred, cheapest, has_few_dimensions
from .computed import Both, Computed, Tiles, Trees, Visit, count_pairs, swept
from .dense import Dense, Matrix
from .grid import Pooling, Separable, supported_on
from .lattice_layout import in_common_frame
from .metrics import factors, product_width, sqeuclidean, squared_distance
from .sample import by_priority, fixed_uniforms, offers_sample
from .streamed import Quadratic, Streamed

# A coarse grid resembles the fine one only to about this error, so it is solved no further.
GRID_TOL = 1e-3
# A subsample has one in this many points. Extending its potential then takes a fifth of a pass.
THINNING = 8
# A subsample is solved to this error, at which its outliers are in their places.
SUBSAMPLE_TOL = 1e-3
# A point's chance to be in a subsample grows with the fourth power of its squared distance from the
# mean, up to this many times the average. With a lower power, heavy tails take more passes.
OUTLYING = 30.0
# The factored cost is solved to this share of tol, so that one pass on the true cost usually
# confirms the result.
FACTORED_SHARE_OF_TOL = 0.8
# A cost with fewer entries stays in the cache, and gains nothing from the factored form.
FEWEST_TO_FACTOR = 2**21
# Points are merged if each side has at least this many.
FEWEST_POINTS = 4000
# Cells are merged again while they have more pairs. Below that, Python takes most of the time.
FEWEST_PAIRS = 2**20
# Up to this many pairs, over the whole batch, the cost between cells may be stored, in 64 MB.
STORED_PAIRS = 2**22
# Cells are solved to half of tol, because the error that they leave is smooth, which is the kind
# that a finer problem is slowest to remove. But merging itself leaves about this much.
CELLS_TOL = 3e-5
# The side of the finest cells is SIDE x sqrt(tol x eps). Merging changes a soft minimum by the
# square of the side, so the error that it leaves is then about tol.
SIDE = 8.0
# Cells grow by at least this factor at a time, until they are `REDUCTION` times fewer than the
# points. With less reduction, solving the cells would take almost as long as solving the points.
GROWTH, REDUCTION = 2**0.5, 3
# A side with no more points than this is not merged.
FEW_POINTS = 600
# The widest cell, in units of sqrt(eps). Wider ones would no longer be blurred by the kernel, so
# they are solved at an eps that is large enough.
WIDEST = 1.4


# The solver's soft c-transform of a coarse solution. Given a cost from the coarse rows to any
# columns, and the weights of those columns, it returns their best potential.
Transform: TypeAlias = Callable[[Cost, Array], Array]


class Coarse(Record):
    """A problem that resembles a finer one. This class itself serves one with the same points."""

    static: ClassVar[tuple[str, ...]] = ("tol",)
    cost: Cost
    a: Array
    b: Array
    eps: Array
    # The error to which it is worth solving.
    tol: float

    def extend(self, g: Array, transform: Transform) -> Array:
        """The potential on the fine problem's columns, from the coarse one."""
        return g

    def coarser(self) -> "Coarse | None":
        """The problem from which this one starts in turn, if any."""
        return coarsen(self.cost, self.a, self.b, self.eps, self.tol)


def coarsen(cost: Cost, a: Array, b: Array, eps: Array, tol: float) -> Coarse | None:
    """A problem that is worth solving before this one is solved to ``tol``, if there is one."""
    lib = library(eps)
    if isinstance(cost, Separable) and (pooling := cost.coarser):
        a, b, eps = pooling.down(a), pooling.down(b), lib.at_least(eps, pooling.least_eps)
        return CoarseGrid(supported_on(pooling.cost, a, b), a, b, eps, GRID_TOL, pooling)
    if has_cells(cost):
        return _merged_cells(cost, a, b, eps, tol)
    if offers_sample(cost):  # Forbidden pairs could leave a subsample without a plan.
        return None if may_forbid(cost) else _subsample(cost, a, b, eps)
    # XLA fuses the operations on a tile, so under JAX the factored form would save nothing.
    if not isinstance(cost, Quadratic) or lib.traces or not cost.has_blocks:
        return None
    if count_pairs(cost) < FEWEST_TO_FACTOR or not lib.known(cost.is_worth_factoring(eps)):
        return None
    return Coarse(Factored(*cost.points, cost.centre), a, b, eps, FACTORED_SHARE_OF_TOL * tol)


def has_cells(cost: Cost) -> TypeGuard[Quadratic]:
    """Whether a solve starts from merged cells. Their number depends on values, so not in JAX."""
    if not has_few_dimensions(cost):
        return False
    return min(cost.shape) >= FEWEST_POINTS and not library(cost.x).traces


class CoarseGrid(Coarse):
    """A grid with fewer cells, whose potential is interpolated."""

    pooling: Pooling

    def extend(self, g: Array, transform: Transform) -> Array:
        """A solve leaves g arbitrary at empty cells, but the transform of f is right everywhere."""
        return self.pooling.up(transform(self.cost, self.b))


class Subsample(Coarse):
    """Some points of two clouds. The fine potential is the transform of their f."""

    across: Streamed  # From these rows to all the fine columns.
    fine_b: Array

    def extend(self, g: Array, transform: Transform) -> Array:
        return transform(self.across, self.fine_b)


def _subsample(cost: Streamed, a: Array, b: Array, eps: Array) -> Subsample:
    d = cost.centre.shape[-1]
    (rows, few_a), (columns, few_b) = _thinned(cost.x[..., :d], a), _thinned(cost.y[..., :d], b)
    x, y = cost.points_at(rows, columns)
    small = replace(cost, x=x, y=y)
    form = Dense(small.as_matrix()) if count_pairs(small) <= STORED_PAIRS else small
    return Subsample(form, few_a, few_b, eps, SUBSAMPLE_TOL, replace(cost, x=x), b)


def _thinned(points: Array, weights: Array) -> tuple[Array, Array]:
    """The indices of a random share of the points, and weights of the same mass for them.

    Heavy points and outliers are all kept, with their own weights. Their potentials are far from
    the others, and would take many passes to find.
    """
    lib, n = library(weights), weights.shape[-1]
    mass = lib.total(weights)
    shares = weights / mass
    squares = squared_distance(points, vecmat(shares, points)[..., None, :])
    spread = safe_divide(squares, lib.dot(shares, squares))
    # Squares that have overflowed give NaN, which counts as outlying.
    importance = 1 + lib.xp.where(spread < OUTLYING, spread, OUTLYING) ** 4
    kept, raised = by_priority(shares * importance, fixed_uniforms(n, weights), n // THINNING)
    few = raised / lib.take(importance, kept)
    return kept, few * (mass / lib.total(few))


class Cells(Coarse):
    """The centroids of two clouds' cells. The fine potential is the transform of their f."""

    static = ("tol", "fine_tol")
    points: Quadratic  # The cost between the centroids, whatever form ``cost`` has.
    fine: Quadratic
    fine_b: Array
    fine_tol: float

    def extend(self, g: Array, transform: Transform) -> Array:
        across = replace(self.points, y=self.fine.y)
        return transform(cheapest(across, self.a, self.fine_b, self.eps, self.tol), self.fine_b)

    def coarser(self) -> "Cells | None":
        if self.points.pairs <= FEWEST_PAIRS:
            return None
        return _merged_cells(self.points, self.a, self.b, self.eps, self.fine_tol)


def _merged_cells(cost: Quadratic, a: Array, b: Array, eps: Array, tol: float) -> Cells:
    """The cells of each problem, found on the host. Points without weight pad them to one size."""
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
    points, aim = Quadratic(x, y, cost.centre, cost.metric, cost.flipped), max(tol / 2, CELLS_TOL)
    form = Deferred(*points.parts) if count_pairs(points) <= STORED_PAIRS else points
    return Cells(
        cheapest(form, few_a, few_b, eps, aim), few_a, few_b, eps, aim, points, cost, b, tol
    )


def _merged(tol: float, x: Host, y: Host, a: Host, b: Host, eps: Host) -> tuple[Host, ...]:
    """For one problem: the centroids of both clouds, their weights, and the eps that suits them.

    The cells are cubes in the frame of `in_common_frame`, in which both clouds have the same shape.
    """
    unit = math.sqrt(eps[0])
    if not (0 < unit < math.inf and a.sum() > 0):  # An invalid problem stays invalid.
        return x[:1], y[:1], a[:1], b[:1], eps
    (x, a), (y, b) = ((p[w > 0], w[w > 0].astype(np.float64)) for p, w in ((x, a), (y, b)))
    clouds, side = in_common_frame(x, y, a, b, unit**2), min(SIDE * math.sqrt(tol), WIDEST)
    while True:
        cells = [_cells(cloud.points / (side * unit)) for cloud in clouds]
        excess = max((k.max() + 1) / max(FEW_POINTS, len(k) / REDUCTION) for k in cells)
        if excess <= 1:
            break
        side *= max(GROWTH, excess ** (1 / x.shape[1]))
    (x, a), (y, b) = _centroids(x, a, cells[0]), _centroids(y, b, cells[1])
    return x, y, a, b, eps * max(1.0, side / WIDEST) ** 2


def _cells(points: Host) -> Host:
    """For points (d, n), the number of each one's unit cube, counting only the occupied cubes."""
    # With 21 bits for each axis, the key of a cube in three dimensions fits into an int64.
    corners = np.floor(points.clip(-(2**20) + 1, 2**20 - 1)).astype(np.int64)
    keys = np.zeros(points.shape[1], np.int64)
    for axis in corners - corners.min(axis=1, keepdims=True):
        keys = keys * (axis.max() + 1) + axis
    # Counting is faster than sorting, unless nearly all the cubes in the clouds' box are empty.
    if keys.max() > 16 * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def _centroids(points: Host, weights: Host, cells: Host) -> tuple[Host, Host]:
    if len(points) <= FEW_POINTS:
        return points, weights
    masses = np.bincount(cells, weights)
    return np.stack([np.bincount(cells, weights * p) / masses for p in points.T], -1), masses


class Factored(Computed):
    """The squared Euclidean cost, whose kernel's exponent is a single matrix product.

    The squared lengths and the potentials become two more coordinates of the points. A tile of the
    kernel is then that product, a clip and an exp. But the exponent has the rounding of |x|^2 /
    eps, however near y is, so this serves only as a start and no plan is made of it.
    """

    x: Array
    y: Array
    centre: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[-2], self.y.shape[-2]

    @property
    def transposed(self) -> "Factored":
        return replace(self, x=self.y, y=self.x)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        take = library(rows).xp.take_along_axis
        x, y = take(self.x, rows[..., None], axis=-2), take(self.y, columns[..., None], axis=-2)
        return sqeuclidean(x, y, self.centre)

    def minima(self, g: Array) -> Array:
        def visit(excess: Array) -> tuple[Array, None]:
            return library(excess).largest(excess), None

        zero = library(g).xp.zeros_like(self.x[..., 0])
        return -_by_tiles(visit, self._factors(zero, g, zero[..., :1] + 1), (), ())[0][..., 0]

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return _FactoredTiles(self, F, G, eps, self._factors(F, G, eps))

    def _factors(self, F: Array, G: Array, eps: Array) -> tuple[Array, Array]:
        """Two matrices whose product is (F + G - C) / eps."""
        lib, (left, right) = library(G), factors(self.x, self.y, self.centre)
        xp, scale = lib.xp, -1 / eps[..., None]
        rows = xp.concat([left[..., :-2], left[..., -2:-1] - F[..., None], left[..., -1:]], axis=-1)
        columns = xp.concat([right[..., :-1], right[..., -1:] - G[..., None]], axis=-1) * scale
        # A library may pad a product with zeros, which an infinite potential would turn into NaN.
        return rows, lib.at_least(columns, -xp.finfo(G.dtype).max / 4)


class _FactoredTiles(Tiles):
    factors: tuple[Array, Array]

    def _scan(self, fn: Visit, rows: Arrays, shared: Trees) -> Both:
        def visit(exponent: Array, *rest: object) -> tuple[Array | None, Array | None]:
            bound = 4 * absorption_threshold(exponent)
            return fn(Matrix(library(exponent).bounded_exp(exponent, bound)), *rest)

        return _by_tiles(visit, self.factors, rows, shared)

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        s, t = self._scan(swept, (proxdiv.weights[..., None],), (v, proxdiv.power))
        return s[..., 0], t


def _by_tiles(fn: Visit, factors: tuple[Array, Array], rows: Arrays, shared: Trees) -> Both:
    """`Computed.scan` over tiles of the product of the factors."""
    (left, right), lib = factors, library(factors[0])

    def visit(some: tuple[Array, Arrays], given: tuple[Array, Trees]) -> Both:
        return fn(lib.matmul(some[0], given[0].mT), *some[1], *given[1])  # type: ignore[return-value]

    width = product_width(right, right.shape[-1])
    return lib.stream_rows(visit, (left, rows), (right, shared), width)
