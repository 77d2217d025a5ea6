"""What the Sinkhorn loop and its plan ask of a cost.

All else is a free function over this interface, for which a cost may register a cheaper form:
reading a few entries (`entries`), the units of eps (`statistics`), what certificates need
(`extremes`), and an accurate soft minimum (`softmin`).
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self, TypeAlias

from .._arrays import Array, Record, library, namespace
from .kernel import Kernel, gibbs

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
