"""A computed cost between two sets of points."""

import math
from collections.abc import Callable
from typing import ClassVar, Self, cast

from .._backend import Array, Record, library, namespace, replace, ulp
from .._compiled import has_compiled, run_compiled
from .._core.arithmetic import root_mean_square, safe_divide
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, absorption_threshold, gibbs
from .._core.entries import heaviest_columns, pair_costs, row_range, whole_rows
from .._core.statistics import bilinear, deviation, entry_error, may_forbid, row_bounds
from .computed import Both, Computed, Tiles, Trees, Visit, count_pairs, relative_log_sizes
from .dense import Matrix
from .metrics import (
    LOW_DIMENSION,
    METRICS,
    Metric,
    euclidean,
    expansion_differentiates,
    factors,
    from_factors,
    product_error,
    product_width,
    some_rows,
    sqeuclidean,
    squared_distance,
    with_factors,
)

# The squared Euclidean cost with a leaner tile, for the steps of a solve that are not its last.
#
# The exponent (F + G - |x - y|^2) / eps is one matrix product, once the squared lengths and the
# potentials are two more columns of the points. A tile is then that product, a bound, and exp. But
# the exponent has the rounding of |x|^2 / eps however near y is, so no plan is made of these
# entries.


class Factored(Computed):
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

    def rounding(self) -> Array:
        """About the most by which a cost is off."""
        lib = library(self.x)
        x, y = self.x - self.centre, self.y - self.centre
        return ulp(x) * (lib.largest(lib.dot(x, x)[..., 0]) + lib.largest(lib.dot(y, y)[..., 0]))

    def minima(self, g: Array) -> Array:
        def visit(excess: Array) -> tuple[Array, None]:
            return library(excess).largest(excess), None

        zero = library(g).xp.zeros_like(self.x[..., 0])
        return -_by_tiles(visit, self._factors(zero, g, zero[..., :1] + 1), (), ())[0][..., 0]

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return _FactoredTiles(self, F, G, eps, self._factors(F, G, eps))

    def _factors(self, F: Array, G: Array, eps: Array) -> tuple[Array, Array]:
        """Two matrices whose product is the exponent."""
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
            return fn(
                Matrix(library(exponent).bounded_exp(exponent, 4 * absorption_threshold(exponent))),
                *rest,
            )

        return _by_tiles(visit, self.factors, rows, shared)


def _by_tiles(fn: Visit, factors: tuple[Array, Array], rows: Arrays, shared: Trees) -> Both:
    """`Computed.scan` over the product of the factors."""
    (left, right), lib = factors, library(factors[0])

    def visit(some: tuple[Array, Arrays], given: tuple[Array, Trees]) -> Both:
        return fn(lib.matmul(some[0], given[0].mT), *some[1], *given[1])  # type: ignore[return-value]

    width = product_width(right, right.shape[-1])
    return lib.stream_rows(visit, (left, rows), (right, shared), width)


# A folded cost stands in as long as its rounding is below this share of eps. From there, few steps
# on the true one reach any tol.
FOLDED_UP_TO = 1e-2
# Nanoseconds on one core for a pair: in a portable tile, in a compiled loop, and if that skips it.
# The last two are doubled, since the lattice with which they compete is then compiled too.
PORTABLE, COMPILED, SKIPPED = 2.0, 0.9, 0.06
# A compiled loop sees the pairs of about this many boxes of the kernel's width.
SEEN = 35
# Beyond this many pairs, a bound is taken where the exact figure would take a pass over them all.
MANY_PAIRS = 2**26
# No library has a larger tile on a CPU.
CPU_TILES = 2**20


class Ground(Record):
    """A metric with what it needs beside the points."""

    static = ("metric", "flipped")
    centre: Array
    metric: Metric
    flipped: bool

    def __call__(self, x: Array, y: Array) -> Array:
        return self.metric(y, x, self.centre).mT if self.flipped else self.metric(x, y, self.centre)


class Streamed(Computed):
    static: ClassVar[tuple[str, ...]] = ("metric", "flipped")
    x: Array
    y: Array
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
        squares = self.metric in (sqeuclidean, euclidean, from_factors)
        return squares and self.x.shape[-1] > LOW_DIMENSION

    @property
    def between(self) -> Ground:
        """The function from two blocks of points to their costs."""
        return Ground(self.centre, self.metric, self.flipped)

    def scan(self, fn: Visit, rows: Trees, shared: Trees) -> Both:
        def visit(some: tuple[Array, Trees], given: tuple[Ground, Array, Trees]) -> Both:
            (x, rows), (between, y, shared) = some, given
            return cast(Both, fn(between(x, y), *rows, *shared))

        lib, width = library(self.x), self.shape[1]
        if self._is_a_product:
            width = product_width(self.y, self.centre.shape[-1])
        return lib.stream_rows(visit, (self.x, rows), (self.between, self.y, shared), width)

    def as_matrix(self) -> Array:
        """The whole matrix."""
        if self._is_a_product or self.metric is sqeuclidean:  # These take no scratch of its size.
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
    return cost.metric is not from_factors and cost.metric not in METRICS.values()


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


class Quadratic(Streamed):
    """The squared Euclidean cost. It has rank d + 2, which puts some sums in closed form.

    In high dimension ``x`` and ``y`` hold the points `with_factors`.
    """

    @classmethod
    def of(cls, x: Array, y: Array, centre: Array) -> "Quadratic":
        if x.shape[-1] <= LOW_DIMENSION:
            return cls(x, y, centre, sqeuclidean, False)
        return cls(*with_factors(x, y, centre), centre, from_factors, False)

    @property
    def parts(self) -> tuple[Array, Array, Array, Metric, bool]:
        """What makes the same cost in another class."""
        return self.x, self.y, self.centre, self.metric, self.flipped

    @property
    def points(self) -> tuple[Array, Array]:
        d = self.centre.shape[-1]
        return self.x[..., :d], self.y[..., :d]

    def interaction(self, a: Array, b: Array) -> Array:
        """The standard deviation of the costs once their rows and columns are centred."""
        lib, (_, p, q) = library(a), _about_means(*self.points, a, b)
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
        slopes = lib.either(fine, _slopes_by_factors, slopes_by_differences, self, F, G, eps, u, v)

        def transport_cost(near: Quadratic) -> Array:
            pairs = zip(near.points, slopes, strict=True)
            for_x, for_y = (lib.xp.sum(x * y, axis=(-2, -1))[..., None] for x, y in pairs)
            return for_x + for_y

        return transport_cost

    def is_worth_factoring(self, eps: Array) -> Array:
        if self.has_compiled("streamed.times", eps):  # Such a pass has no tile to make leaner.
            return eps < 0
        return Factored(*self.points, self.centre).rounding() <= FOLDED_UP_TO * eps

    def time_at(self, per_pair: float) -> float:
        """Nanoseconds for one problem's pairs, on a device that is as fast as its tile is large."""
        return per_pair * self.pairs * min(1.0, CPU_TILES / library(self.x).tile(self.x))

    def pass_time(self, tiles: float) -> float:
        """For clouds that fill about so many boxes of the kernel's width."""
        # Only the compiled pass on the host skips pairs that are far apart.
        skips = self.has_compiled("streamed.times") and library(self.x).is_in_host_memory(self.x)
        return self.time_at(SKIPPED + COMPILED * min(1.0, SEEN / tiles) if skips else PORTABLE)

    def has_compiled(self, name: str, *arrays: Array) -> bool:
        """Whether the compiled pass ``name`` takes this cost and these arrays.

        Points that come with factors have one only on CUDA, in float32.
        """
        low = self.metric is sqeuclidean and self.x.shape[-1] <= LOW_DIMENSION
        if not (low or (self.metric is from_factors and self.x.dtype == namespace(self.x).float32)):
            return False
        return has_compiled(name, self.x, self.y, *arrays, entries=count_pairs(self), host=low)

    def run_compiled(self, name: str, *arrays: Array, **options: object) -> Array:
        """Run a pass for which `has_compiled` holds."""
        host = self.metric is sqeuclidean
        found = run_compiled(
            name, self.x, self.y, *arrays, entries=1, least=1, host=host, **options
        )
        return cast(Array, found)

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
        if self.has_compiled("streamed.minima", g):
            return self.run_compiled("streamed.minima", g, swapped=self.flipped)
        return super().minima(g)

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
    """Where there are many pairs, the cost to the farthest corner of the columns' box."""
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
    apart, p, q = _about_means(*cost.points, a, b)
    variances = lib.dot(a, lib.dot(p, p)[..., 0]) + lib.dot(b, lib.dot(q, q)[..., 0])
    return mass * (lib.dot(apart, apart) + variances)


@deviation.register(Quadratic)
def _(cost: Quadratic, a: Array, b: Array) -> Array:
    """Of |apart + p - q|^2, whose terms in p, in q and in both are uncorrelated."""
    lib = library(a)
    xp = lib.xp
    apart, p, q = _about_means(*cost.points, a, b)

    def alone(p: Array, weights: Array, apart: Array) -> Array:
        terms = lib.dot(p, p + 2 * apart[..., None, :])[..., 0]
        return root_mean_square(weights, terms - lib.dot(weights, terms))

    return xp.hypot(xp.hypot(alone(p, a, apart), alone(q, b, -apart)), cost.interaction(a, b))


@heaviest_columns.register(Quadratic)
def heaviest_points(
    cost: Quadratic, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False
) -> Array:
    if cost.has_compiled("streamed.heaviest", F, G, bonus):
        return cost.run_compiled("streamed.heaviest", F, G, bonus, k=k, flipped=flipped)
    return heaviest_columns.dispatch(Cost)(cost, F, G, bonus, k=k, flipped=flipped)


def wide_kernel_at(
    cost: Quadratic, costs: Callable[[Cost], Array], F: Array, G: Array, eps: Array
) -> Array:
    """`kernel_at` in the widest float, for a cost whose passes take their exponents so."""
    xp, wide = namespace(F), library(F).floats(F)[1]
    x, y, centre, *rest = (xp.astype(p, wide) for p in (cost.x, cost.y, cost.centre, F, G, eps))
    entries = gibbs(costs(replace(cost, x=x, y=y, centre=centre)), *rest)
    return xp.astype(library(F).at_most(entries, math.exp(4 * absorption_threshold(F))), F.dtype)


def _by_pairs(cost: Streamed, fn: Callable[..., Array], rows: Array, columns: Array) -> Array:
    """``fn(cost, x, y)``, (..., k, 1), for the points of a few of the pairs at a time."""

    def some(pairs: tuple[Array, Array], cost: Streamed) -> tuple[Array, None]:
        return fn(cost, *cost.points_at(pairs[0][..., 0], pairs[1][..., 0])), None

    pairs = rows[..., None], columns[..., None]
    return library(rows).map_rows(some, pairs, cost, cost.x.shape[-1])[0][..., 0]


def _from_differences(cost: Streamed, x: Array, y: Array) -> Array:
    origin = namespace(x).zeros_like(cost.centre)
    return cost.metric(x - y, origin, origin)


def _squares(_: Streamed, x: Array, y: Array) -> Array:
    return squared_distance(x, y)[..., None]


def _about_means(x: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """For weights of mass 1: the difference of the means, and each cloud less its own."""
    lib = library(x)
    xp = lib.xp

    def split(points: Array, weights: Array) -> tuple[Array, Array, Array]:
        # About one of the points, so that a cloud without spread has none from rounding.
        heaviest = xp.argmax(weights, axis=-1, keepdims=True)[..., None]
        pivot = xp.take_along_axis(points, heaviest, axis=-2)
        offsets = xp.where(weights[..., None] == 0, 0.0, points - pivot)
        mean = lib.vecmat(weights, offsets)
        return pivot[..., 0, :], mean, offsets - mean[..., None, :]

    (from_x, mean_x, p), (from_y, mean_y, q) = split(x, a), split(y, b)
    return (from_x - from_y) + (mean_x - mean_y), p, q


def _slopes_by_factors(
    cost: Quadratic, F: Array, G: Array, eps: Array, u: Array, v: Array
) -> tuple[Array, Array]:
    """The gradients of <plan, cost> for x and y, such as 2 sum_j P_ij (x_i - y_j)."""
    kernel, (x, y) = cost.kernel(F, G, eps), (p - cost.centre for p in cost.points)
    for_x, for_y = pulls(x, y, kernel.times, v), pulls(y, x, kernel.transposed_times, u)
    return u[..., None] * for_x, v[..., None] * for_y


def pulls(x: Array, y: Array, times: Callable[[Array], Array], v: Array) -> Array:
    """2 sum_j K_ij v_j (x_i - y_j), for the product ``times`` with K."""
    xp = namespace(v)
    sums = times(v[..., None] * xp.concat([y, xp.ones_like(y[..., :1])], axis=-1))
    return 2 * (x * sums[..., -1:] - sums[..., :-1])


def slopes_by_differences(
    cost: Quadratic, F: Array, G: Array, eps: Array, u: Array, v: Array
) -> tuple[Array, Array]:
    """`_slopes_by_factors` where that would cancel. It takes a pass for each coordinate."""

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
