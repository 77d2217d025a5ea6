"""The squared Euclidean cost with a leaner tile, for the steps of a solve that are not its last.

The exponent (F + G - |x - y|^2) / eps is one matrix product, once the squared lengths and the
potentials are two more columns of the points. A tile is then that product, a bound, and exp. But
the exponent has the rounding of |x|^2 / eps however near y is, so no plan is made of these entries.
"""

from .._arrays import Array, library, replace, ulp
from .._core.cost import Arrays
from .._core.kernel import Kernel, reach
from .computed import Both, Computed, Tiles, Trees, Visit
from .dense import Matrix
from .squares import factors, product_width, sqeuclidean


class Folded(Computed):
    x: Array
    y: Array
    centre: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[-2], self.y.shape[-2]

    @property
    def transposed(self) -> "Folded":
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
        return _FoldedTiles(self, F, G, eps, self._factors(F, G, eps))

    def _factors(self, F: Array, G: Array, eps: Array) -> tuple[Array, Array]:
        """Two matrices whose product is the exponent."""
        lib, (left, right) = library(G), factors(self.x, self.y, self.centre)
        xp, scale = lib.xp, -1 / eps[..., None]
        rows = xp.concat([left[..., :-2], left[..., -2:-1] - F[..., None], left[..., -1:]], axis=-1)
        columns = xp.concat([right[..., :-1], right[..., -1:] - G[..., None]], axis=-1) * scale
        # A library may pad a product with zeros, which an infinite potential would turn into NaN.
        return rows, lib.at_least(columns, -xp.finfo(G.dtype).max / 4)


class _FoldedTiles(Tiles):
    factors: tuple[Array, Array]

    def _scan(self, fn: Visit, rows: Arrays, shared: Trees) -> Both:
        def visit(exponent: Array, *rest: object) -> tuple[Array | None, Array | None]:
            return fn(Matrix(library(exponent).bounded_exp(exponent, 4 * reach(exponent))), *rest)

        return _by_tiles(visit, self.factors, rows, shared)


def _by_tiles(fn: Visit, factors: tuple[Array, Array], rows: Arrays, shared: Trees) -> Both:
    """`Computed.scan` over the product of the factors."""
    (left, right), lib = factors, library(factors[0])

    def visit(some: tuple[Array, Arrays], given: tuple[Array, Trees]) -> Both:
        return fn(lib.matmul(some[0], given[0].mT), *some[1], *given[1])  # type: ignore[return-value]

    width = product_width(right, right.shape[-1])
    return lib.stream_rows(visit, (left, rows), (right, shared), width)
