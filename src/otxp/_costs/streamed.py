"""A cost between points that is never stored: each pass computes it again, tile by tile."""

from collections.abc import Callable
from typing import Any, ClassVar

from .._arrays import Array, library, namespace
from .._kernels import replaceable
from .base import Cost, Kernel, Weigh, gram_of
from .dense import Dense
from .metrics import LOW_DIMENSION, METRICS, Metric, factors, pairs, product, sqeuclidean

# A coarse problem takes every this-many-th point, if that leaves enough to stand for the rest.
STRIDE, FEWEST_COARSE = 8, 500
# Rows in a tile whose cost is a matrix product, which is slow for fewer.
PRODUCT_ROWS = 128


class Streamed(Cost):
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
    def transposed(self) -> "Streamed":
        return self.replace(x=self.y, y=self.x, flipped=not self.flipped)

    @property
    def may_forbid(self) -> bool:
        return self.metric is not product and self.metric not in METRICS.values()

    def between(self, x: Array, y: Array) -> Array:
        return self.metric(y, x, self.centre).mT if self.flipped else self.metric(x, y, self.centre)

    def scan(self, fn: Callable[..., Any], rows: Any, shared: Any) -> tuple[Array, Array]:
        """`Library.stream_rows` for ``fn(block, *rows, *shared)``."""

        def visit(rows: Any, shared: Any) -> Any:
            cost, *rest = shared
            return fn(cost.between(rows[0], cost.y), *rows[1:], *rest)

        lib, width = library(self.x), self.shape[1]
        if self.metric is product:
            width = min(width, lib.tile(self.x) // PRODUCT_ROWS)
        return lib.stream_rows(visit, (self.x, *rows), (self.replace(x=None), *shared), width)

    def map_rows(self, fn: Callable[..., Array], rows: Any = (), shared: Any = ()) -> Array:
        return self.scan(lambda *arguments: (fn(*arguments), None), rows, shared)[0]

    def block(self, lo: int, hi: int) -> Array:
        return self.replace(x=self.x[..., lo:hi, :]).formed()

    def formed(self) -> Array:
        """The whole matrix."""

        def tile(x: Array, cost: Streamed) -> tuple[Array, None]:
            return cost.between(x, cost.y), None

        return library(self.x).map_rows(tile, self.x, self.replace(x=None), self.shape[1])[0]

    def _points(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        take = namespace(rows).take_along_axis
        return take(self.x, rows[..., None], axis=-2), take(self.y, columns[..., None], axis=-2)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        return self.between(*self._points(rows, columns))

    def entries(self, rows: Array, columns: Array) -> Array:
        lib = library(rows)

        def diagonal(points: tuple[Array, Array], cost: Streamed) -> tuple[Array, None]:
            return lib.xp.linalg.diagonal(cost.between(*points))[..., None], None

        # A metric only gives whole blocks, so take the diagonals of small ones.
        side = int(lib.tile(self.x) ** 0.5)
        bare = self.replace(x=None, y=None)
        return lib.stream_rows(diagonal, self._points(rows, columns), bare, side)[0][..., 0]

    @property
    def coarse_stride(self) -> int | None:
        return None if min(self.shape) < STRIDE * FEWEST_COARSE or self.may_forbid else STRIDE

    def every(self, stride: int) -> Cost:
        return self.replace(x=self.x[..., ::stride, :])

    def minima(self, g: Array) -> Array:
        return self.map_rows(lambda block, g: Dense(block).minima(g)[..., None], (), (g,))[..., 0]

    def kernel(self, f: Array, g: Array, eps: Array) -> Kernel:
        return Tiles(self, f, g, eps)


def _pairs(owner: "Streamed | Tiles", *_: object) -> int:
    cost = owner.cost if isinstance(owner, Tiles) else owner
    return pairs(cost.x, cost.y)


class Tiles(Kernel):
    cost: Streamed
    f: Array
    g: Array
    eps: Array

    def _scan(self, fn: Callable[..., Any], rows: Any, shared: Any) -> tuple[Array, Array]:
        """`Streamed.scan` over tiles of the kernel, each of which is a dense one."""

        def visit(block: Array, f: Array, *rest: Any) -> Any:
            *rest, g, eps = rest  # type: ignore[assignment]
            return fn(Dense(block).kernel(f[..., 0], g, eps), *rest)

        return self.cost.scan(visit, (self.f[..., None], *rows), (*shared, self.g, self.eps))

    @replaceable(_pairs)
    def times(self, v: Array) -> Array:
        return self._scan(lambda tile, v: (tile.times(v), None), (), (v,))[0]

    @replaceable(_pairs)
    def transposed_times(self, u: Array) -> Array:
        return self._scan(lambda tile, u: (None, tile.transposed_times(u)), (u,), ())[1]

    @replaceable(_pairs)
    def sweep(self, v: Array, weigh: Weigh) -> tuple[Array, Array]:
        """Both products from one computation of each tile."""

        def visit(tile: Kernel, weights: Array, v: Array, power: Array) -> tuple[Array, Array]:
            s, t = tile.sweep(v, Weigh(weights[..., 0], power))
            return s[..., None], t

        s, t = self._scan(visit, (weigh.weights[..., None],), (v, weigh.power))
        return s[..., 0], t

    @replaceable(_pairs)
    def through(self, weights: Array, v: Array) -> Array:
        def visit(tile: Kernel, weights: Array, v: Array) -> tuple[None, Array]:
            return None, tile.through(weights[..., 0], v)

        return self._scan(visit, (weights[..., None],), (v,))[1]

    def gram(self, left: Array, right: Array) -> Array:
        def visit(tile: Any, left: Array, right: Array) -> tuple[None, Array]:
            return None, gram_of(tile.matrix, left, right)

        return self._scan(visit, (left[..., None],), (right,))[1]

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        # Halving eps squares the kernel.
        return right**2 * self.cost.kernel(self.f, self.g, self.eps / 2).columns(left**2)


class Quadratic(Streamed):
    """The squared Euclidean cost. It has rank d + 2, which puts some sums in closed form.

    In high dimension ``x`` and ``y`` are its two factors, and the metric is their product.
    """

    @classmethod
    def of(cls, x: Array, y: Array, centre: Array) -> "Quadratic":
        if x.shape[-1] <= LOW_DIMENSION:
            return cls(x, y, centre, sqeuclidean, False)
        return cls(*factors(x, y, centre), centre, product, False)

    @property
    def factors(self) -> tuple[Array, Array]:
        return (self.x, self.y) if self.metric is product else factors(self.x, self.y, self.centre)

    def bilinear(self, a: Array, b: Array) -> Array:
        lib, (left, right) = library(a), self.factors
        return lib.dot(lib.vecmat(a, left), lib.vecmat(b, right))

    def deviation(self, a: Array, b: Array) -> Array:
        """With factors mean + p and mean + q, the three terms that vary are uncorrelated."""
        lib, dtype = library(a), a.dtype
        xp = lib.xp
        # It takes fourth powers of the coordinates.
        left, right, a, b = (xp.astype(x, lib.floats(a)[1]) for x in (*self.factors, a, b))

        def split(factor: Array, weights: Array) -> tuple[Array, Array]:
            # About one of the points, so that a cloud without spread has none from rounding.
            heaviest = xp.argmax(weights, axis=-1, keepdims=True)[..., None]
            pivot = xp.take_along_axis(factor, heaviest, axis=-2)
            mean = lib.vecmat(weights, factor - pivot)
            return pivot[..., 0, :] + mean, (factor - pivot - mean[..., None, :]) * weights[
                ..., None
            ] ** 0.5

        (mean_left, p), (mean_right, q) = split(left, a), split(right, b)
        cross = xp.sum(lib.matmul(p.mT, p) * lib.matmul(q.mT, q), axis=(-2, -1))[..., None]
        rows, columns = lib.matvec(p, mean_right), lib.matvec(q, mean_left)
        return xp.astype(xp.sqrt(lib.dot(rows, rows) + lib.dot(columns, columns) + cross), dtype)

    def linearised(
        self, f: Array, g: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Any], Array]:
        kernel, (left, right), xp = self.kernel(f, g, eps), self.factors, namespace(f)
        by_left = u[..., None] * kernel.times(v[..., None] * right)
        by_right = v[..., None] * kernel.transposed_times(u[..., None] * left)

        def transport_cost(near: Quadratic) -> Array:
            terms = zip(near.factors, (by_left, by_right), strict=True)
            return sum(xp.sum(x * y, axis=(-2, -1))[..., None] for x, y in terms)

        return transport_cost

    def formed(self) -> Array:
        return self.between(self.x, self.y)

    @replaceable(_pairs)
    def minima(self, g: Array) -> Array:
        return super().minima(g)

    @replaceable(_pairs)
    def transport_cost(self, f: Array, g: Array, eps: Array, u: Array, v: Array) -> Array:
        return super().transport_cost(f, g, eps, u, v)
