"""The soft minimum of a vector or of a cost's rows, losing no digits at any temperature."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

from .._backend import Array, Record, library, namespace
from .arithmetic import excesses, from_above, smallest_factor

# The Gibbs kernel of a cost, which is all that the Sinkhorn iteration multiplies by.


def absorption_threshold(like: Array) -> float:
    """How far, in units of eps, potentials may move from those that a kernel was built on.

    A kernel spans exp(-4 reach) to exp(4 reach). Scaled by exp(reach) and by weights, its entries
    are still normal numbers: subnormal ones are many times slower on x86.
    """
    return 15.0 if like.dtype == namespace(like).float32 else 100.0


def gibbs(cost: Array, F: Array, G: Array, eps: Array) -> Array:
    """exp((F + G - cost) / eps) and exactly 0 below the kernel's span. G - cost has its shape."""
    lib = library(cost)
    span = 4 * absorption_threshold(cost)
    # Always in this order: at small eps, another rounding would be another kernel.
    excess = G - cost
    if lib.may_differentiate((excess, F, eps)):
        # Clipping before the division keeps infinite costs out of the derivative for eps.
        excess, bound = excess + F, span * lib.constant(eps)
        entries = lib.xp.exp(lib.clip(excess, -bound, bound) * (1 / eps))
        return lib.xp.where(excess <= -bound, 0.0, entries)
    excess += F
    excess *= 1 / eps
    entries = lib.bounded_exp(excess, span)
    entries -= 1.01 * math.exp(-span)  # With the bound, a quicker way to 0 than a selection.
    return lib.at_least(entries, 0.0)


def reduced_cost(cost: Array, F: Array, G: Array, bonus: Array, flipped: bool) -> Array:
    """-eps log(K diag(v)) for the ``bonus`` eps log v, rounded as the kernel was, if transposed."""
    return ((cost - F) - G if flipped else (cost - G) - F) - bonus


class ProxDiv(Record):
    """The map from a kernel's sums s to weights / s**power, where no power stands for 1."""

    weights: Array
    power: Array | None = None

    def __call__(self, s: Array) -> Array:
        s = library(s).at_least(s, smallest_factor(s))  # Only the sum over an empty row is less.
        return self.weights / self.raised(s)

    def raised(self, x: Array) -> Array:
        return x if self.power is None else x**self.power


class Kernel(Record):
    """The matrix K = exp((F + G - C) / eps), as a linear map. Only two products are required."""

    @abstractmethod
    def times(self, v: Array) -> Array:
        """K @ v, for v of shape (..., m, k)."""

    @abstractmethod
    def transposed_times(self, u: Array) -> Array:
        """K.T @ u, for u of shape (..., n, k)."""

    def rows(self, v: Array) -> Array:
        """K @ v, for a vector."""
        return self.times(v[..., None])[..., 0]

    def rows_of_any(self, v: Array) -> Array:
        """`rows`, for a v that is not 0 at the columns of zero weight. A kernel may skip those."""
        return self.rows(v)

    def columns(self, u: Array) -> Array:
        """K.T @ u, for a vector."""
        return self.transposed_times(u[..., None])[..., 0]

    def through(self, weights: Array, v: Array) -> Array:
        """K.T @ (weights * (K @ v)), for vectors."""
        return self.columns(weights * self.rows(v))

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        """Return s = K @ v and K.T @ weigh(s): a pair of passes, which a cost may fuse."""
        s = self.rows(v)
        return s, self.columns(proxdiv(s))

    def iterate(self, y: Array, rows: ProxDiv, columns: ProxDiv, *, count: int) -> Array:
        """y and the ``count`` Sinkhorn iterations that follow it, as (..., count + 1, m).

        Each is y = b / (K.T (a / (K v))), where v is y to the power of the columns.
        """
        b, ys = ProxDiv(columns.weights), [y]
        for _ in range(count):
            ys.append(b(self.sweep(columns.raised(ys[-1]), rows)[1]))
        return namespace(y).stack(ys, axis=-2)

    def gram(self, left: Array, right: Array) -> Array:
        """W.T @ W for W = diag(left) K diag(right), which has no entry above 1."""
        return gram_of(self._matrix(right), left[..., None], right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        """The diagonal of `gram`."""
        return gram_diagonal_of(self._matrix(right), left[..., None], right)

    def _matrix(self, like: Array) -> Array:
        lib, m = library(like), like.shape[-1]
        return self.times(lib.xp.broadcast_to(lib.identity(m, like), (*like.shape, m)))


def _scaled(block: Array, left: Array, right: Array) -> Array:
    """The W of `Kernel.gram` for a block of the kernel, with ``left`` as a column."""
    return library(block).at_least(block * right[..., None, :] * left, smallest_factor(block))


def gram_of(block: Array, left: Array, right: Array) -> Array:
    w = _scaled(block, left, right)
    return library(w).matmul(w.mT, w)


def gram_diagonal_of(block: Array, left: Array, right: Array) -> Array:
    w = _scaled(block, left, right)
    return namespace(w).sum(w * w, axis=-2)


# What the Sinkhorn loop and its plan ask of a cost.
#
# All else is a free function over this interface, for which a cost may register a cheaper form:
# reading a few entries (`entries`), the units of eps (`statistics`), what certificates need
# (`extremes`), and an accurate soft minimum (`softmin`).

Arrays: TypeAlias = tuple[Array, ...]


class Cost(Record):
    """An n x m cost for each problem of a batch. Entries are finite or +inf.

    Five methods are required, and the rest are derived from them. A subclass overrides those for
    which it has a cheaper way. `Computed` derives two more, for a cost that is not stored.
    """

    # Whether a pass forms the kernel's entries, so that all passes round them alike.
    has_blocks: ClassVar[bool] = True
    # Whether a kernel holds arrays far larger than its potentials.
    keeps_kernel: ClassVar[bool] = True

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
    def pairs(self) -> int:
        """How many costs a pass reads in each problem."""
        return math.prod(self.shape)

    @property
    def has_gram(self) -> bool:
        """Whether `Kernel.gram` is cheap where there are few columns."""
        return self.has_blocks

    @property
    def pass_error(self) -> float:
        """The share of its mass by which a plan's marginals may differ from those of the passes."""
        return 0.0

    def minima(self, g: Array) -> Array:
        """The c-transform min_j (C_ij - g_j). A column with g = -inf takes no part."""
        return self.map_rows(_minima, shared=(g[..., None, :],))[..., 0]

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


def _by_axis(F: Array, G: Array, eps: Array, u: Array, v: Array) -> tuple[Arrays, Arrays]:
    return (F[..., None], u[..., None]), (G[..., None, :], v[..., None, :], eps[..., None])


def _minima(block: Array, g: Array) -> Array:
    return library(block).least(block - g)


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


@functools.singledispatch
def soft_minima(cost: Cost, g: Array, b: Array, eps: Array) -> Array:
    """-eps log sum_j b_j exp((g_j - C_ij) / eps) for b of mass 1, exact at any eps."""
    return in_three_passes((cost, cost, cost), g, b, eps)


def in_three_passes(copies: tuple[Cost, Cost, Cost], g: Array, b: Array, eps: Array) -> Array:
    """`soft_minimum` of each row. Each pass reads its own copy of the cost."""
    xp, shared = namespace(g), (g[..., None, :], b[..., None, :])
    means = copies[0].map_rows(_means, shared=shared)[..., 0]
    above = xp.minimum(means, copies[1].minima(g + eps * xp.log(b)))
    sums = copies[2].map_rows(_mean_excesses, (above[..., None],), (*shared, eps[..., None]))
    return from_above(above, sums[..., 0], eps)


def _means(block: Array, g: Array, b: Array) -> Array:
    return library(b).matmul(namespace(b).where(b > 0, block - g, 0.0), b.mT)


def _mean_excesses(block: Array, above: Array, g: Array, b: Array, eps: Array) -> Array:
    return library(b).matmul(excesses(block - g, above, b, eps), b.mT)
