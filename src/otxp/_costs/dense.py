"""A cost that is stored as a matrix. Its kernel is stored too, so a pass is one product."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import Array, library, namespace
from .base import Cost, Kernel, gibbs, gram_diagonal_of, gram_of

# From this many entries on, the fused loops save more than the one-off import of numba takes
# within a few hundred solves; below it they would save microseconds.
FUSED_ENTRIES = 2**18


class Matrix(Kernel):
    matrix: Array

    def times(self, v: Array) -> Array:
        return library(v).matmul(self.matrix, v)

    def transposed_times(self, u: Array) -> Array:
        return library(u).matmul(u.mT, self.matrix).mT

    def rows(self, v: Array) -> Array:
        return library(v).matvec(self.matrix, v)

    def columns(self, u: Array) -> Array:
        return library(u).vecmat(u, self.matrix)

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


def _fused(name: str, matrix: Array, *vectors: Array) -> Array | None:
    """The answer from one compiled loop, or None where the portable code has to give it."""
    lib = library(matrix)
    views = lib.host_view(matrix, *vectors) if math.prod(matrix.shape) >= FUSED_ENTRIES else None
    if views is None or not (views[0].flags.c_contiguous or views[0].mT.flags.c_contiguous):
        return None
    from . import dense_fused

    return lib.adopt(getattr(dense_fused, name)(*views))
