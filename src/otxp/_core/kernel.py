"""The Gibbs kernel of a cost, which is all that the Sinkhorn iteration multiplies by."""

import math
from abc import abstractmethod

from .._arrays import Array, Record, library, namespace


def reach(like: Array) -> float:
    """How far, in units of eps, potentials may move from those that a kernel was built on.

    A kernel spans exp(-4 reach) to exp(4 reach). Scaled by exp(reach) and by weights, its entries
    are still normal numbers: subnormal ones are many times slower on x86.
    """
    return 15.0 if like.dtype == namespace(like).float32 else 100.0


def gibbs(cost: Array, F: Array, G: Array, eps: Array) -> Array:
    """exp((F + G - cost) / eps) and exactly 0 below the kernel's span. G - cost has its shape."""
    lib = library(cost)
    span = 4 * reach(cost)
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


def shortfall(cost: Array, F: Array, G: Array, bonus: Array, flipped: bool) -> Array:
    """-eps log(K diag(v)) for the ``bonus`` eps log v, rounded as the kernel was, if transposed."""
    return ((cost - F) - G if flipped else (cost - G) - F) - bonus


def smallest_factor(like: Array) -> float:
    """A number whose square is safely normal."""
    return 1e-18 if like.dtype == namespace(like).float32 else 1e-153


def over(x: Array | float, divisor: Array) -> Array:
    """x / divisor, where a divisor of 0, the sum over an empty row, is taken for 1."""
    return x / namespace(divisor).where(divisor == 0, 1.0, divisor)


def root(x: Array) -> Array:
    """The square root, whose derivative at 0 is taken for 0."""
    xp = namespace(x)
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


def log_of_positive(x: Array) -> Array:
    """log x, or 0 for the sum over an empty row."""
    xp = namespace(x)
    return xp.log(xp.where(x == 0, 1.0, x))


def log_of_masses(x: Array) -> Array:
    """log x, whose derivative at 0 is taken for 0."""
    return namespace(x).where(x == 0, -math.inf, log_of_positive(x))


class Weigh(Record):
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

    def sweep(self, v: Array, weigh: Weigh) -> tuple[Array, Array]:
        """Return s = K @ v and K.T @ weigh(s): a pair of passes, which a cost may fuse."""
        s = self.rows(v)
        return s, self.columns(weigh(s))

    def iterate(self, y: Array, rows: Weigh, columns: Weigh, *, count: int) -> Array:
        """y and the ``count`` Sinkhorn iterations that follow it, as (..., count + 1, m).

        Each is y = b / (K.T (a / (K v))), where v is y to the power of the columns.
        """
        b, ys = Weigh(columns.weights), [y]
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
