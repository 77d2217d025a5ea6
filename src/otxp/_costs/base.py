"""What a solver may ask of a cost.

Batch axes lead every array. A vector on rows is (..., n), one on columns is (..., m), and a
number per problem, such as ``eps``, is (..., 1).
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from .._arrays import Array, Record, library, namespace
from .._core.softmin import soft_minimum
from .pooling import Pooling


def reach(like: Array) -> float:
    """How far, in units of eps, potentials may move from those that a kernel was built on.

    A kernel spans exp(-4 reach) to exp(4 reach). Scaled by exp(reach) and by weights, its entries
    are still normal numbers: subnormal ones are many times slower on x86.
    """
    return 15.0 if like.dtype == namespace(like).float32 else 100.0


def gibbs(cost: Array, f: Array, g: Array, eps: Array) -> Array:
    """exp((f + g - cost) / eps) for broadcastable arguments, exactly 0 below the kernel's span."""
    lib = library(cost)
    bound = 4 * reach(cost) * lib.constant(eps)
    # Always in this order: at small eps, another rounding would be another kernel.
    excess = (g - cost) + f
    # Clipping before the division keeps infinite costs out of the derivative for eps.
    entries = lib.xp.exp(lib.clip(excess, -bound, bound) * (1 / eps))
    return lib.xp.where(excess <= -bound, 0.0, entries)


class Kernel(Record):
    """The matrix K = exp((f + g - C) / eps), as a linear map."""

    def times(self, v: Array) -> Array:
        """K @ v, for v of shape (..., m, k)."""
        raise NotImplementedError

    def transposed_times(self, u: Array) -> Array:
        """K.T @ u, for u of shape (..., n, k)."""
        raise NotImplementedError

    def rows(self, v: Array) -> Array:
        """K @ v, for a vector."""
        return self.times(v[..., None])[..., 0]

    def columns(self, u: Array) -> Array:
        """K.T @ u, for a vector."""
        return self.transposed_times(u[..., None])[..., 0]

    def gram(self, left: Array, right: Array) -> Array:
        """W.T @ W for W = diag(left) K diag(right), which has no entry above 1."""
        raise NotImplementedError

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        """The diagonal of `gram`."""
        raise NotImplementedError

    def through(self, weights: Array, v: Array) -> Array:
        """K.T @ (weights * (K @ v)), for vectors."""
        return self.columns(weights * self.rows(v))

    def sweep(self, v: Array, weigh: "Weigh") -> tuple[Array, Array]:
        """Return s = K @ v and K.T @ weigh(s): a pair of passes, which a cost may fuse."""
        s = self.rows(v)
        return s, self.columns(weigh(s))


def over(x: Array, divisor: Array) -> Array:
    """x / divisor, where a divisor of 0, the sum over an empty row, is taken for 1."""
    return x / namespace(divisor).where(divisor == 0, 1.0, divisor)


class Weigh(Record):
    """The map s -> weights / s**power, where no power stands for 1."""

    weights: Array
    power: Array | None

    def __call__(self, s: Array) -> Array:
        return over(self.weights, s if self.power is None else s**self.power)


class Cost(Record):
    """An n x m cost for each problem of a batch. Entries are finite or +inf."""

    # Whether blocks of the matrix are the cheap way to read it, as `Kernel.gram` needs.
    has_blocks: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        raise NotImplementedError

    @property
    def transposed(self) -> "Cost":
        raise NotImplementedError

    @property
    def may_forbid(self) -> bool:
        """Whether an entry can be +inf."""
        return True

    @property
    def layout(self) -> tuple[int, ...] | None:
        """The shape in which users give and get vectors, if it is not flat."""
        return None

    def supported_on(self, a: Array, b: Array) -> "Cost":
        """The same cost for use with other weights."""
        return self

    @property
    def coarse_stride(self) -> int | None:
        """The stride of a sample of points that is worth solving first, if there is one."""
        return None

    def every(self, stride: int) -> "Cost":
        """The cost from a sample of the rows."""
        raise NotImplementedError

    @property
    def pooling(self) -> Pooling | None:
        """A coarser support that is worth solving on first, if there is one."""
        return None

    def map_rows(self, fn: Callable[..., Array], rows: Any = (), shared: Any = ()) -> Array:
        """``fn(block, *rows, *shared)`` over blocks of rows, joined along axis -2.

        ``rows`` are cut along axis -2 as the cost is. ``fn`` must not close over arrays.
        """
        raise NotImplementedError

    def block(self, lo: int, hi: int) -> Array:
        """The rows from ``lo`` up to ``hi``, as a matrix."""
        raise NotImplementedError

    def submatrix(self, rows: Array, columns: Array) -> Array:
        """The (..., k, l) costs between the rows (..., k) and the columns (..., l)."""
        raise NotImplementedError

    def entries(self, rows: Array, columns: Array) -> Array:
        """The (..., k) costs of the pairs (rows, columns)."""
        raise NotImplementedError

    def kernel(self, f: Array, g: Array, eps: Array) -> Kernel:
        raise NotImplementedError

    def minima(self, g: Array) -> Array:
        """The c-transform min_j (C_ij - g_j). A column with g = -inf takes no part."""
        return self.map_rows(_minima, shared=(g[..., None, :],))[..., 0]

    def soft_minima(self, g: Array, b: Array, eps: Array) -> Array:
        """-eps log sum_j b_j exp((g_j - C_ij) / eps) for b of mass 1, exact at any eps."""
        shared = g[..., None, :], b[..., None, :], eps[..., None]
        return self.map_rows(_soft_minima, shared=shared)[..., 0]

    def row_scales(self, g: Array, eps: Array) -> Array:
        """An f that gives each row of the kernel a maximum, or a sum, of 1."""
        return self.minima(g)

    def plan(self, f: Array, g: Array, eps: Array, u: Array, v: Array) -> Array:
        """diag(u) K diag(v), as a matrix."""
        return self.map_rows(_plan, *_by_axis(f, g, eps, u, v))

    def transport_cost(self, f: Array, g: Array, eps: Array, u: Array, v: Array) -> Array:
        """The inner product of the cost with `plan`."""
        per_row = self.map_rows(_transport_cost, *_by_axis(f, g, eps, u, v))
        return namespace(u).sum(per_row, axis=-2)

    def linearised(
        self, f: Array, g: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Any], Array]:
        """A function of a nearby cost with the derivative of its inner product with `plan`."""
        return lambda near: -eps * library(u).dot(u, near.kernel(f, g, eps).rows(v))

    def bilinear(self, a: Array, b: Array) -> Array:
        """a @ C @ b for weights a and b. A forbidden pair counts only if both weights are there."""
        per_row = self.map_rows(_bilinear, (a[..., None],), (b[..., None, :],))
        return namespace(a).sum(per_row, axis=-2)

    def deviation(self, a: Array, b: Array) -> Array:
        """The standard deviation of the finite costs under a x b, for a and b of mass 1."""
        lib = library(a)
        mean = lib.dot(a, self.map_rows(_row_means, shared=(b[..., None],))[..., 0])
        sums = self.map_rows(_offset_sums, shared=(b[..., None], mean[..., None]))
        offset, square = lib.dot(a, sums[..., 0]), lib.dot(a, sums[..., 1])
        # Plain sums fail on infinite or huge costs, and on a spread within the mean's rounding.
        plain = (square < math.inf) & (square > 2 * offset**2 + smallest_factor(a))
        deviation = lib.xp.sqrt(square - offset**2)
        return lib.when(~lib.xp.all(plain), lambda _: self._careful_deviation(a, b), deviation)

    def _careful_deviation(self, a: Array, b: Array) -> Array:
        lib = library(a)
        xp = lib.xp
        moments = self.map_rows(_moments, shared=(b[..., None, :],))
        mass, mean, spread = a * moments[..., 0], moments[..., 1], moments[..., 2]
        mass = mass / lib.total(mass)
        # Offsets from one row's mean, so that a constant cost has no spread from rounding.
        mean = mean - xp.take_along_axis(mean, xp.argmax(mass, axis=-1, keepdims=True), axis=-1)
        mean = xp.where(mass > 0, mean, 0.0)
        return root_mean_square(mass, xp.hypot(mean - lib.dot(mass, mean), spread))


def smallest_factor(like: Array) -> float:
    """A number whose square is safely normal."""
    return 10 * math.sqrt(namespace(like).finfo(like.dtype).smallest_normal)


def _scaled(block: Array, left: Array, right: Array) -> Array:
    """The W of `Kernel.gram` for a block of the kernel, with ``left`` as a column."""
    return library(block).at_least(block * right[..., None, :] * left, smallest_factor(block))


def gram_of(block: Array, left: Array, right: Array) -> Array:
    w = _scaled(block, left, right)
    return library(w).matmul(w.mT, w)


def gram_diagonal_of(block: Array, left: Array, right: Array) -> Array:
    w = _scaled(block, left, right)
    return namespace(w).sum(w * w, axis=-2)


def root_mean_square(weights: Array, x: Array) -> Array:
    """Along the last axis, without squaring anything large or looking at zero weights."""
    lib = library(x)
    x = lib.xp.where(weights > 0, lib.xp.abs(x), 0.0)
    largest = lib.largest(x)
    x = x / lib.xp.where(largest > 0, largest, 1.0)
    return largest * lib.xp.sqrt(lib.dot(weights, x * x))


def _by_axis(f: Array, g: Array, eps: Array, u: Array, v: Array) -> tuple[Any, Any]:
    return (f[..., None], u[..., None]), (g[..., None, :], v[..., None, :], eps[..., None])


def _minima(block: Array, g: Array) -> Array:
    return namespace(block).min(block - g, axis=-1, keepdims=True)


def _soft_minima(block: Array, g: Array, b: Array, eps: Array) -> Array:
    return soft_minimum(block - g, b, eps)


def _plan(block: Array, f: Array, u: Array, g: Array, v: Array, eps: Array) -> Array:
    return gibbs(block, f, g, eps) * v * u


def _transport_cost(block: Array, f: Array, u: Array, g: Array, v: Array, eps: Array) -> Array:
    lib = library(block)
    kernel = gibbs(block, f, g, eps)
    # Masking, not just 0 x C, keeps infinite and huge costs out of the derivatives as well.
    return lib.dot(kernel * v * u, lib.xp.where(kernel == 0, 0.0, block))


def _bilinear(block: Array, a: Array, b: Array) -> Array:
    lib = library(block)
    return a * lib.xp.where(a == 0, 0.0, lib.dot(lib.xp.where(b == 0, 0.0, block), b))


def _row_means(block: Array, b: Array) -> Array:
    return library(block).matmul(block, b)


def _offset_sums(block: Array, b: Array, mean: Array) -> Array:
    offsets = block - mean
    return namespace(b).concat([_row_means(x, b) for x in (offsets, offsets * offsets)], axis=-1)


def _moments(block: Array, b: Array) -> Array:
    """Each row's weight on finite costs, and their mean and standard deviation."""
    lib = library(block)
    xp = lib.xp
    weights = xp.where(xp.isfinite(block), b, 0.0)
    mass = lib.total(weights)
    weights = weights / xp.where(mass > 0, mass, 1.0)
    pivot = xp.take_along_axis(block, xp.argmax(weights, axis=-1, keepdims=True), axis=-1)
    offsets = xp.where(weights > 0, block - pivot, 0.0)
    mean = lib.dot(weights, offsets)
    return xp.concat([mass, pivot + mean, root_mean_square(weights, offsets - mean)], axis=-1)
