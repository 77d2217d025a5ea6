"""What a solver may ask of a cost."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

from .._arrays import Array, Record, Shape, leaves, library, namespace
from .._arrays.derivatives import Inputs
from .._arrays.tree import T
from .deviation import deviation_by_rows, mean_by_rows
from .entries import drawn
from .kernel import Kernel, gibbs, shortfall
from .softmin import excesses, from_above

Arrays: TypeAlias = tuple[Array, ...]


class Cost(Record):
    """An n x m cost for each problem of a batch. Entries are finite or +inf.

    Five methods are required, and the rest are derived from them. A subclass overrides those for
    which it has a cheaper way. `Computed` derives two more, for a cost that is not stored.
    """

    # Whether a pass forms the kernel's entries, so that all passes round them alike.
    has_blocks: ClassVar[bool] = True

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def transposed(self) -> Self: ...

    @abstractmethod
    def submatrix(self, rows: Array, columns: Array) -> Array:
        """The (..., k, l) costs between the rows (..., k) and the columns (..., l)."""

    @abstractmethod
    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        """``fn(block, *rows, *shared)`` over blocks of rows, joined along axis -2.

        ``rows`` are cut along axis -2 as the cost is. ``fn`` must not close over arrays.
        """

    @abstractmethod
    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel: ...

    @property
    def may_forbid(self) -> bool:
        """Whether an entry can be +inf."""
        return True

    @property
    def pairs(self) -> int:
        """How many costs a pass reads in each problem."""
        return math.prod(self.shape)

    @property
    def has_gram(self) -> bool:
        """Whether `Kernel.gram` is cheap where there are few columns."""
        return self.has_blocks

    @property
    def layout(self) -> Shape | None:
        """The shape in which users give and get vectors, if it is not flat."""
        return None

    @property
    def is_better_transposed(self) -> bool:
        """Steps and derivatives work on the potential of the columns, so that should be shorter."""
        return self.shape[0] < self.shape[1]

    @property
    def held_shape(self) -> tuple[int, int]:
        """That of the part of `plan` which this process forms."""
        return self.shape

    def gathered(self, given: object) -> object:
        """An argument that users pass to a solution, as `convert` takes it."""
        return given

    def presented(self, x: Array, *, is_plan: bool = False) -> Array:
        """A result in the form in which users gave the cost."""
        return x

    def supported_on(self, a: Array, b: Array) -> Self:
        """The same cost for use with other weights."""
        return self

    def block(self, lo: int, hi: int) -> Array:
        """The rows from ``lo`` up to ``hi`` of a single problem, as a matrix."""
        like = next(leaves(self))
        lib = library(like)
        return self.submatrix(lib.arange(hi - lo, like) + lo, lib.arange(self.shape[1], like))

    def entries(self, rows: Array, columns: Array) -> Array:
        """The (..., k) costs of the pairs (rows, columns), from the diagonals of small blocks."""
        lib, pairs = library(rows), (rows[..., None], columns[..., None])
        return lib.stream_rows(_diagonal, pairs, self, int(lib.tile(rows) ** 0.5))[0][..., 0]

    @property
    def entry_error(self) -> float:
        """The share by which entries, if none is negative, may be off beyond a few ulps."""
        return 0.0

    @property
    def pass_error(self) -> float:
        """The share of its mass by which a plan's marginals may differ from those of the passes."""
        return 0.0

    def whole_rows(self, rows: Array) -> Array:
        """`submatrix` with all the columns."""
        lib, m = library(rows), self.shape[1]
        columns = lib.xp.broadcast_to(lib.arange(m, rows, rows.dtype), (*rows.shape[:-1], m))
        return self.submatrix(rows, columns)

    def minima(self, g: Array) -> Array:
        """The c-transform min_j (C_ij - g_j). A column with g = -inf takes no part."""
        return self.map_rows(_minima, shared=(g[..., None, :],))[..., 0]

    def partners(self, g: Array) -> Array:
        """The column at which each row takes its `minima`, or -1 if all are forbidden."""
        return self.map_rows(_partners, shared=(g[..., None, :],))[..., 0]

    def dearest(self, b: Array) -> Array:
        """Each row's largest finite cost among the columns with weight, or -inf."""
        return self.map_rows(_dearest, shared=(b[..., None, :],))[..., 0]

    def magnitudes(self, b: Array) -> Array:
        """Among those columns, (..., n, 2): a bound on finite |costs|, and 1 if any is +inf."""
        return self.map_rows(_magnitudes, shared=(b[..., None, :],))

    def heaviest(self, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False) -> Array:
        """For each row, the k columns with the least `shortfall`, in rising order of index."""

        def some(block: Array, F: Array, G: Array, bonus: Array) -> Array:
            lib = library(G)
            return lib.xp.sort(lib.smallest(shortfall(block, F, G, bonus, flipped), k), axis=-1)

        return self.map_rows(some, (F[..., None],), (G[..., None, :], bonus[..., None, :]))

    def drawn_columns(
        self, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
    ) -> Array:
        """For each of ``rows`` and its uniform number, a column with the odds K diag(v)."""
        lib = library(F)
        some = rows[..., None], lib.take(F, rows)[..., None], uniforms[..., None]
        shared = self, G[..., None, :], eps[..., None], v[..., None, :]
        return lib.stream_rows(_drawn, some, shared, self.shape[1])[0][..., 0]

    def kernel_at(self, costs: Callable[[Self], Array], F: Array, G: Array, eps: Array) -> Array:
        """The entries of `kernel` at the places where ``costs`` reads this cost."""
        return gibbs(costs(self), F, G, eps)

    def soft_minima(self, g: Array, b: Array, eps: Array) -> Array:
        """-eps log sum_j b_j exp((g_j - C_ij) / eps) for b of mass 1, exact at any eps.

        It is `soft_minimum` in three passes, of which a compiler keeps only one matrix at a time.
        """
        xp, shared = namespace(g), (g[..., None, :], b[..., None, :])
        means = self.reread(g[..., :1]).map_rows(_means, shared=shared)[..., 0]
        above = xp.minimum(means, self.minima(g + eps * xp.log(b)))
        rows, with_eps = (above[..., None],), (*shared, eps[..., None])
        sums = self.reread(g[..., :1] / eps).map_rows(_mean_excesses, rows, with_eps)
        return from_above(above, sums[..., 0], eps)

    def reread(self, number: Array) -> "Cost":
        """The same cost, for a pass that shares no matrix with those for other finite numbers."""
        return self

    @property
    def keeps_kernel(self) -> bool:
        """Whether a kernel holds arrays far larger than its potentials."""
        return True

    def forgetting_kernels(
        self, fn: Callable[[Inputs], tuple[Array, T]], inputs: Inputs
    ) -> tuple[Array, T]:
        """`Library.recomputed`, where a derivative would otherwise keep large kernels."""
        lib = library(next(leaves(self)))
        return lib.recomputed(fn, inputs) if self.keeps_kernel else fn(inputs)

    def row_scales(self, g: Array, eps: Array) -> Array:
        """An F that gives each row of the kernel a maximum, or a sum, of 1."""
        return self.minima(g)

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """diag(u) K diag(v), as a matrix."""
        return self.map_rows(_plan, *_by_axis(F, G, eps, u, v))

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        """The log of `plan`, without forming an entry that could underflow."""
        return self.map_rows(_log_plan, *_by_axis(F, G, eps, log_u, log_v))

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """The inner product of the cost with `plan`."""
        per_row = self.map_rows(_transport_cost, *_by_axis(F, G, eps, u, v))
        return namespace(u).sum(per_row, axis=-2)

    def linearised(
        self, F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Self], Array]:
        """A function of a nearby cost with the derivative of its inner product with `plan`."""
        return lambda near: -eps * library(u).dot(u, near.kernel(F, G, eps).rows(v))

    def bilinear(self, a: Array, b: Array) -> Array:
        """a @ C @ b for weights a and b. A forbidden pair counts only if both weights are there."""
        per_row = self.map_rows(_bilinear, (a[..., None],), (b[..., None, :],))
        return namespace(a).sum(per_row, axis=-2)

    def deviation(self, a: Array, b: Array) -> Array:
        """The standard deviation of the finite costs under a x b, for a and b of mass 1."""
        return deviation_by_rows(self.map_rows, a, b)

    def mean(self, a: Array, b: Array) -> Array:
        """Like `deviation`."""
        lib, plain = library(a), self.bilinear(a, b)
        return lib.when(
            ~lib.xp.all(plain < math.inf), lambda _: mean_by_rows(self.map_rows, a, b), plain
        )

    def largest(self, a: Array, b: Array) -> Array:
        """The largest finite cost between points that have weight."""
        return library(a).largest(namespace(a).where(a > 0, self.dearest(b), -math.inf))


def _diagonal(pairs: tuple[Array, Array], cost: Cost) -> tuple[Array, None]:
    block = cost.submatrix(pairs[0][..., 0], pairs[1][..., 0])
    return namespace(block).linalg.diagonal(block)[..., None], None


def _drawn(some: Arrays, shared: tuple[Cost, Array, Array, Array]) -> tuple[Array, None]:
    (rows, F, uniforms), (cost, G, eps, v) = some, shared
    kernel = cost.kernel_at(lambda cost: cost.whole_rows(rows[..., 0]), F, G, eps)
    return drawn(kernel * v, uniforms), None


def _by_axis(F: Array, G: Array, eps: Array, u: Array, v: Array) -> tuple[Arrays, Arrays]:
    return (F[..., None], u[..., None]), (G[..., None, :], v[..., None, :], eps[..., None])


def _minima(block: Array, g: Array) -> Array:
    return library(block).least(block - g)


def _partners(block: Array, g: Array) -> Array:
    xp, reduced = namespace(block), block - g
    allowed = xp.min(reduced, axis=-1, keepdims=True) < math.inf
    return xp.where(allowed, xp.argmin(reduced, axis=-1, keepdims=True), -1)


def _dearest(block: Array, b: Array) -> Array:
    lib = library(block)
    return lib.largest(lib.xp.where(lib.xp.isfinite(block) & (b > 0), block, -lib.xp.inf))


def _magnitudes(block: Array, b: Array) -> Array:
    lib = library(block)
    xp = lib.xp
    block = xp.where(b > 0, xp.abs(block), 0.0)
    forbidden = block == xp.inf
    parts = xp.where(forbidden, 0.0, block), xp.astype(forbidden, block.dtype)
    return xp.concat([lib.largest(part) for part in parts], axis=-1)


def _means(block: Array, g: Array, b: Array) -> Array:
    return library(b).matmul(namespace(b).where(b > 0, block - g, 0.0), b.mT)


def _mean_excesses(block: Array, above: Array, g: Array, b: Array, eps: Array) -> Array:
    return library(b).matmul(excesses(block - g, above, b, eps), b.mT)


def _plan(block: Array, F: Array, u: Array, G: Array, v: Array, eps: Array) -> Array:
    return gibbs(block, F, G, eps) * v * u


def _log_plan(block: Array, F: Array, log_u: Array, G: Array, log_v: Array, eps: Array) -> Array:
    xp, excess = namespace(block), (G - block) + F
    empty = (excess == -math.inf) | (log_u == -math.inf) | (log_v == -math.inf)
    # A failure's NaN stays, and no infinity meets the derivative for eps.
    logs = xp.where(empty, 0.0, excess) / eps + log_v + log_u
    return xp.where(empty & ~xp.isnan(logs), -math.inf, logs)


def _transport_cost(block: Array, F: Array, u: Array, G: Array, v: Array, eps: Array) -> Array:
    lib = library(block)
    kernel = gibbs(block, F, G, eps)
    # Masking, not just 0 x C, keeps infinite and huge costs out of the derivatives as well.
    return lib.dot(kernel * v * u, lib.xp.where(kernel == 0, 0.0, block))


def _bilinear(block: Array, a: Array, b: Array) -> Array:
    lib = library(block)
    return a * lib.xp.where(a == 0, 0.0, lib.dot(lib.xp.where(b == 0, 0.0, block), b))
