"""The base of costs that are never stored: each pass computes them again, a tile at a time.

A tile is a block of whole rows that is small enough to stay in the cache. It is handled as a small
`Dense` cost.
"""

import math
from collections.abc import Callable
from typing import TypeAlias, cast

from .._backend import Array, arange, leaves, library, may_differentiate
from .._compiled import WORTHWHILE, run_compiled
from .._core.arithmetic import safe_divide, smallest_factor
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, absorption_threshold, gibbs, gram_of
from .dense import Dense, Matrix

# A function of one tile. It returns a part that is joined along the rows and a term that is summed
# over the tiles, either of which may be None.
Visit: TypeAlias = Callable[..., tuple[Array | None, Array | None]]
Both: TypeAlias = tuple[Array, Array]
Trees: TypeAlias = tuple[object, ...]  # Arrays, None, or tuples of them.


class Computed(Cost):
    """A streamed cost. A subclass needs only `shape`, `transposed` and `submatrix`."""

    keeps_kernel = False

    @property
    def batch(self) -> tuple[int, ...]:
        """The batch axes. By default the first field is taken to be points (..., n, d)."""
        return tuple(next(leaves(self)).shape[:-2])

    def scan(self, fn: Visit, rows: Trees, shared: Trees) -> Both:
        """The `Visit` ``fn(tile, *rows, *shared)`` over all tiles, with ``rows`` cut to match."""

        def visit(some: tuple[Array, Trees], given: tuple[Computed, Array, Trees]) -> Both:
            (index, rows), (cost, columns, shared) = some, given
            return cast(Both, fn(cost.submatrix(index[..., 0], columns), *rows, *shared))

        like = next(leaves(self))
        lib = library(like)
        i, j = (lib.xp.broadcast_to(arange(n, like), (*self.batch, n)) for n in self.shape)
        return lib.stream_rows(visit, (i[..., None], rows), (self, j, shared), self.shape[1])

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        return self.scan(lambda *arguments: (fn(*arguments), None), rows, shared)[0]

    def minima(self, g: Array) -> Array:
        return self.map_rows(lambda block, g: Dense(block).minima(g)[..., None], (), (g,))[..., 0]

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return Tiles(self, F, G, eps)


def count_pairs(cost: Computed) -> int:
    """The number of entries over the whole batch."""
    return math.prod((*cost.batch, *cost.shape))


def tile_of_kernel(tile: Dense, F: Array, G: Array, eps: Array) -> Matrix:
    """`Dense.kernel` for a tile. There are many, so a compiled pass pays at a smaller size."""
    found = tile.compiled_plan(F, G, eps, least=WORTHWHILE)
    return tile.kernel(F, G, eps) if found is None else Matrix(found)


def sweep_tile(
    block: Array, F: Array, weights: Array, G: Array, eps: Array, v: Array, power: Array | None
) -> Both:
    """`Kernel.sweep` for a tile of costs. ``F``, ``weights`` and the row sums are (..., k, 1)."""
    rows, shared = (block, F, weights), (G, eps, v, power)
    if (found := compiled_sweep(*rows, *shared)) is not None:
        return found

    def some(rows: Arrays, _: None) -> Both:
        block, F, weights = rows
        kernel = Matrix(gibbs(block, F, G[..., None, :], eps[..., None]))
        return swept(kernel, weights, v, power)

    if may_differentiate((rows, shared)):
        return swept(Dense(block).kernel(F[..., 0], G, eps), weights, v, power)
    # A tile that suits a matrix product is too large for the cache, so it is cut once more.
    return library(block).map_rows(some, rows, None, block.shape[-1])


def swept(kernel: Matrix, weights: Array, v: Array, power: Array | None) -> Both:
    """`sweep_tile` for a tile of the kernel."""
    s, t = Kernel.sweep(kernel, v, ProxDiv(weights[..., 0], power))
    return s[..., None], t


def compiled_sweep(
    block: Array, *vectors: Array | None, groups: int = 0, size: int = 0
) -> Both | None:
    """The compiled version of `sweep_tile` and of `sweep_and_draw_tile`, or None."""
    found: Both | None = run_compiled(
        "tiles.sweep", block, *vectors, entries=math.prod(block.shape),
        span=4 * absorption_threshold(block), floor=smallest_factor(block),
        groups=groups, size=size,
    )  # fmt: skip
    return found


class Tiles(Kernel):
    """The kernel of a `Computed` cost. It keeps only its arguments."""

    cost: Computed
    F: Array
    G: Array
    eps: Array

    def _scan(self, fn: Visit, rows: Arrays, shared: Trees) -> Both:
        """`Computed.scan`, where ``fn`` gets each tile of the kernel as a `Matrix`."""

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
        rows = self.F[..., None], proxdiv.weights[..., None]
        s, t = self.cost.scan(sweep_tile, rows, (self.G, self.eps, v, proxdiv.power))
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


# Among several vectors, an entry counts as at least this share of its vector's typical entry, where
# another vector is large. Otherwise a vector that is 0 in most places, such as the indicator of a
# label, would force every row to visit the few far columns where it is not.
LEAST_RELATIVE_SIZE = 1e-6


def relative_log_sizes(v: Array) -> tuple[Array, Array]:
    """How large the entries of k vectors v (..., k, m) are, for a kernel that skips small terms.

    Such a kernel multiplies all the vectors at once, and may skip a column only if it matters to
    none. This returns log |v| less each vector's mean log, and those means (..., k, 1).
    """
    lib = library(v)
    xp, logs = lib.xp, lib.xp.log(lib.xp.abs(v))
    if v.shape[-2] == 1:
        return logs, xp.zeros_like(logs[..., :1])
    nonzero = xp.isfinite(logs)
    typical = safe_divide(
        lib.total(xp.where(nonzero, logs, 0.0)), lib.total(xp.astype(nonzero, v.dtype))
    )
    others = lib.at_most(xp.max(logs - typical, axis=-2, keepdims=True), 0.0)
    return xp.maximum(logs - typical, others + math.log(LEAST_RELATIVE_SIZE)), typical
