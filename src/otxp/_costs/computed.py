"""A cost that is never stored: each pass computes it again, tile by tile."""

import math
from collections.abc import Callable
from typing import Any

from .._arrays import Array, leaves, library
from .._core.cost import Arrays, Cost
from .._core.kernel import Kernel, Weigh, gram_of
from .._kernels import replaceable
from .dense import Dense


class Computed(Cost):
    """A subclass needs only `shape`, `transposed` and `submatrix`."""

    @property
    def batch(self) -> tuple[int, ...]:
        """The batch axes. By default the first array is taken for points (..., n, d)."""
        return tuple(next(leaves(self)).shape[:-2])

    def scan(self, fn: Callable[..., Any], rows: Any, shared: Any) -> tuple[Array, Array]:
        """`Library.stream_rows` for ``fn(block, *rows, *shared)``."""

        def visit(rows: Any, shared: Any) -> Any:
            cost, columns, *rest = shared
            return fn(cost.submatrix(rows[0][..., 0], columns), *rows[1:], *rest)

        like = next(leaves(self))
        lib = library(like)
        i, j = (lib.xp.broadcast_to(lib.arange(n, like), (*self.batch, n)) for n in self.shape)
        return lib.stream_rows(visit, (i[..., None], *rows), (self, j, *shared), self.shape[1])

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        return self.scan(lambda *arguments: (fn(*arguments), None), rows, shared)[0]

    def minima(self, g: Array) -> Array:
        return self.map_rows(lambda block, g: Dense(block).minima(g)[..., None], (), (g,))[..., 0]

    def kernel(self, f: Array, g: Array, eps: Array) -> Kernel:
        return Tiles(self, f, g, eps)


def count_pairs(owner: "Computed | Tiles", *_: object) -> int:
    cost = owner.cost if isinstance(owner, Tiles) else owner
    return math.prod((*cost.batch, *cost.shape))


@replaceable(lambda tile, f, g, eps: math.prod(g.shape) * g.shape[-1])
def tile_of_kernel(tile: Dense, f: Array, g: Array, eps: Array) -> Kernel:
    """Tiles are small but many, so this counts as large as a square cost of the same width."""
    return tile.kernel(f, g, eps)


class Tiles(Kernel):
    cost: Computed
    f: Array
    g: Array
    eps: Array

    def _scan(self, fn: Callable[..., Any], rows: Any, shared: Any) -> tuple[Array, Array]:
        """`Computed.scan` over tiles of the kernel, each of which is a dense one."""

        def visit(block: Array, f: Array, *rest: Any) -> Any:
            *rest, g, eps = rest  # type: ignore[assignment]
            return fn(tile_of_kernel(Dense(block), f[..., 0], g, eps), *rest)

        return self.cost.scan(visit, (self.f[..., None], *rows), (*shared, self.g, self.eps))

    @replaceable(count_pairs)
    def times(self, v: Array) -> Array:
        return self._scan(lambda tile, v: (tile.times(v), None), (), (v,))[0]

    @replaceable(count_pairs)
    def transposed_times(self, u: Array) -> Array:
        return self._scan(lambda tile, u: (None, tile.transposed_times(u)), (u,), ())[1]

    @replaceable(count_pairs)
    def sweep(self, v: Array, weigh: Weigh) -> tuple[Array, Array]:
        """Both products from one computation of each tile."""

        def visit(tile: Kernel, weights: Array, v: Array, power: Array) -> tuple[Array, Array]:
            s, t = tile.sweep(v, Weigh(weights[..., 0], power))
            return s[..., None], t

        s, t = self._scan(visit, (weigh.weights[..., None],), (v, weigh.power))
        return s[..., 0], t

    @replaceable(count_pairs)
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
