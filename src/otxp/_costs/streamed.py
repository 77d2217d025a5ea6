"""The streamed cost between two point clouds.

`Streamed` takes any metric. `Quadratic` is the squared Euclidean cost, whose statistics have closed
forms and whose passes have compiled versions. `MatrixFree` is the base of the grid and the lattice,
which take their passes without computing the entries of that cost at all.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Self, cast

from .._backend import Array, Record, library, namespace, replace, ulp, vecmat
from .._compiled import has_compiled, run_compiled, whole_problem
from .._core.arithmetic import root_mean_square, safe_divide
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, absorption_threshold, gibbs
from .._core.entries import heaviest_columns, kernel_at, pair_costs, row_range, whole_rows
from .._core.median import even_pairs, median_cost
from .._core.statistics import bilinear, deviation, entry_error, may_forbid, row_bounds
from .computed import Both, Computed, Tiles, Trees, Visit, count_pairs, relative_log_sizes
from .dense import Dense
from .metrics import (
    LOW_DIMENSION,
    METRICS,
    Metric,
    Power,
    euclidean,
    expansion_differentiates,
    from_factors,
    product_error,
    product_width,
    some_rows,
    sqeuclidean,
    squared_differences,
    squared_distance,
    with_factors,
)

# A `Factored` cost may stand in for this one while its rounding is below this share of eps. From
# its solution, a few steps on the true cost then reach any tol.
FACTORED_ROUNDING = 1e-2
# Nanoseconds on one core for a pair: in a portable tile, in a compiled loop, and where that loop
# skips it. They serve only to choose between streaming and a lattice. The last two are doubled,
# because the lattice is then compiled too, and faster than its own estimate says.
PORTABLE, COMPILED, SKIPPED = 2.0, 0.9, 0.06
# Likewise for a pair in a fused pass on a device, in float32 and in float64; and nanoseconds for a
# launch there. These three are estimated from counts of instructions, and not timed.
FUSED_SINGLE, FUSED_DOUBLE, LAUNCH = 0.1, 0.4, 8e3
# For each row, a compiled loop visits the columns in about this many boxes as wide as the kernel.
VISITED_BOXES = 35
# Beyond this many pairs, `row_bounds` and `median_cost` are estimated, to save passes over them.
MANY_PAIRS = 2**26
# The largest tile that any library uses on a CPU. A device with a larger one is that much faster.
CPU_TILES = 2**20


class Ground(Record):
    """The function from two blocks of points to their costs, as a record for tiles."""

    static = ("metric", "flipped")
    centre: Array
    metric: Metric
    flipped: bool

    def __call__(self, x: Array, y: Array) -> Array:
        if self.flipped and self.metric is from_factors:  # Passes read a tile by its rows.
            return from_factors(y, x, self.centre, by_columns=True).mT
        return self.metric(y, x, self.centre).mT if self.flipped else self.metric(x, y, self.centre)


class Streamed(Computed):
    """The cost metric(x_i, y_j) between the points x (..., n, d) and y (..., m, d)."""

    static: ClassVar[tuple[str, ...]] = ("metric", "flipped")
    x: Array
    y: Array
    # The point about which `metrics` expands squared distances.
    centre: Array
    metric: Metric
    flipped: bool  # Whether x is the metric's second argument.

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[-2], self.y.shape[-2]

    @property
    def transposed(self) -> Self:
        return replace(self, x=self.y, y=self.x, flipped=not self.flipped)

    @property
    def _is_a_product(self) -> bool:
        """Whether the costs come from a matrix product, and not from differences."""
        squares = self.metric in (sqeuclidean, euclidean, from_factors)
        return squares and self.x.shape[-1] > LOW_DIMENSION

    @property
    def between(self) -> Ground:
        """The function from two blocks of points to their costs."""
        return Ground(self.centre, self.metric, self.flipped)

    def scan(self, fn: Visit, rows: Trees, shared: Trees) -> Both:
        """As in `Computed`, but it slices the points where that would gather them by index."""

        def visit(some: tuple[Array, Trees], given: tuple[Ground, Array, Trees]) -> Both:
            (x, rows), (between, y, shared) = some, given
            return cast(Both, fn(between(x, y), *rows, *shared))

        lib, width = library(self.x), self.shape[1]
        if self._is_a_product:
            width = product_width(self.y, self.centre.shape[-1])
        return lib.stream_rows(visit, (self.x, rows), (self.between, self.y, shared), width)

    def as_matrix(self) -> Array:
        """The whole matrix."""
        # These metrics need no temporaries of the matrix's size, so they take it in one piece.
        if self._is_a_product or self.metric is sqeuclidean:
            return self.between(self.x, self.y)

        def tile(x: Array, shared: tuple[Ground, Array]) -> tuple[Array, None]:
            return shared[0](x, shared[1]), None

        return library(self.x).map_rows(tile, self.x, (self.between, self.y), self.shape[1])[0]

    def points_at(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        take = namespace(rows).take_along_axis
        return take(self.x, rows[..., None], axis=-2), take(self.y, columns[..., None], axis=-2)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        return self.between(*self.points_at(rows, columns))


@may_forbid.register(Streamed)
def _(cost: Streamed) -> bool:
    """Only a user's own metric can return +inf."""
    return not (cost.metric in (from_factors, *METRICS.values()) or isinstance(cost.metric, Power))


@entry_error.register(Streamed)
def _(cost: Streamed) -> float:
    return product_error(cost.x) if cost._is_a_product else 0.0


@row_range.register(Streamed)
def _(cost: Streamed, lo: int, hi: int) -> Array:
    return replace(cost, x=cost.x[..., lo:hi, :]).as_matrix()


@whole_rows.register(Streamed)
def _(cost: Streamed, rows: Array) -> Array:
    x = namespace(rows).take_along_axis(cost.x, rows[..., None], axis=-2)
    return cost.between(x, cost.y)


@pair_costs.register(Streamed)
def _(cost: Streamed, rows: Array, columns: Array) -> Array:
    if may_forbid(cost):  # A user's metric gives only whole blocks.
        return pair_costs.dispatch(Cost)(cost, rows, columns)
    return _by_pairs(cost, _from_differences, rows, columns)


@median_cost.register(Streamed)
def _(cost: Streamed, a: Array, b: Array) -> Array:
    """With very many pairs it is the median of a sample, since a solve may never visit them all."""
    if cost.pairs <= MANY_PAIRS:
        return median_cost.dispatch(Cost)(cost, a, b)
    sample = pair_costs(cost, *even_pairs(a, b))
    ones = namespace(a).ones_like(sample)
    return median_cost(Dense(sample[..., None, :]), ones[..., :1], ones)


class Quadratic(Streamed):
    """The squared Euclidean cost. Its matrix has rank d + 2, which gives some sums a closed form.

    Above `LOW_DIMENSION`, ``x`` and ``y`` hold the points `with_factors`, and `points` has them
    alone.
    """

    @classmethod
    def of(cls, x: Array, y: Array, centre: Array) -> "Quadratic":
        if x.shape[-1] <= LOW_DIMENSION:
            return cls(x, y, centre, sqeuclidean, False)
        return cls(*with_factors(x, y, centre), centre, from_factors, False)

    @property
    def parts(self) -> tuple[Array, Array, Array, Metric, bool]:
        """The fields from which a subclass, or this class, builds the same cost."""
        return self.x, self.y, self.centre, self.metric, self.flipped

    @property
    def points(self) -> tuple[Array, Array]:
        d = self.centre.shape[-1]
        return self.x[..., :d], self.y[..., :d]

    def interaction(self, a: Array, b: Array) -> Array:
        """The standard deviation of the costs once their rows and columns are centred.

        That is 2 sqrt(<Cov x, Cov y>), for the covariances under the weights a and b of mass 1.
        """
        lib, (_, p, q) = library(a), _centred(*self.points, a, b)
        xp = lib.xp
        # This takes fourth powers of the coordinates, so they are scaled to 1 first.
        p, q = p * xp.sqrt(a)[..., None], q * xp.sqrt(b)[..., None]
        sizes = [xp.max(xp.abs(x), axis=(-2, -1), keepdims=True) for x in (p, q)]
        p, q = safe_divide(p, sizes[0]), safe_divide(q, sizes[1])
        both = xp.sum(lib.matmul(p.mT, p) * lib.matmul(q.mT, q), axis=(-2, -1), keepdims=True)
        return (2 * sizes[0] * sizes[1] * xp.sqrt(lib.at_least(both, 0.0)))[..., 0]

    def linearised(
        self, F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Callable[["Quadratic"], Array]:
        lib = library(F)
        sample = lib.constant(replace(self, x=some_rows(self.x))).as_matrix()
        fine = expansion_differentiates(sample, *self.points, self.centre)
        gradients = lib.either(
            fine, _gradients_by_products, gradients_by_differences, self, F, G, eps, u, v
        )

        def transport_cost(near: Quadratic) -> Array:
            pairs = zip(near.points, gradients, strict=True)
            for_x, for_y = (lib.xp.sum(x * y, axis=(-2, -1))[..., None] for x, y in pairs)
            return for_x + for_y

        return transport_cost

    def is_worth_factoring(self, eps: Array) -> Array:
        """Whether a solve should start on the `Factored` cost: if that is accurate enough."""
        compiles_tiles = has_compiled("tiles.sweep", self.x, entries=count_pairs(self))
        if compiles_tiles or self.has_compiled("streamed.times", eps):  # Either is faster.
            return eps < 0
        lib = library(self.x)
        x, y = (p - self.centre for p in self.points)
        lengths = lib.largest(lib.dot(x, x)[..., 0]) + lib.largest(lib.dot(y, y)[..., 0])
        return ulp(x) * lengths <= FACTORED_ROUNDING * eps

    def time_at(self, per_pair: float) -> float:
        """Nanoseconds for one problem's pairs on this device, from those for a pair on one core."""
        return per_pair * self.pairs * min(1.0, CPU_TILES / library(self.x).tile(self.x))

    def pass_time(self, tiles: float) -> float:
        """Nanoseconds for a pass, if the clouds fill ``tiles`` boxes as wide as the kernel."""
        lib = library(self.x)
        if not self.has_compiled("streamed.times"):
            return self.time_at(PORTABLE)  # A tile is so large that its launches hardly count.
        if lib.is_in_host_memory(self.x):  # Only there does a pass skip pairs that are far apart.
            return self.time_at(SKIPPED + COMPILED * min(1.0, VISITED_BOXES / tiles))
        per_pair = FUSED_SINGLE if self.x.dtype == lib.xp.float32 else FUSED_DOUBLE
        return self.time_at(per_pair) + self.launch_time(1)

    def launch_time(self, launches: int) -> float:
        """Nanoseconds for launching so many operations. The host's figures include its calls."""
        lib = library(self.x)
        return 0.0 if lib.traces or lib.is_in_host_memory(self.x) else LAUNCH * launches

    def has_compiled(self, name: str, *arrays: Array) -> bool:
        """Whether the compiled pass ``name`` takes this cost and these arrays.

        Points that come with factors have one only on CUDA, in float32.
        """
        low = self.metric is sqeuclidean and self.x.shape[-1] <= LOW_DIMENSION
        if not (low or (self.metric is from_factors and self.x.dtype == namespace(self.x).float32)):
            return False
        return has_compiled(name, self.x, self.y, *arrays, entries=count_pairs(self), host=low)

    def run_compiled(self, name: str, *arrays: Array, **options: object) -> Array | None:
        """Run a pass for which `has_compiled` holds. It is None if a CUDA version fails."""
        host = self.metric is sqeuclidean
        found = run_compiled(
            name, self.x, self.y, *arrays, entries=1, least=1, host=host, **options
        )
        return cast(Array | None, found)

    def compiled_times(
        self, F: Array, G: Array, eps: Array, v: Array, *, flipped: bool = False,
        with_cost: bool = False,
    ) -> Array | None:  # fmt: skip
        """K @ v or (K * C) @ v from a compiled pass, or None if there is none for it.

        If ``flipped``, the exponent is rounded as that of the transposed kernel is.
        """
        if not self.has_compiled("streamed.times", F, G, eps, v):
            return None
        return self.run_compiled(
            "streamed.times", F, G, eps, v, relative_log_sizes(v.mT)[0], flipped=flipped,
            with_cost=with_cost, swapped=self.flipped, span=4 * absorption_threshold(F),
        )  # fmt: skip

    def minima(self, g: Array) -> Array:
        found = None
        if self.has_compiled("streamed.minima", g):
            found = self.run_compiled("streamed.minima", g, swapped=self.flipped)
        return super().minima(g) if found is None else found

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return QuadraticTiles(self, F, G, eps)

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        per_row = self.compiled_times(F, G, eps, v[..., None], with_cost=True)
        if per_row is None:
            return super().transport_cost(F, G, eps, u, v)
        return library(u).dot(u, per_row[..., 0])


class QuadraticTiles(Tiles):
    """The kernel of a `Quadratic` cost, which takes compiled passes where there are any.

    Such a pass is so much cheaper than a tile that `sweep` and `through` make one for each product.
    """

    cost: Quadratic

    def times(self, v: Array) -> Array:
        found = self.cost.compiled_times(self.F, self.G, self.eps, v)
        return super().times(v) if found is None else found

    def transposed_times(self, u: Array) -> Array:
        found = self.cost.transposed.compiled_times(self.G, self.F, self.eps, u, flipped=True)
        return super().transposed_times(u) if found is None else found

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        return (Kernel if self._is_compiled(v) else Tiles).sweep(self, v, proxdiv)

    def through(self, weights: Array, v: Array) -> Array:
        return (Kernel if self._is_compiled(v) else Tiles).through(self, weights, v)

    def _is_compiled(self, v: Array) -> bool:
        return self.cost.has_compiled("streamed.times", self.F, self.G, self.eps, v)


@pair_costs.register(Quadratic)
def _(cost: Quadratic, rows: Array, columns: Array) -> Array:
    x, y = cost.points
    return _by_pairs(replace(cost, x=x, y=y), _squares, rows, columns)


@row_bounds.register(Quadratic)
def _(cost: Quadratic, b: Array) -> Array:
    """With very many pairs, the bound is the cost to the farthest corner of the columns' box."""
    lib, (x, y) = library(b), cost.points
    if cost.pairs <= MANY_PAIRS or cost.metric is not sqeuclidean:
        return row_bounds.dispatch(Cost)(cost, b)
    xp, present = lib.xp, (b > 0)[..., None]
    low = xp.min(xp.where(present, y, xp.inf), axis=-2, keepdims=True)
    high = xp.max(xp.where(present, y, -xp.inf), axis=-2, keepdims=True)
    farthest = xp.maximum(x - low, high - x)
    largest = lib.dot(farthest, farthest) * (1 + 4 * ulp(x))
    return xp.concat([largest, xp.zeros_like(largest)], axis=-1)


@bilinear.register(Quadratic)
def _(cost: Quadratic, a: Array, b: Array) -> Array:
    """The squared distance between the means, plus both variances."""
    lib, mass = library(a), library(a).total(a) * library(b).total(b)
    a, b = safe_divide(a, lib.total(a)), safe_divide(b, lib.total(b))
    apart, p, q = _centred(*cost.points, a, b)
    variances = lib.dot(a, lib.dot(p, p)[..., 0]) + lib.dot(b, lib.dot(q, q)[..., 0])
    return mass * (lib.dot(apart, apart) + variances)


@deviation.register(Quadratic)
def _(cost: Quadratic, a: Array, b: Array) -> Array:
    """With p and q for the centred points, the cost is |apart + p - q|^2.

    Its terms in p alone, in q alone and in both are uncorrelated, so their variances add up.
    """
    lib = library(a)
    xp = lib.xp
    apart, p, q = _centred(*cost.points, a, b)

    def alone(p: Array, weights: Array, apart: Array) -> Array:
        terms = lib.dot(p, p + 2 * apart[..., None, :])[..., 0]
        return root_mean_square(weights, terms - lib.dot(weights, terms))

    return xp.hypot(xp.hypot(alone(p, a, apart), alone(q, b, -apart)), cost.interaction(a, b))


@heaviest_columns.register(Quadratic)
def _(cost: Quadratic, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False) -> Array:
    if cost.has_compiled("streamed.heaviest", F, G, bonus):
        found = cost.run_compiled("streamed.heaviest", F, G, bonus, k=k, flipped=flipped)
        return cast(Array, found)  # It has no CUDA version.
    return heaviest_columns.dispatch(Cost)(cost, F, G, bonus, k=k, flipped=flipped)


def _by_pairs(cost: Streamed, fn: Callable[..., Array], rows: Array, columns: Array) -> Array:
    """``fn(cost, x, y)`` of shape (..., k, 1) for the points of the pairs, a few at a time."""

    def some(pairs: tuple[Array, Array], cost: Streamed) -> tuple[Array, None]:
        return fn(cost, *cost.points_at(pairs[0][..., 0], pairs[1][..., 0])), None

    pairs = rows[..., None], columns[..., None]
    return library(rows).map_rows(some, pairs, cost, cost.x.shape[-1])[0][..., 0]


def _from_differences(cost: Streamed, x: Array, y: Array) -> Array:
    """Each of our metrics depends only on x - y, so this is its distance from the origin."""
    origin = namespace(x).zeros_like(cost.centre)
    return cost.metric(x - y, origin, origin)


def _squares(_: Streamed, x: Array, y: Array) -> Array:
    return squared_distance(x, y)[..., None]


def _centred(x: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """For weights of mass 1: the difference of the clouds' means, and each cloud less its mean."""
    lib = library(x)
    xp = lib.xp

    def split(points: Array, weights: Array) -> tuple[Array, Array, Array]:
        # The mean is taken of offsets from one of the points. So a cloud of equal points has a
        # variance of exactly 0.
        heaviest = xp.argmax(weights, axis=-1, keepdims=True)[..., None]
        pivot = xp.take_along_axis(points, heaviest, axis=-2)
        offsets = xp.where(weights[..., None] == 0, 0.0, points - pivot)
        mean = vecmat(weights, offsets)
        return pivot[..., 0, :], mean, offsets - mean[..., None, :]

    (from_x, mean_x, p), (from_y, mean_y, q) = split(x, a), split(y, b)
    return (from_x - from_y) + (mean_x - mean_y), p, q


def _gradients_by_products(
    cost: Quadratic, F: Array, G: Array, eps: Array, u: Array, v: Array
) -> tuple[Array, Array]:
    """The gradients of <plan, cost> for x and y. That for x_i is 2 sum_j P_ij (x_i - y_j)."""
    kernel, (x, y) = cost.kernel(F, G, eps), (p - cost.centre for p in cost.points)
    for_x, for_y = (
        gradient_for_rows(x, y, kernel.times, v),
        gradient_for_rows(y, x, kernel.transposed_times, u),
    )
    return u[..., None] * for_x, v[..., None] * for_y


def gradient_for_rows(x: Array, y: Array, times: Callable[[Array], Array], v: Array) -> Array:
    """2 sum_j K_ij v_j (x_i - y_j), from one call of ``times``, the product with K."""
    xp = namespace(v)
    sums = times(v[..., None] * xp.concat([y, xp.ones_like(y[..., :1])], axis=-1))
    return 2 * (x * sums[..., -1:] - sums[..., :-1])


def gradients_by_differences(
    cost: Quadratic, F: Array, G: Array, eps: Array, u: Array, v: Array
) -> tuple[Array, Array]:
    """The same gradients, for points so far from the centre that the products would cancel.

    It takes about as long as a pass for each coordinate.
    """

    def visit(block: Array, x: Array, F: Array, u: Array, *shared: Array) -> tuple[Array, Array]:
        (y, G, v, eps), lib = shared, library(block)
        plan = 2 * u * gibbs(block, F, G[..., None, :], eps[..., None]) * v[..., None, :]

        def some(rows: tuple[Array, Array], y: Array) -> tuple[Array, Array]:
            x, plan = rows
            moves = plan[..., None] * (x[..., :, None, :] - y[..., None, :, :])
            return lib.xp.sum(moves, axis=-2), -lib.xp.sum(moves, axis=-3)

        return lib.stream_rows(some, (x, plan), y, y.shape[-2] * y.shape[-1])

    x, y = cost.points
    return cost.scan(visit, (x, F[..., None], u[..., None]), (y, G, v, eps))


class MatrixFree(Quadratic):
    """A squared Euclidean cost whose passes never compute its entries, and work in float64.

    At a small eps, entries that were rounded to float32 would give another plan than the one whose
    error the passes have measured. So whatever reads entries computes them in float64 as well, or
    in the widest float that the device has.
    """

    has_blocks = False

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        return self._precise_matrix(Dense.plan, F, G, eps, u, v)

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return self._precise_matrix(Dense.log_plan, F, G, eps, log_u, log_v)

    def _precise_matrix(self, method: Callable[..., Array], *plan: Array) -> Array:
        return in_wide_tiles(method, self.x.dtype == namespace(self.x).float32, self, *plan)


def in_wide_tiles(
    method: Callable[..., Array], single: bool, cost: Quadratic, *plan: Array
) -> Array:
    """``method(matrix, F, G, eps, u, v)`` of `Dense`, tile by tile in the widest float.

    If ``single``, each tile is narrowed to float32 as soon as it is made.
    """
    lib, (x, y, F, G, eps, u, v) = library(cost.x), widened((*cost.points, *plan))

    def tile(rows: Arrays, shared: Arrays) -> tuple[Array, None]:
        (x, F, u), (y, G, eps, v) = rows, shared
        block = method(Dense(squared_differences(x, y)), F[..., 0], G, eps, u[..., 0], v)
        return lib.xp.astype(block, lib.xp.float32) if single else block, None

    with whole_problem(count_pairs(cost)):
        rows = x, F[..., None], u[..., None]
        return lib.stream_rows(tile, rows, (y, G, eps, v), cost.shape[1])[0]


@kernel_at.register(MatrixFree)
def _(cost: MatrixFree, costs: Callable[[Cost], Array], F: Array, G: Array, eps: Array) -> Array:
    x, y, centre, *rest = widened((cost.x, cost.y, cost.centre, F, G, eps))
    entries = gibbs(costs(replace(cost, x=x, y=y, centre=centre)), *rest)
    largest = math.exp(4 * absorption_threshold(F))  # That of a kernel in the narrow float.
    return namespace(F).astype(library(F).at_most(entries, largest), F.dtype)


def widened(arrays: Arrays) -> Arrays:
    """The arrays in the widest float of their device."""
    lib = library(arrays[0])
    return tuple(lib.xp.astype(x, lib.floats(x)[1], copy=False) for x in arrays)
