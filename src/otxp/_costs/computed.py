"""A cost that is never stored: each pass computes it again, tile by tile."""

import math
from collections.abc import Callable
from typing import TypeAlias, cast

from .._backend import Array, leaves, library
from .._compiled import WORTHWHILE
from .._core.arithmetic import safe_divide
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, gram_of
from .dense import Dense, Matrix

# The sizes by which a kernel that leaves out small terms judges several vectors at once.

# Among several vectors, an entry counts as at least this share of its vector's typical one. Or the
# rows far from all that a label marks would each need the columns there.
FAINTEST = 1e-6


def relative_log_sizes(v: Array) -> tuple[Array, Array]:
    """The logs of |v| (..., k, m) less each vector's typical one, and those (..., k, 1).

    An entry is raised where another of the vectors has a far larger one.
    """
    lib = library(v)
    xp, logs = lib.xp, lib.xp.log(lib.xp.abs(v))
    if v.shape[-2] == 1:
        return logs, xp.zeros_like(logs[..., :1])
    there = xp.isfinite(logs)
    typical = safe_divide(
        lib.total(xp.where(there, logs, 0.0)), lib.total(xp.astype(there, v.dtype))
    )
    others = lib.at_most(xp.max(logs - typical, axis=-2, keepdims=True), 0.0)
    return xp.maximum(logs - typical, others + math.log(FAINTEST)), typical


# What is made of a tile: a part to join along the rows, and a term to sum. Either may be None.
Visit: TypeAlias = Callable[..., tuple[Array | None, Array | None]]
Both: TypeAlias = tuple[Array, Array]
Trees: TypeAlias = tuple[object, ...]  # Arrays, None, or tuples of them.


class Computed(Cost):
    """A subclass needs only `shape`, `transposed` and `submatrix`."""

    keeps_kernel = False

    @property
    def batch(self) -> tuple[int, ...]:
        """The batch axes. By default the first array is taken for points (..., n, d)."""
        return tuple(next(leaves(self)).shape[:-2])

    def scan(self, fn: Visit, rows: Trees, shared: Trees) -> Both:
        """`Library.stream_rows` for ``fn(block, *rows, *shared)``."""

        def visit(some: tuple[Array, Trees], given: tuple[Computed, Array, Trees]) -> Both:
            (index, rows), (cost, columns, shared) = some, given
            return cast(Both, fn(cost.submatrix(index[..., 0], columns), *rows, *shared))

        like = next(leaves(self))
        lib = library(like)
        i, j = (lib.xp.broadcast_to(lib.arange(n, like), (*self.batch, n)) for n in self.shape)
        return lib.stream_rows(visit, (i[..., None], rows), (self, j, shared), self.shape[1])

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        return self.scan(lambda *arguments: (fn(*arguments), None), rows, shared)[0]

    def minima(self, g: Array) -> Array:
        return self.map_rows(lambda block, g: Dense(block).minima(g)[..., None], (), (g,))[..., 0]

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return Tiles(self, F, G, eps)


def count_pairs(cost: Computed) -> int:
    return math.prod((*cost.batch, *cost.shape))


def tile_of_kernel(tile: Dense, F: Array, G: Array, eps: Array) -> Matrix:
    """Tiles are small but many, so a compiled pass pays on a smaller one than on a whole cost."""
    found = tile.compiled_plan(F, G, eps, least=WORTHWHILE)
    return tile.kernel(F, G, eps) if found is None else Matrix(found)


class Tiles(Kernel):
    cost: Computed
    F: Array
    G: Array
    eps: Array

    def _scan(self, fn: Visit, rows: Arrays, shared: Trees) -> Both:
        """`Computed.scan` over tiles of the kernel, each of which is a dense one."""

        def visit(
            block: Array, F: Array, rows: Arrays, G: Array, eps: Array, shared: Trees
        ) -> tuple[Array | None, Array | None]:
            return fn(tile_of_kernel(Dense(block), F[..., 0], G, eps), *rows, *shared)

        return self.cost.scan(visit, (self.F[..., None], rows), (self.G, self.eps, shared))

    def times(self, v: Array) -> Array:
        return self._scan(lambda tile, v: (tile.times(v), None), (), (v,))[0]

    def transposed_times(self, u: Array) -> Array:
        return self._scan(lambda tile, u: (None, tile.transposed_times(u)), (u,), ())[1]

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        """Both products from one computation of each tile."""

        def visit(tile: Kernel, weights: Array, v: Array, power: Array) -> tuple[Array, Array]:
            s, t = tile.sweep(v, ProxDiv(weights[..., 0], power))
            return s[..., None], t

        s, t = self._scan(visit, (proxdiv.weights[..., None],), (v, proxdiv.power))
        return s[..., 0], t

    def through(self, weights: Array, v: Array) -> Array:
        def visit(tile: Kernel, weights: Array, v: Array) -> tuple[None, Array]:
            return None, tile.through(weights[..., 0], v)

        return self._scan(visit, (weights[..., None],), (v,))[1]

    def gram(self, left: Array, right: Array) -> Array:
        def visit(tile: Matrix, left: Array, right: Array) -> tuple[None, Array]:
            return None, gram_of(tile.matrix, left, right)

        return self._scan(visit, (left[..., None],), (right,))[1]

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        # Halving eps squares the kernel.
        return right**2 * self.cost.kernel(self.F, self.G, self.eps / 2).columns(left**2)
