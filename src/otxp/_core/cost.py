"""The two interfaces through which the solver sees a cost: `Cost`, and its Gibbs `Kernel`.

The kernel is K = exp((F + G - C) / eps). The potentials F and G are absorbed into it (Schmitzer,
2019), so that its entries neither overflow nor underflow. A plan is then diag(u) K diag(v), and a
Sinkhorn iteration takes two products with K. Each product is called a pass.

What only some callers need of a cost is a free function over this interface, for which a class may
register a cheaper version. `soft_minima` is one; the others are in `entries` and `statistics`.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

from .._backend import Array, Record, eye, library, may_differentiate, namespace
from .arithmetic import corrected_bound, smallest_factor, terms_less_one

Arrays: TypeAlias = tuple[Array, ...]


def absorption_threshold(like: Array) -> float:
    """How far, in units of eps, potentials may move before the kernel must absorb them again.

    With t for this threshold, a kernel's entries are 0 or lie between exp(-4 t) and exp(4 t).
    Scaled by exp(t) and by weights, they are still normal numbers of the dtype. That matters
    because subnormal numbers are many times slower on x86.
    """
    return 15.0 if like.dtype == namespace(like).float32 else 100.0


def gibbs(cost: Array, F: Array, G: Array, eps: Array) -> Array:
    """exp((F + G - cost) / eps), but exactly 0 where that is below the range of a kernel.

    The arguments broadcast, and ``G - cost`` must have the shape of the result.
    """
    lib = library(cost)
    span = 4 * absorption_threshold(cost)
    # Every caller must round the exponent in this order. At a small eps, another order would give a
    # visibly different kernel from the one that the solver has measured.
    excess = G - cost
    if may_differentiate((excess, F, eps)):
        # Clipping before the division keeps infinite costs out of the derivative with respect to
        # eps.
        excess, bound = excess + F, span * lib.constant(eps)
        entries = lib.xp.exp(lib.clip(excess, -bound, bound) * (1 / eps))
        return lib.xp.where(excess <= -bound, 0.0, entries)
    excess += F
    excess *= 1 / eps
    entries = lib.bounded_exp(excess, span)
    # The clipped entries become negative and then 0, which is faster than selecting them.
    entries -= 1.01 * math.exp(-span)
    return lib.at_least(entries, 0.0)


def reduced_cost(cost: Array, F: Array, G: Array, bonus: Array, flipped: bool) -> Array:
    """-eps log(K diag(v)), where ``bonus`` is eps log v: least where a row has the most mass.

    It is rounded in the order that `gibbs` used, which is the other one if the cost is ``flipped``.
    """
    return ((cost - F) - G if flipped else (cost - G) - F) - bonus


class ProxDiv(Record):
    """The update of a Sinkhorn factor from the kernel's sums s: weights / s**power.

    The name is that of Chizat et al. (2018). The power is rho / (rho + eps) on a side with a KL
    penalty, and None, which stands for 1, on a side that is held exactly.
    """

    weights: Array
    power: Array | None = None

    def __call__(self, s: Array) -> Array:
        s = library(s).at_least(s, smallest_factor(s))  # Only the sum over an empty row is less.
        return self.weights / self.raised(s)

    def raised(self, x: Array) -> Array:
        return x if self.power is None else x**self.power


class Kernel(Record):
    """The matrix K = exp((F + G - C) / eps), as a linear map.

    A subclass supplies the two products. It may override the other methods, to compute each entry
    of K once where they would use it twice.
    """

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
        """K @ v, where v need not be 0 at the columns of zero weight, which `rows` may skip."""
        return self.rows(v)

    def columns(self, u: Array) -> Array:
        """K.T @ u, for a vector."""
        return self.transposed_times(u[..., None])[..., 0]

    def through(self, weights: Array, v: Array) -> Array:
        """K.T @ (weights * (K @ v)), for vectors."""
        return self.columns(weights * self.rows(v))

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        """s = K @ v and K.T @ proxdiv(s): the two passes of one Sinkhorn iteration."""
        s = self.rows(v)
        return s, self.columns(proxdiv(s))

    def iterate(self, y: Array, rows: ProxDiv, columns: ProxDiv, *, count: int) -> Array:
        """y and the ``count`` Sinkhorn iterations that follow it, as (..., count + 1, m).

        Each computes v = y ** columns.power, and then the next y = b / (K.T @ rows(K @ v)).
        """
        b, ys = ProxDiv(columns.weights), [y]
        for _ in range(count):
            ys.append(b(self.sweep(columns.raised(ys[-1]), rows)[1]))
        return library(y).stack(ys, axis=-2)

    def gram(self, left: Array, right: Array) -> Array:
        """W.T @ W for W = diag(left) K diag(right). No entry of W may be above 1."""
        return gram_of(self._matrix(right), left[..., None], right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        """The diagonal of `gram`."""
        return gram_diagonal_of(self._matrix(right), left[..., None], right)

    def _matrix(self, like: Array) -> Array:
        """All of K, given a vector on its columns."""
        lib, m = library(like), like.shape[-1]
        return self.times(lib.xp.broadcast_to(eye(m, like), (*like.shape, m)))


def _scaled(block: Array, left: Array, right: Array) -> Array:
    """The W of `Kernel.gram` for a block of rows, floored so that no product is subnormal."""
    return library(block).at_least(block * right[..., None, :] * left, smallest_factor(block))


def gram_of(block: Array, left: Array, right: Array) -> Array:
    """`Kernel.gram` for a block of K's rows, with ``left`` as a column (..., k, 1)."""
    w = _scaled(block, left, right)
    return library(w).matmul(w.mT, w)


def gram_diagonal_of(block: Array, left: Array, right: Array) -> Array:
    """The diagonal of `gram_of`."""
    w = _scaled(block, left, right)
    return namespace(w).sum(w * w, axis=-2)


class Cost(Record):
    """An n x m cost for each problem of a batch. Its entries are finite or +inf.

    A subclass supplies the five abstract members, and overrides any other for which it has a
    cheaper way. A cost that is not stored subclasses `Computed`, which needs only three.
    """

    # Whether a pass computes the entries of the kernel, block by block. Then the solver and the
    # plan round them alike. A grid and a lattice take their sums without ever computing an entry.
    has_blocks: ClassVar[bool] = True
    # Whether a kernel holds arrays far larger than its potentials, which a derivative should not
    # keep.
    keeps_kernel: ClassVar[bool] = True
    # Whether `row_scales` is the soft minimum itself, so that no kernel is needed to find that.
    has_soft_scales: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """(n, m), without the batch axes."""

    @property
    @abstractmethod
    def transposed(self) -> Self:
        """The same cost with rows and columns exchanged. It copies nothing."""

    @abstractmethod
    def submatrix(self, rows: Array, columns: Array) -> Array:
        """The (..., k, l) costs between the rows (..., k) and the columns (..., l)."""

    @abstractmethod
    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        """``fn(block, *rows, *shared)`` for each block of rows, joined along axis -2.

        The arrays ``rows`` are cut along axis -2 as the cost is, and ``shared`` are passed whole.
        ``fn`` must not close over arrays, since derivatives would not see them.
        """

    @abstractmethod
    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        """exp((F + G - C) / eps), for F of shape (..., n), G (..., m) and eps (..., 1)."""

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
        """By what share of its mass a plan's true marginals may differ from those of the passes."""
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
        """A function of a cost whose derivative, at this cost, is that of <cost, plan>.

        The plan is held fixed. By the envelope theorem, that is how the optimal value moves with
        the cost. What the function evaluates to does not matter.
        """
        return lambda near: -eps * library(u).dot(u, near.kernel(F, G, eps).rows(v))


def _by_axis(F: Array, G: Array, eps: Array, u: Array, v: Array) -> tuple[Arrays, Arrays]:
    """The ``rows`` and ``shared`` arguments of `Cost.map_rows` for a plan."""
    return (F[..., None], u[..., None]), (G[..., None, :], v[..., None, :], eps[..., None])


def _minima(block: Array, g: Array) -> Array:
    return library(block).least(block - g)


def _plan(block: Array, F: Array, u: Array, G: Array, v: Array, eps: Array) -> Array:
    return gibbs(block, F, G, eps) * v * u


def _log_plan(block: Array, F: Array, log_u: Array, G: Array, log_v: Array, eps: Array) -> Array:
    xp, excess = namespace(block), (G - block) + F
    empty = (excess == -math.inf) | (log_u == -math.inf) | (log_v == -math.inf)
    # Infinities are kept out of the division, whose derivative with respect to eps would be NaN.
    # But a NaN that marks a failed solve stays in the result.
    logs = xp.where(empty, 0.0, excess) / eps + log_v + log_u
    return xp.where(empty & ~xp.isnan(logs), -math.inf, logs)


def _transport_cost(block: Array, F: Array, u: Array, G: Array, v: Array, eps: Array) -> Array:
    lib = library(block)
    kernel = gibbs(block, F, G, eps)
    # Costs that carry no mass are masked. Multiplying by 0 would let infinite and huge ones into
    # the value or its derivatives.
    return lib.dot(kernel * v * u, lib.xp.where(kernel == 0, 0.0, block))


@functools.singledispatch
def soft_minima(cost: Cost, g: Array, b: Array, eps: Array) -> Array:
    """-eps log sum_j b_j exp((g_j - C_ij) / eps) for b of mass 1, accurate at any eps.

    It is slower than a product with a kernel, whose entries all round to 1 at a huge eps.
    """
    return in_three_passes((cost, cost, cost), g, b, eps)


def in_three_passes(copies: tuple[Cost, Cost, Cost], g: Array, b: Array, eps: Array) -> Array:
    """`soft_minimum` of each row: two passes for its upper bound, and one for the correction.

    Each pass reads its own copy of the cost. `Dense.reread` says why copies may differ.
    """
    xp, shared = namespace(g), (g[..., None, :], b[..., None, :])
    means = copies[0].map_rows(_means, shared=shared)[..., 0]
    above = xp.minimum(means, copies[1].minima(g + eps * xp.log(b)))
    sums = copies[2].map_rows(_mean_terms, (above[..., None],), (*shared, eps[..., None]))
    return corrected_bound(above, sums[..., 0], eps)


def _means(block: Array, g: Array, b: Array) -> Array:
    return library(b).matmul(namespace(b).where(b > 0, block - g, 0.0), b.mT)


def _mean_terms(block: Array, above: Array, g: Array, b: Array, eps: Array) -> Array:
    return library(b).matmul(terms_less_one(block - g, above, b, eps), b.mT)
