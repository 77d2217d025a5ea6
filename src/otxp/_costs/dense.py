"""A cost that is stored as a matrix. Its kernel is stored too, so a pass is one product."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import Array, Slope, library, namespace, tree_map
from .base import FUSED_ENTRIES, Cost, Kernel, Weigh, gibbs, gram_diagonal_of, gram_of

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

    def sweep(self, v: Array, weigh: Weigh) -> tuple[Array, Array]:
        return self._swept(v, weigh.weights, weigh.power, 1.0) or super().sweep(v, weigh)

    def through(self, weights: Array, v: Array) -> Array:
        swept = self._swept(v, weights, None, -1.0)
        return super().through(weights, v) if swept is None else swept[1]

    def _swept(self, v: Array, weights: Array, power: Array, default: float) -> Any:
        if math.prod(self.matrix.shape) < FUSED_ENTRIES:
            return None
        if power is None:
            power = library(v).full((*v.shape[:-1], 1), default, v)
        return _fused("sweep", self.matrix, v, weights, power, transposable=False)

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


def forbid_faults(cost: Array) -> Array:
    """NaN and -inf, which were found to stand at zero weights only, as forbidden pairs."""
    return namespace(cost).where(cost > -math.inf, cost, math.inf)


class Dense(Cost):
    static = ("faulty",)
    stored: Array
    # While tracing, any cost may have faults. A compiler mends them as it reads, without a copy.
    faulty: bool = False

    @property
    def matrix(self) -> Array:
        return forbid_faults(self.stored) if self.faulty else self.stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[-2], self.stored.shape[-1]

    @property
    def transposed(self) -> "Dense":
        return Dense(self.stored.mT, self.faulty)

    def map_rows(self, fn: Callable[..., Array], rows: Any = (), shared: Any = ()) -> Array:
        return library(self.stored).map_rows(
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
        lib = library(f)
        if lib.is_tracked(self) and not lib.is_tracked((f, g, eps)):
            # A product for a derivative, where following the formula would take a dozen passes.
            matrix = lib.opaque(Dense.kernel, self, f, g, eps).matrix
            return Matrix(lib.with_derivative(_kernel_rule, matrix, (self.matrix, eps)))
        matrix = _fused("plan", self.matrix, f, g, eps)
        if matrix is None:
            matrix = self.map_rows(gibbs, (f[..., None],), (g[..., None, :], eps[..., None]))
        return Matrix(matrix)

    def plan(self, f: Array, g: Array, eps: Array, u: Array, v: Array) -> Array:
        if library(f).is_tracked((self, f, g, eps, u, v)):
            return self.kernel(f, g, eps).matrix * v[..., None, :] * u[..., None]
        plan = _fused("plan", self.matrix, f, g, eps, u, v)
        return super().plan(f, g, eps, u, v) if plan is None else plan

    def linearised(
        self, f: Array, g: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Any], Array]:
        lib, plan = library(u), self.plan(f, g, eps, u, v)[..., None, :]
        # As products of rows, which make no temporary of the matrix's size.
        return lambda near: lib.total(lib.matmul(plan, near.matrix[..., None])[..., 0, 0])


def _kernel_rule(kernel: Array, inputs: tuple[Array, Array]) -> Callable[[Any], Array]:
    return Slope(kernel, -1 / inputs[1][..., None])


def _fused(name: str, matrix: Array, *vectors: Array, transposable: bool = True) -> Any:
    """The answer from one compiled loop, or None where the portable code has to give it."""
    lib = library(matrix)
    views = lib.host_view(matrix, *vectors) if math.prod(matrix.shape) >= FUSED_ENTRIES else None
    if views is None or any(x.shape[:-1] != matrix.shape[:-2] for x in vectors):
        return None
    if not (views[0].flags.c_contiguous or (transposable and views[0].mT.flags.c_contiguous)):
        return None
    from . import dense_fused

    return tree_map(lib.adopt, getattr(dense_fused, name)(*views))
