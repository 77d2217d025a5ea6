"""A cost that is stored as a matrix. Its kernel is stored too, so a pass is one product."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import Array, library, namespace
from .base import FUSED_ENTRIES, Cost, Kernel, gibbs, gram_diagonal_of, gram_of

# A float32 sum over more rows than this is taken in runs of this length, or its rounding nears tol.
LONG_SUM = 4096


class Matrix(Kernel):
    matrix: Array

    def times(self, v: Array) -> Array:
        return library(v).matmul(self.matrix, v)

    def transposed_times(self, u: Array) -> Array:
        lib, (n, m) = library(u), self.matrix.shape[-2:]
        xp, runs = lib.xp, n // LONG_SUM
        if runs < 2 or n < 8 * m or u.dtype != xp.float32:
            return lib.matmul(u.mT, self.matrix).mT

        def in_runs(x: Array) -> Array:
            shape = (*x.shape[:-2], runs, LONG_SUM, x.shape[-1])
            return xp.reshape(x[..., : runs * LONG_SUM, :], shape)

        rest = (..., slice(runs * LONG_SUM, n), slice(None))
        sums = xp.sum(lib.matmul(in_runs(u).mT, in_runs(self.matrix)), axis=-3)
        return (sums + lib.matmul(u[rest].mT, self.matrix[rest])).mT

    def gram(self, left: Array, right: Array) -> Array:
        return self._sum_rows(gram_of, left, right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        diagonal = _fused("gram_diagonal", self.matrix, left, right)
        return self._sum_rows(gram_diagonal_of, left, right) if diagonal is None else diagonal

    def _sum_rows(self, fn: Callable[..., Array], left: Array, right: Array) -> Array:
        return library(left).map_rows(
            lambda rows, right: (None, fn(*rows, right)),
            (self.matrix, left[..., None]),
            right,
            right.shape[-1],
        )[1]


class Dense(Cost):
    matrix: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def transposed(self) -> "Dense":
        return Dense(self.matrix.mT)

    def map_rows(self, fn: Callable[..., Array], rows: Any = (), shared: Any = ()) -> Array:
        return library(self.matrix).map_rows(
            lambda rows, shared: (fn(*rows, *shared), None),
            (self.matrix, *rows),
            shared,
            self.shape[1],
        )[0]

    def block(self, lo: int, hi: int) -> Array:
        return self.matrix[..., lo:hi, :]

    def submatrix(self, rows: Array, columns: Array) -> Array:
        take = namespace(rows).take_along_axis
        return take(take(self.matrix, rows[..., None], axis=-2), columns[..., None, :], axis=-1)

    def entries(self, rows: Array, columns: Array) -> Array:
        return library(rows).gather(self.matrix, rows, columns)

    def minima(self, g: Array) -> Array:
        minima = _fused("minima", self.matrix, g)
        return super().minima(g) if minima is None else minima

    def kernel(self, f: Array, g: Array, eps: Array) -> Matrix:
        matrix = _fused("plan", self.matrix, f, g, eps)
        if matrix is None:
            matrix = self.map_rows(gibbs, (f[..., None],), (g[..., None, :], eps[..., None]))
        return Matrix(matrix)

    def plan(self, f: Array, g: Array, eps: Array, u: Array, v: Array) -> Array:
        plan = _fused("plan", self.matrix, f, g, eps, u, v)
        return super().plan(f, g, eps, u, v) if plan is None else plan

    def linearised(
        self, f: Array, g: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Any], Array]:
        plan = self.plan(f, g, eps, u, v)
        return lambda near: namespace(u).sum(plan * near.matrix, axis=(-2, -1))[..., None]


def _fused(name: str, matrix: Array, *vectors: Array) -> Array | None:
    """The answer from one compiled loop, or None where the portable code has to give it."""
    lib = library(matrix)
    views = lib.host_view(matrix, *vectors) if math.prod(matrix.shape) >= FUSED_ENTRIES else None
    if views is None or not (views[0].flags.c_contiguous or views[0].mT.flags.c_contiguous):
        return None
    from . import dense_fused

    return lib.adopt(getattr(dense_fused, name)(*views))
