"""A cost that is stored as a matrix. Its kernel is stored too, so a pass is one product.

The file ends with the derivatives of the kernel and the plan. They are written by hand, since
following the formulas would take a dozen passes over the matrix where a few are enough.
"""

import math
from collections.abc import Callable
from typing import TypeAlias, cast

from .._backend import (
    Array,
    Local,
    Shortcut,
    entries_at,
    library,
    matvec,
    namespace,
    replace,
    rows_at,
    vecmat,
)
from .._compiled import FEWEST_TO_COMPILE, run_compiled, run_detached
from .._core.arithmetic import smallest_factor
from .._core.cost import (
    Arrays,
    Cost,
    Kernel,
    ProxDiv,
    absorption_threshold,
    gibbs,
    gram_diagonal_of,
    gram_of,
    in_three_passes,
    soft_minima,
)
from .._core.entries import pair_costs, row_range, whole_rows
from .._core.statistics import entry_error

# A float32 sum over the rows of a tall matrix is split into runs of this length. Libraries add the
# rows one by one, and the rounding of a much longer sum would come near the default tol.
LONG_SUM = 4096


def _compiled(name: str, matrix: Array, *vectors: Array | None, **options: object) -> Array | None:
    """The result of the compiled pass ``name`` over ``matrix``, or None if there is none for it."""
    size = math.prod(matrix.shape)
    found = run_compiled(name, matrix, *vectors, entries=size, least=FEWEST_TO_COMPILE, **options)  # type: ignore[arg-type]
    return cast(Array | None, found)


class Matrix(Kernel):
    """A kernel that is stored."""

    matrix: Array

    def times(self, v: Array) -> Array:
        return library(v).matmul(self.matrix, v)

    def transposed_times(self, u: Array) -> Array:
        lib, (n, m) = library(u), self.matrix.shape[-2:]
        if n < 2 * LONG_SUM or n < 8 * m or u.dtype != lib.xp.float32:
            return lib.matmul(u.mT, self.matrix).mT
        if not lib.is_tracked((self, u)):
            return _product_in_runs(u, self.matrix).mT
        # The value comes from the runs and the derivative from the plain product. Differentiating
        # the runs would give each slice a gradient as large as the whole matrix.
        plain = lib.matmul(u.mT, self.matrix)
        accurate = _product_in_runs(*lib.constant((u, self.matrix)))
        return (accurate + (plain - lib.constant(plain))).mT

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        vectors = v, proxdiv.weights, proxdiv.power
        found = _compiled("dense.sweep", self.matrix, *vectors, floor=smallest_factor(v))
        return super().sweep(v, proxdiv) if found is None else (found[0], found[1])

    def iterate(self, y: Array, rows: ProxDiv, columns: ProxDiv, *, count: int) -> Array:
        """A tiny number is added to each entry, so no sum is 0 and no division needs a guard."""
        vectors = y, rows.weights, columns.weights, rows.power, columns.power
        floor = smallest_factor(y)
        found = _compiled("dense.iterate", self.matrix, *vectors, count=count, floor=floor)
        if found is not None:
            return found
        lib, K, ys = library(y), self.matrix + floor, [y]
        for _ in range(count):
            u = rows.weights / rows.raised(matvec(K, columns.raised(ys[-1])))
            ys.append(columns.weights / vecmat(u, K))
        return lib.stack(ys, axis=-2)

    def through(self, weights: Array, v: Array) -> Array:
        found = _compiled("dense.through", self.matrix, weights, v)
        return super().through(weights, v) if found is None else found

    def gram(self, left: Array, right: Array) -> Array:
        return self._sum_rows(gram_of, left, right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        floor = smallest_factor(left)
        found = _compiled("dense.gram_diagonal", self.matrix, left, right, floor=floor)
        return self._sum_rows(gram_diagonal_of, left, right) if found is None else found

    def _sum_rows(self, fn: Callable[..., Array], left: Array, right: Array) -> Array:
        """The sum of ``fn(block, left, right)`` over tiles of rows, to bound the temporaries."""
        return library(left).map_rows(
            lambda rows, right: (None, fn(*rows, right)),
            (self.matrix, left[..., None]),
            right,
            right.shape[-1],
        )[1]


def _product_in_runs(u: Array, matrix: Array) -> Array:
    """u.T @ matrix, summed within runs of `LONG_SUM` rows and then over the runs."""
    lib, n = library(u), matrix.shape[-2]
    xp, runs = lib.xp, n // LONG_SUM

    def in_runs(x: Array) -> Array:
        shape = (*x.shape[:-2], runs, LONG_SUM, x.shape[-1])
        return xp.reshape(x[..., : runs * LONG_SUM, :], shape)

    rest = (..., slice(runs * LONG_SUM, n), slice(None))
    sums = xp.sum(lib.matmul(in_runs(u).mT, in_runs(matrix)), axis=-3)
    return sums + lib.matmul(u[rest].mT, matrix[rest])


def forbid_invalid(cost: Array, bound: Array | float = -math.inf) -> Array:
    """The costs with +inf in place of NaN and -inf.

    Validation allows those two only at points without weight, where a forbidden pair is harmless.
    """
    return namespace(cost).where(cost > bound, cost, math.inf)


class Dense(Cost):
    """A matrix (..., n, m), or its transpose if ``flipped``."""

    static = ("flipped", "inexact")
    stored: Array
    flipped: bool = False
    # For each problem, whether its matrix is free of NaN and -inf. It is None if `forbid_invalid`
    # was applied beforehand. Under JAX the values may be unknown and a corrected copy would be one
    # more matrix in memory, so there the entries are corrected whenever they are read.
    clean: Array | None = None
    # The `entry_error` of the streamed cost from which this matrix was computed, if any.
    inexact: float = 0.0

    @property
    def matrix(self) -> Array:
        return self._corrected(self._oriented)

    @property
    def _oriented(self) -> Array:
        return self.stored.mT if self.flipped else self.stored

    def _corrected(self, part: Array) -> Array:
        return part if self.clean is None else forbid_invalid(part)

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.stored.shape[-2:]
        return (m, n) if self.flipped else (n, m)

    @property
    def transposed(self) -> "Dense":
        return replace(self, flipped=not self.flipped)

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        return library(self.stored).map_rows(
            lambda rows, shared: (fn(*rows, *shared), None),
            (self.matrix, *rows),
            shared,
            self.shape[1],
        )[0]

    def submatrix(self, rows: Array, columns: Array) -> Array:
        # The first selection copies whole rows, so it should be the one that takes fewer.
        if rows.shape[-1] > columns.shape[-1]:
            return self.transposed.submatrix(columns, rows).mT
        take, some = namespace(rows).take_along_axis, rows_at(self._oriented, rows)
        return self._corrected(take(some, columns[..., None, :], axis=-1))

    def minima(self, g: Array) -> Array:
        # XLA would store the corrected matrix before reducing it, so that is done only if needed.
        if self.clean is not None:
            return library(g).either(
                self.clean,
                lambda stored, g: Dense(stored, self.flipped).minima(g),
                lambda stored, g: Dense(forbid_invalid(stored), self.flipped).minima(g),
                self.stored,
                g,
            )
        if (found := _compiled("dense.minima", self.stored, g, flipped=self.flipped)) is not None:
            return found
        if self.flipped and library(g).traces:  # XLA would also store a transposed matrix first.
            return namespace(g).min(self.stored - g[..., None], axis=-2)
        if self.flipped:
            return library(g).least((self.stored - g[..., None]).mT)[..., 0]
        return super().minima(g)

    def reread(self, number: Array) -> "Dense":
        """The same cost, corrected in a way that XLA cannot share with another pass.

        If two passes corrected the matrix by the same expression, XLA would compute that once and
        store it. Here the bound is ``number`` - inf. It is always -inf, but XLA cannot know that,
        and so fuses the correction into each pass that has its own ``number``.
        """
        if self.clean is None:
            return self
        bound = library(number).constant(number)[..., None] - math.inf
        return Dense(forbid_invalid(self._oriented, bound))

    def compiled_plan(
        self, F: Array, G: Array, eps: Array, u: Array | None = None, v: Array | None = None,
        *, least: int = FEWEST_TO_COMPILE,
    ) -> Array | None:  # fmt: skip
        """diag(u) K diag(v), or K, from a compiled pass; or None if there is none for it."""
        if self.clean is not None:
            return None
        found: Array | None = run_compiled(
            "dense.plan", self.stored, F, G, eps, u, v,
            entries=math.prod(self.stored.shape), least=least,
            flipped=self.flipped, span=4 * absorption_threshold(F),
        )  # fmt: skip
        return found

    def kernel(self, F: Array, G: Array, eps: Array) -> Matrix:
        if (found := self.compiled_plan(F, G, eps)) is not None:
            return Matrix(found)
        lib = library(F)
        if self.clean is not None:
            return self.reread(eps).kernel(F, G, eps)
        if lib.is_tracked(self) and not lib.is_tracked((F, G, eps)):
            # Only the cost is differentiated, and that takes one product with the kernel itself.
            matrix = run_detached(Dense.kernel, self, F, G, eps).matrix
            inputs: Arrays = self.matrix, F[..., None], G[..., None, :], eps[..., None]
            return Matrix(lib.with_derivative(_kernel_rule, matrix, inputs, lambda x: gibbs(*x)))
        return Matrix(self.map_rows(gibbs, (F[..., None],), (G[..., None, :], eps[..., None])))

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        if (found := self.compiled_plan(F, G, eps, u, v)) is not None:
            return found
        lib = library(u)
        if not lib.is_tracked((self, F, G, eps, u, v)):
            return super().plan(F, G, eps, u, v)
        kernel = run_detached(Dense.kernel, self, F, G, eps)
        plan = scaled(kernel.matrix, *lib.constant((u, v)))
        inputs = self, F, G, eps, u, v, kernel.matrix
        return lib.with_derivative(_plan_rule, plan, inputs, _plan_formula, writable=True)

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        lib, inputs = library(F), (self, F, G, eps, log_u, log_v)
        if lib.traces:
            return _log_plan_formula(inputs)
        cost, F, G, eps, log_u, log_v = lib.constant(inputs)
        logs = G[..., None, :] - cost.matrix
        logs += F[..., None]
        logs /= eps[..., None]
        logs += log_v[..., None, :]
        logs += log_u[..., None]
        return lib.with_derivative(_log_plan_rule, logs, inputs, _log_plan_formula, writable=True)

    def gradient(self, kernel: Matrix, left: Array, right: Array) -> Array:
        """``kernel`` times left.T @ right, entry by entry, in the orientation of `stored`."""
        left, right, matrix = (
            (right, left, kernel.matrix.mT) if self.flipped else (left, right, kernel.matrix)
        )
        gradient = library(left).matmul(left.mT, right)
        gradient *= matrix
        return gradient

    def linearised(
        self, F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Callable[["Dense"], Array]:
        lib, plan = library(u), self.plan(F, G, eps, u, v)[..., None, :]
        # The inner product is taken row by row, which needs no temporary of the matrix's size.
        return lambda near: lib.total(lib.matmul(plan, near.matrix[..., None])[..., 0, 0])


@entry_error.register(Dense)
def _(cost: Dense) -> float:
    return cost.inexact


@row_range.register(Dense)
def _(cost: Dense, lo: int, hi: int) -> Array:
    return cost.matrix[..., lo:hi, :]


@whole_rows.register(Dense)
def _(cost: Dense, rows: Array) -> Array:
    return cost._corrected(rows_at(cost._oriented, rows))


@pair_costs.register(Dense)
def _(cost: Dense, rows: Array, columns: Array) -> Array:
    return cost._corrected(entries_at(cost._oriented, rows, columns))


@soft_minima.register(Dense)
def _(cost: Dense, g: Array, b: Array, eps: Array) -> Array:
    """Each pass corrects the matrix on its own, so that XLA stores no corrected copy."""
    copies = cost.reread(g[..., :1]), cost, cost.reread(g[..., :1] / eps)
    return in_three_passes(copies, g, b, eps)


# The arguments of `Dense.log_plan`; and those of `Dense.plan`, followed by its kernel. The rules
# for both never read the result itself, since users may write to that.
_LogPlanInputs: TypeAlias = tuple["Dense", Array, Array, Array, Array, Array]
_PlanInputs: TypeAlias = tuple["Dense", Array, Array, Array, Array, Array, Array]


def _kernel_rule(kernel: Array, inputs: Arrays) -> Local[Arrays]:
    """The derivative of the kernel for the cost is -K / eps, entry by entry."""
    factor = -1 / inputs[-1]

    def backwards(cotangent: Array) -> tuple[Array]:
        gradient = cotangent * kernel
        gradient *= factor
        return (gradient,)

    return Local(lambda near: kernel * factor * near[0], Shortcut(inputs[:1], backwards))


def scaled(matrix: Array, u: Array, v: Array) -> Array:
    """diag(u) ``matrix`` diag(v), with one new array."""
    result = matrix * v[..., None, :]
    result *= u[..., None]
    return result


def for_plan(cost: "Dense", kernel: Array, eps: Array, u: Array, v: Array, x: Array) -> Arrays:
    """From the cotangent x of the plan, the gradients with respect to the stored cost, u and v."""
    terms = x * kernel
    for_u, for_v = matvec(terms, v), vecmat(u, terms)
    terms *= v[..., None, :]
    terms *= (u / -eps)[..., None]
    return terms.mT if cost.flipped else terms, for_u, for_v


def for_log_plan(cost: "Dense", eps: Array, rows: Array, columns: Array, x: Array) -> Arrays:
    """The gradients with respect to the stored cost, log u and log v, from log P's cotangent x.

    ``rows`` and ``columns`` flag the points without mass, whose entries are -inf and do not move.
    """
    xp = namespace(x)
    terms = xp.where((cost.matrix == math.inf) | (rows[..., None] | columns[..., None, :]), 0.0, x)
    for_u, for_v = xp.sum(terms, axis=-1), xp.sum(terms, axis=-2)
    terms *= -1 / eps[..., None]
    return terms.mT if cost.flipped else terms, for_u, for_v


def _plan_formula(inputs: _PlanInputs) -> Array:
    cost, F, G, eps, u, v, _ = inputs
    return cost.kernel(F, G, eps).matrix * library(u).matmul(u[..., None], v[..., None, :])


def _plan_rule(_: Array, inputs: _PlanInputs) -> Local[_PlanInputs]:
    cost, _, _, eps, u, v, kernel = inputs
    shortcut = Shortcut((cost.stored, u, v), lambda x: for_plan(cost, kernel, eps, u, v, x))
    return Local(_plan_formula, shortcut)


def _log_plan_formula(inputs: _LogPlanInputs) -> Array:
    return Cost.log_plan(*inputs)


def _log_plan_rule(_: Array, inputs: _LogPlanInputs) -> Local[_LogPlanInputs]:
    cost, _, _, eps, log_u, log_v = inputs
    empty = log_u == -math.inf, log_v == -math.inf
    shortcut = Shortcut((cost.stored, log_u, log_v), lambda x: for_log_plan(cost, eps, *empty, x))
    return Local(_log_plan_formula, shortcut)
